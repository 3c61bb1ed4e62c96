"""Launches sweep.cu."""

from collections import Counter
from functools import lru_cache

import torch
from torch import Tensor

from lightning_rec._common import devices
from lightning_rec._common.descriptors import Tables
from lightning_rec.cuda_ext.geometry import ceil_div, row_shape, sweep_program, sweep_tile
from lightning_rec.cuda_ext.runtime import driver
from lightning_rec.cuda_ext.tables import OfWidth, of_width, tasks_of


def sweep(tables: Tables, rule: int, scalars: Tensor, status: Tensor) -> None:
    device = status.device
    for group, tiles in _plan(tables, rule):
        shape, descriptors = row_shape(tables.dtype, group.width, group.alignment, 16), group.described
        tasks = tasks_of(rule, shape)
        rows = tiles * sweep_tile(group.width) if len(tasks) > 1 else 0
        squares = torch.empty(rows, shape.slices + 1, dtype=torch.float64, device=device)
        buffers = devices.constant(descriptors, device), status, scalars, squares
        for task in tasks:
            fields = *map(Tensor.data_ptr, buffers), group.tables
            driver.launch(device, sweep_program(shape, rule, task), {"sweep_rows": (tiles, shape.slices)}, *fields)


@lru_cache(maxsize=512)
def _plan(tables: Tables, rule: int) -> list[tuple[OfWidth, int]]:
    """Each launch, and its tiles. Here a table's first key counts the tiles of those before it."""
    tiles, first_tiles = Counter[int](), []
    for record in tables.records:
        first_tiles.append(tiles[record.width])
        tiles[record.width] += ceil_div(record.rows, sweep_tile(max(record.width, 1)))
    return [(group, tiles[group.width]) for group in of_width(tables, rule, tuple(first_tiles))]
