"""Expands the lookups of a stored graph into bucketize, FBGEMM's inference kernel and unbucketize.

This happens at load, so that no FBGEMM signature or memory layout is part of the file format. With F
features, B samples and W shards, bags are ``[F, B]`` lengths with their ids in that order, and bucketized
bags are ``[W * F, B]`` lengths with ids that count from the start of their shard.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode, round_up
from torch import Tensor

from lightning_rec.inference.format.errors import ExportError
from lightning_rec.inference.format.graph import DTYPES
from lightning_rec.inference.format.tables import BITS, StoredTable, block_rows, row_bytes, shard_of
from lightning_rec.inference.runtime import checks
from lightning_rec.inference.runtime.builder import GraphBuilder, Value

fbgemm = torch.ops.fbgemm
# FBGEMM compiles its CUDA kernel for rows of up to these sizes, scale and bias included.
_CUDA_ROW_BYTES = {"fp32": 8192, "fp16": 8192, "int8": 4096, "int4": 2048}


class BagNodes(NamedTuple):
    lengths: Value
    ids: Value
    weights: Value | None = None


class Buckets(NamedTuple):
    bags: BagNodes
    unbucketize: Value = None
    """For each id in its first order, its place among the bucketized ids."""


class KernelRows:
    """The rows of all tables, laid out for the kernel on each shard's device."""

    def __init__(
        self, tables: Sequence[StoredTable], read: Callable[[int], Tensor], shards: int, devices: Sequence[torch.device]
    ) -> None:
        self.tables = tables
        self.devices = [devices[shard % len(devices)] for shard in range(shards)]
        self.on_cpu = devices[0].type == "cpu"
        self._read = read
        self._buffers: dict[tuple[tuple[int, int], ...], list[Tensor]] = {}
        for table in [] if self.on_cpu else tables:
            widest = (_CUDA_ROW_BYTES[table.dtype] - row_bytes(0, table.dtype)) * 8 // BITS[table.dtype] // 8 * 8
            if table.dim > widest:
                raise ExportError(
                    f"table '{table.name}' has width {table.dim}, but FBGEMM's CUDA kernel takes {table.dtype} rows "
                    f"of width {widest} at most. Load it on the CPU, or export it with narrower tables or another "
                    "table_dtype"
                )

    def widths(self, tables: Sequence[int], pooled: bool) -> list[int]:
        """The widths as the kernel sees them: whole bytes on the CPU, whole vectors on CUDA, and equal if unpooled."""
        described = [self.tables[table] for table in tables]
        widths = [int(round_up(table.dim, 1 + (table.dtype == "int4") if self.on_cpu else 8)) for table in described]
        return widths if pooled else [max(widths)] * len(widths)

    def kernel_arguments(self, tables: Sequence[int], widths: list[int], shard: int) -> dict[str, Any]:
        """All arguments of the kernel that do not depend on the request, for features of these tables."""
        # The CPU kernel takes a table to end where the next feature's begins, so they must lie in that order.
        runs = [(table, len(list(features))) for table, features in groupby(zip(tables, widths, strict=True))]
        order = tuple(table for table, _ in runs)
        if order not in self._buffers:
            self._buffers[order] = self._lay_out(order)
        starts = accumulate((self._shard_bytes(*table) for table in order), initial=0)
        kinds = [self.tables[table].dtype for table in tables]
        place = EmbeddingLocation.HOST if self.on_cpu else EmbeddingLocation.DEVICE

        def tensor(values: list[int], dtype: torch.dtype) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=self.devices[shard])

        def widest(kind: str) -> int:
            return max((width for width, its in zip(widths, kinds, strict=True) if its == kind), default=0)

        offsets = [start for start, (_, count) in zip(starts, runs, strict=False) for _ in range(count)]
        return {
            "dev_weights": self._buffers[order][shard],
            "uvm_weights": tensor([], torch.uint8),
            "weights_placements": tensor([place.value] * len(tables), torch.int32),
            "weights_offsets": tensor(offsets, torch.int64),
            "weights_tys": tensor([SparseType(kind).as_int() for kind in kinds], torch.uint8),
            "D_offsets": tensor(list(accumulate(widths, initial=0)), torch.int32),
            "total_D": sum(widths),
            "max_int2_D": 0,
            "max_int4_D": widest("int4"),
            "max_int8_D": widest("int8"),
            "max_float16_D": widest("fp16"),
            "max_float32_D": widest("fp32"),
            "output_dtype": SparseType.FP32.as_int(),
            "row_alignment": self._alignment,
        }

    @property
    def _alignment(self) -> int:
        return 1 if self.on_cpu else 16

    def _row_bytes(self, table: int, width: int) -> int:
        return int(round_up(row_bytes(width, self.tables[table].dtype), self._alignment))

    def _shard_bytes(self, table: int, width: int) -> int:
        return int(round_up(block_rows(self.tables[table], len(self.devices)) * self._row_bytes(table, width), 128))

    def _lay_out(self, order: tuple[tuple[int, int], ...]) -> list[Tensor]:
        sizes = [self._shard_bytes(*table) for table in order]
        buffers = [torch.empty(sum(sizes), dtype=torch.uint8, device=device) for device in self.devices]
        for (table, width), start in zip(order, accumulate(sizes, initial=0), strict=False):
            packed = self._read(table)
            for shard, buffer in enumerate(buffers):
                rows = shard_of(self.tables[table], packed, shard, len(buffers), self._row_bytes(table, width))
                buffer[start : start + rows.numel()] = rows.flatten()
        return buffers


