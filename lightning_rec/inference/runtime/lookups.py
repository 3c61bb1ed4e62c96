"""Expands the lookups of a stored graph into bucketize, a lookup kernel and unbucketize.

This happens at load, so that no FBGEMM signature or memory layout is part of the file format. With F
features, B samples and W shards, bags are ``[F, B]`` lengths with their ids in that order, and bucketized
bags are ``[W * F, B]`` lengths with ids that count from the start of their shard.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torch import Tensor

from lightning_rec.inference.format.graph import DTYPES
from lightning_rec.inference.format.tables import block_rows, row_bytes
from lightning_rec.inference.runtime import checks
from lightning_rec.inference.runtime.builder import GraphBuilder, Value
from lightning_rec.inference.runtime.kernel_rows import KernelRows

fbgemm = torch.ops.fbgemm


class BagNodes(NamedTuple):
    lengths: Value
    ids: Value
    weights: Value | None = None


class Buckets(NamedTuple):
    bags: BagNodes
    unbucketize: Value = None
    """For each id in its first order, its place among the bucketized ids."""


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
            if self.store.is_one_matrix(tables):
                results.append(self._look_up_in_matrix(fixed, lengths[shard], ids[shard], weights[shard], pooling))
                continue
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

    def _look_up_in_matrix(
        self, fixed: dict[str, Any], lengths: Value, ids: Value, weights: Value | None, pooling: PoolingMode
    ) -> Value:
        """What FBGEMM's kernel gives, from torch's own, which on the CPU takes a fraction of the time."""
        features, width = len(fixed["weights_offsets"]), fixed["max_float32_D"]
        matrix = self.builder.constant(fixed["dev_weights"]).view(torch.float32).view(-1, width)
        first_rows = fixed["weights_offsets"] // row_bytes(width, "fp32")
        if first_rows.any():
            ids = ids + self.builder.constant(first_rows).repeat_interleave(lengths.view(features, -1).sum(1))
        if pooling == PoolingMode.NONE:
            return matrix.index_select(0, ids)
        offsets = fbgemm.asynchronous_complete_cumsum(lengths)
        options = {"per_sample_weights": weights, "include_last_offset": True}
        sums = self.builder.call(torch.embedding_bag, matrix, ids, offsets, **options)[0]
        return sums.view(features, -1, width).transpose(0, 1).flatten(1)

    def _without_padding(self, result: Value, tables: list[int], widths: list[int]) -> Value:
        starts = accumulate(widths, initial=0)
        columns = [
            start + column
            for table, start in zip(tables, starts, strict=False)
            for column in range(self.store.tables[table].dim)
        ]
        return result if len(columns) == sum(widths) else result.index_select(1, self._constant(columns))
