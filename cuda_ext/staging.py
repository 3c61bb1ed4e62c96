"""Launches stage.cu."""

import struct
from functools import lru_cache

import torch
from torch import Tensor

from lightning_rec._common import devices
from lightning_rec._common.descriptors import UNPOOLED, Inputs, Sources, Tables
from lightning_rec.cuda_ext.geometry import RowShape, ceil_div, stage_program
from lightning_rec.cuda_ext.runtime import driver
from lightning_rec.cuda_ext.sorting import first_keys_of, sort

_SOURCE = struct.Struct("3q")


class Stage:
    """The ids that one lookup has in the ``pinned`` tables, in sorted order."""

    def __init__(self, tables: Tables, sources: Sources, inputs: Inputs, pinned: frozenset[int]) -> None:
        self._tables = tables
        self._keys, self._positions, _ = sort(
            tables, _by_position(sources, pinned), [Inputs(inputs.ids, inputs.offsets)]
        )

    def copy(self, shape: RowShape) -> tuple[Tensor, Tensor]:
        """The distinct rows of that width, on the device, and for each id its row's place among them."""
        count, device, described = len(self._keys), self._keys.device, _describe(self._tables, shape.width)
        staged = torch.empty(count, shape.width, dtype=self._tables.dtype, device=device)
        slots, (program, per_block) = torch.empty_like(self._positions), stage_program(shape, self._keys.dtype)
        buffers = devices.constant(described, device), self._keys, self._positions, slots, staged
        grids = {"stage_rows": (ceil_div(count, per_block), shape.slices)}
        driver.launch(device, program, grids, *map(Tensor.data_ptr, buffers), len(described) // _SOURCE.size, count)
        return staged, slots


@lru_cache(maxsize=512)
def _by_position(sources: Sources, pinned: frozenset[int]) -> Sources:
    """The sort then carries each id's position along, and not its bag."""
    return Sources(
        (tuple(s._replace(pooling=UNPOOLED, table=s.table if s.table in pinned else -1) for s in sources.lookups[0]),)
    )


@lru_cache(maxsize=512)
def _describe(tables: Tables, width: int) -> bytes:
    keyed = zip(first_keys_of(tables), tables.records, strict=False)
    return b"".join(_SOURCE.pack(record.weight, key, record.rows) for key, record in keyed if record.width == width)