@dataclass
class LookupBuilder:
    """Each public method is an operator of the file format, or a stage of one."""

    builder: GraphBuilder
    store: KernelRows

    def select(
        self, lengths: Value, ids: Value, weights: Value | None, keys: list[str], features: list[int]
    ) -> BagNodes:
        """The bags of some features, in the given order."""
        if features == list(range(len(keys))):
            return BagNodes(lengths, ids, weights)
        order = self._constant(features, torch.int32)
        selected = fbgemm.permute_2D_sparse_data(order, lengths, ids, weights)
        return BagNodes(selected[0], selected[1], None if weights is None else selected[2])

    def bucketize(self, bags: BagNodes, names: list[str], tables: list[int], sequence: bool) -> Buckets:
        described = [self.store.tables[table] for table in tables]
        ids = self.builder.call(
            checks.checked_ids,
            bags.ids.long().contiguous(),
            bags.lengths,
            names,
            [table.name for table in described],
            [table.rows for table in described],
        )
        lengths = bags.lengths.long()
        weights = None if bags.weights is None else bags.weights.float().contiguous()
        if self._shards == 1:
            return Buckets(BagNodes(lengths, ids, weights))
        blocks = self._constant([block_rows(table, self._shards) for table in described])
        split = fbgemm.block_bucketize_sparse_features_inference(
            lengths.flatten(), ids, False, sequence, blocks, self._shards, weights
        )
        lengths = split[0].view(self._shards * len(tables), -1)
        bags = BagNodes(lengths, split[1], None if weights is None else split[2])
        return Buckets(bags, split[4]) if sequence else Buckets(bags)

    def _whole_lengths(self, bucketized: BagNodes, tables: list[int]) -> Value:
        """The ``[F, B]`` lengths of the bags before they were bucketized."""
        return bucketized.lengths.view(self._shards, len(tables), -1).sum(0)

    def pooled(self, buckets: Buckets, tables: list[int], means: list[bool]) -> Value:
        """``[B, total width]``: the sum or the mean of each bag, feature by feature."""
        first, *others = self._run_shards(buckets.bags, tables, PoolingMode.SUM)
        result = self._without_padding(sum(others, first), tables, self.store.widths(tables, pooled=True))
        described = [self.store.tables[table] for table in tables]
        if any(table.unit != 1 for table in described):
            result = result * self._constant([t.unit for t in described for _ in range(t.dim)], torch.float32)
        if not any(means):
            return result
        # No shard can take the mean, as none sees the whole bag.
        divisors = (self._whole_lengths(buckets.bags, tables).t() * self._constant(means)).clamp(min=1)
        columns = [index for index, table in enumerate(tables) for _ in range(self.store.tables[table].dim)]
        return result / divisors.index_select(1, self._constant(columns))

    def sequence(self, buckets: Buckets, tables: list[int]) -> Value:
        """One ``[ids, width]`` tensor per feature."""
        counts = self._whole_lengths(buckets.bags, tables).sum(1)
        parts = self._rows(buckets, tables).tensor_split(counts.cumsum(0)[:-1].cpu())
        return tuple(self._in_unit(parts[index], table) for index, table in enumerate(tables))

    def embedding(self, ids: Value, name: str, table: int, dtype: str) -> Value:
        """``F.embedding``."""
        flat = ids.reshape(-1)
        one_bag = BagNodes(flat.new_full((1, 1), flat.numel()), flat)
        rows = self._rows(self.bucketize(one_bag, [name], [table], sequence=True), [table])
        shape = ids.unsqueeze(-1).shape
        return self._in_unit(rows, table).unflatten(0, shape).squeeze(-2).to(DTYPES[dtype])

    def embedding_bag(
        self,
        ids: Value,
        offsets: Value,
        weights: Value | None,
        name: str,
        table: int,
        dtype: str,
        mean: bool,
        include_last_offset: bool,
        padding_idx: int | None,
    ) -> Value:
        """``F.embedding_bag`` on flat ids, for the sum and the mean."""
        if not include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), ids.numel())])
        lengths = self.builder.call(checks.checked_lengths, offsets.diff(), ids, name)
        if weights is not None:
            weights = self.builder.call(checks.checked_weights, weights, ids, name)
        if padding_idx is not None:
            kept = ids != padding_idx
            lengths = fbgemm.asynchronous_complete_cumsum(kept.long())[offsets].diff()
            ids, weights = ids[kept], None if weights is None else weights[kept]
        buckets = self.bucketize(BagNodes(lengths.view(1, -1), ids, weights), [name], [table], sequence=False)
        return self.pooled(buckets, [table], [mean]).to(DTYPES[dtype])

    @property
    def _shards(self) -> int:
        return len(self.store.devices)

    def _constant(self, values: Sequence[float], dtype: torch.dtype = torch.int64) -> Value:
        return self.builder.constant(torch.tensor(values, dtype=dtype, device=self.store.devices[0]))

    def _rows(self, buckets: Buckets, tables: list[int]) -> Value:
        parts = self._run_shards(buckets.bags, tables, PoolingMode.NONE)
        rows = parts[0] if self._shards == 1 else torch.cat(parts).index_select(0, buckets.unbucketize)
        return self._without_padding(rows, tables[:1], self.store.widths(tables, pooled=False)[:1])

    def _in_unit(self, rows: Value, table: int) -> Value:
        unit = self.store.tables[table].unit
        return rows if unit == 1 else rows * unit

    def _run_shards(self, bags: BagNodes, tables: list[int], pooling: PoolingMode) -> list[Value]:
        lengths = bags.lengths.view(self._shards, -1)
        ids: Value = [bags.ids]
        weights: Value = [bags.weights] * self._shards
        if self._shards > 1:
            ends = lengths.sum(1).cumsum(0)[:-1].cpu()
            ids = bags.ids.tensor_split(ends)
            weights = weights if bags.weights is None else bags.weights.tensor_split(ends)

        def moved(value: Value, source: torch.device, target: torch.device) -> Value:
            return value if value is None or source == target else value.to(target)

        home, results = self.store.devices[0], []
        for shard, device in enumerate(self.store.devices):
            fixed = self.store.kernel_arguments(tables, self.store.widths(tables, pooling != PoolingMode.NONE), shard)
            results.append(
                self.builder.call(
                    fbgemm.int_nbit_split_embedding_codegen_lookup_function.default,
                    **{k: self.builder.constant(v) if isinstance(v, Tensor) else v for k, v in fixed.items()},
                    indices=moved(ids[shard], home, device),
                    offsets=moved(fbgemm.asynchronous_complete_cumsum(lengths[shard]), home, device),
                    pooling_mode=pooling.value,
                    indice_weights=moved(weights[shard], home, device),
                )
            )
        # Results come home only after every device has been given its work.
        return [moved(result, device, home) for result, device in zip(results, self.store.devices, strict=True)]

    def _without_padding(self, result: Value, tables: list[int], widths: list[int]) -> Value:
        starts = accumulate(widths, initial=0)
        columns = [
            start + column
            for table, start in zip(tables, starts, strict=False)
            for column in range(self.store.tables[table].dim)
        ]
        return result if len(columns) == sum(widths) else result.index_select(1, self._constant(columns))
