"""Lays the stored tables out as the lookup kernels read them."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, round_up
from torch import Tensor

from lightning_rec.inference.format.errors import ExportError
from lightning_rec.inference.format.tables import (
    BITS,
    Allocate,
    StoredTable,
    block_rows,
    in_memory,
    row_bytes,
    write_shard,
)

# FBGEMM compiles its CUDA kernel for rows of up to these sizes, scale and bias included.
_CUDA_ROW_BYTES = {"fp32": 8192, "fp16": 8192, "int8": 4096, "int4": 2048}


class KernelRows:
    """The rows of all tables, laid out for the kernel on each shard's device."""

    def __init__(
        self,
        tables: Sequence[StoredTable],
        read: Callable[[int], Tensor],
        shards: int,
        devices: Sequence[torch.device],
        allocate: Allocate = in_memory,
    ) -> None:
        self.tables = tables
        self.devices = [devices[shard % len(devices)] for shard in range(shards)]
        self.on_cpu = devices[0].type == "cpu"
        self._read, self._allocate = read, allocate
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

    def is_one_matrix(self, tables: Sequence[int]) -> bool:
        """Whether these tables lie in the CPU's memory as one fp32 matrix."""
        kinds = {(self.tables[table].dtype, self.tables[table].dim) for table in tables}
        return self.on_cpu and kinds == {("fp32", self.tables[tables[0]].dim)}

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
        # So that each table starts on a cache line and, among tables of one width and type, on a row.
        return int(round_up(block_rows(self.tables[table], len(self.devices)), 128)) * self._row_bytes(table, width)

    def _lay_out(self, order: tuple[tuple[int, int], ...]) -> list[Tensor]:
        sizes = [self._shard_bytes(*table) for table in order]
        buffers = [
            self._allocate([sum(sizes)], torch.uint8)
            if self.on_cpu
            else torch.empty(sum(sizes), dtype=torch.uint8, device=device)
            for device in self.devices
        ]
        for (table, width), start in zip(order, accumulate(sizes, initial=0), strict=False):
            packed, shape = (
                self._read(table),
                (block_rows(self.tables[table], len(buffers)), self._row_bytes(table, width)),
            )
            for shard, buffer in enumerate(buffers):
                write_shard(packed, shard, buffer[start : start + shape[0] * shape[1]].view(shape))
        return buffers
