"""Launches sweep.cu."""

from collections import defaultdict
from itertools import accumulate

import torch
from torch import Tensor

from lightning_rec.cuda_ext import driver
from lightning_rec.cuda_ext.geometry import ceil_div, row_shape, sweep_program, sweep_tile
from lightning_rec.cuda_ext.inputs import address
from lightning_rec.cuda_ext.steps import Steps


def sweep(
    tables: list[Tensor],
    states: list[Tensor],
    rule: int,
    coefficients: list[float],
    noise: list[int],
    idle: list[Tensor],
    clocks: list[int],
    status: Tensor,
) -> None:
    """The op ``tbe_sweep``."""
    steps, device = Steps(tables, states, rule, coefficients, noise, idle, clocks), status.device
    gate = address(status, "status", torch.int64, tables[0].device, 3)
    by_width: dict[int, list[int]] = defaultdict(list)
    for index, table in enumerate(tables):
        if table.numel():
            by_width[table.shape[1]].append(index)
    for width, members in by_width.items():
        tile = sweep_tile(width)
        *first_tiles, tiles = accumulate((ceil_div(len(tables[index]), tile) for index in members), initial=0)
        described, alignment = steps.describe(zip(members, first_tiles, strict=True))
        shape, descriptors = (
            row_shape(tables[0].dtype, width, alignment, 16),
            driver.upload(device, b"".join(described)),
        )
        tasks = steps.tasks(shape)
        squares = torch.empty(
            tiles * tile if len(tasks) > 1 else 0, shape.slices + 1, dtype=torch.float64, device=device
        )
        for task in tasks:
            fields = descriptors.data_ptr(), gate, squares.data_ptr(), len(members)
            driver.launch(device, sweep_program(shape, rule, task), {"sweep_rows": (tiles, shape.slices)}, *fields)
