"""Launches update.cu, to step the tables or to measure their gradients."""

import struct
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from math import gcd

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_rec._common import devices
from lightning_rec._common.descriptors import Inputs, Sources, Tables, columns_read
from lightning_rec.cuda_ext.geometry import RowShape, Task, ceil_div, keys_program, row_shape, update_program
from lightning_rec.cuda_ext.runtime import driver
from lightning_rec.cuda_ext.sorting import first_keys_of, sort, spans
from lightning_rec.cuda_ext.tables import OfWidth, of_width, tasks_of

EarlierSort = tuple[Sequence[Tensor], tuple[int, ...]]
"""A `sort` of the same lookups, and each table's first key in it. It may have covered more tables, in any order."""

_SOURCE = np.dtype([("gradient", np.int64), ("first_unit", np.uint32), ("stride", np.uint32)])
_PARTS_OF_A_NORM = 32


def update(
    tables: Tables,
    rule: int,
    scalars: Tensor,
    status: Tensor,
    sources: Sources,
    inputs: Sequence[Inputs],
    earlier: EarlierSort | None = None,
) -> None:
    sums = _RowSums(tables, sources, inputs, earlier)
    for group in sums.groups(rule):
        shape = row_shape(tables.dtype, group.width, group.alignment, sums.alignment[group.width])
        tasks, squares = tasks_of(rule, shape), None
        if len(tasks) > 1:
            squares = torch.empty(sums.count, shape.slices + 1, dtype=torch.float64, device=sums.device)
        sums.run(shape, group, rule, tasks, (status.data_ptr(), scalars.data_ptr()), squares, group.has_stamps)


def squared_norms(
    tables: Tables, sources: Sources, inputs: Sequence[Inputs], earlier: EarlierSort | None = None
) -> Tensor:
    sums = _RowSums(tables, sources, inputs, earlier)
    device, groups, count = sums.device, sums.groups(0), len(tables.records)
    shapes = [row_shape(torch.float32, group.width, 16, sums.alignment[group.width]) for group in groups]
    slices = max((shape.slices for shape in shapes), default=1)
    squares = torch.zeros(sums.count, slices, dtype=torch.float64, device=device)
    for shape, group in zip(shapes, groups, strict=True):
        sums.run(shape, group, 0, (Task.MEASURE_NORM,), (0, 0), squares)
    totals = torch.empty(count, _PARTS_OF_A_NORM, dtype=torch.float64, device=device)
    buffers = (devices.constant(_key_ranges(tables, sums.first_keys), device), sums.keys, squares, totals)
    driver.launch(
        device,
        keys_program(sums.keys.dtype),
        {"total_squares": (count, _PARTS_OF_A_NORM)},
        *(buffer.data_ptr() for buffer in buffers),
        *(sums.count, slices),
    )
    return totals.sum(1)


class _RowSums:
    """The sorted ids of some lookups and the places of their gradients."""

    def __init__(self, tables: Tables, sources: Sources, inputs: Sequence[Inputs], earlier: EarlierSort | None) -> None:
        self._tables, self.device = tables, inputs[0].ids.device
        tensors, self.first_keys = earlier or (sort(tables, sources, inputs), first_keys_of(tables))
        self.keys, self._values, self._origins = tensors
        self.count = self.keys.numel()
        self.alignment: dict[int, int] = {}
        """Of each width's gradients, in bytes."""
        widths, strips, parts = columns_read(tables, sources), _strips(tables, sources), []
        for span in spans(sources, inputs):
            own, (features, offsets, alignments) = inputs[span.lookup], strips[span.lookup]
            rows = span.batch if span.pooled else own.ids.numel()
            start, stride = own.gradient(rows, widths[span.lookup], self.device)
            part = np.empty(len(features), _SOURCE)
            part["gradient"], part["stride"] = start + offsets, stride
            part["first_unit"] = span.first_unit + features * (span.batch * span.pooled)
            parts.append(part.tobytes())
            for width, alignment in alignments.items():
                self.alignment[width] = gcd(self.alignment.get(width, 16), alignment, start, 4 * stride)
        # The allocator tends to give a gradient the same address at each step.
        self._sources = devices.constant(b"".join(parts), self.device)

    def groups(self, rule: int) -> list[OfWidth]:
        return [group for group in of_width(self._tables, rule, self.first_keys) if group.width in self.alignment]

    def run(
        self,
        shape: RowShape,
        group: OfWidth,
        rule: int,
        tasks: tuple[Task, ...],
        step: tuple[int, int],
        squares: Tensor | None = None,
        marks: bool = False,
    ) -> None:
        """Sum each row's gradient, and do each task with it in turn. ``step`` locates the status and the scalars."""
        descriptors = devices.constant(group.described, self.device)
        for task in tasks:
            program, chunk = update_program(shape, self.keys.dtype, rule, task)
            chunks = ceil_div(self.count, chunk)
            partials = torch.empty(2 * chunks, shape.width, dtype=torch.float32, device=self.device)
            buffers = descriptors, self._sources, self.keys, self._values, self._origins
            fields = (
                *map(Tensor.data_ptr, buffers),
                *step,
                partials.data_ptr(),
                0 if squares is None else squares.data_ptr(),
                *(group.tables, self._sources.numel() // _SOURCE.itemsize, self.count),
                0 if squares is None else squares.shape[1],
            )
            grid = ceil_div(chunks, shape.groups), shape.slices
            first = {"mark_rows": (ceil_div(self.count, driver.THREADS), 1)} if marks and task is Task.STEP else {}
            driver.launch(self.device, program, {**first, "sum_chunks": grid, "join_chunks": grid}, *fields)


@lru_cache(maxsize=512)
def _strips(tables: Tables, sources: Sources) -> list[tuple[NDArray[np.int64], NDArray[np.int64], dict[int, int]]]:
    """For each lookup: the features that take a gradient, its offsets in a row, and their alignment by width."""
    strips = []
    for features in sources.lookups:
        taken = {index: source for index, source in enumerate(features) if source.table >= 0}
        alignments: dict[int, int] = defaultdict(lambda: 16)
        for _, table, _, column in taken.values():
            alignments[tables.records[table].width] = gcd(alignments[tables.records[table].width], 4 * column)
        offsets = np.array([4 * source.column for source in taken.values()], np.int64)
        strips.append((np.array(list(taken), np.int64), offsets, dict(alignments)))
    return strips


@lru_cache(maxsize=512)
def _key_ranges(tables: Tables, first_keys: tuple[int, ...]) -> bytes:
    return b"".join(
        struct.pack("2q", key, record.rows) for key, record in zip(first_keys, tables.records, strict=False)
    )
