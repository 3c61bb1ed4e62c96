"""Launches update.cu, to step the tables or to measure their gradients."""

import struct
from collections import defaultdict
from functools import lru_cache
from itertools import accumulate
from math import gcd

import torch
from torch import Tensor

from lightning_rec.cuda_ext import driver
from lightning_rec.cuda_ext.geometry import (
    THREADS,
    RowShape,
    Task,
    ceil_div,
    keys_program,
    row_shape,
    update_program,
)
from lightning_rec.cuda_ext.inputs import address
from lightning_rec.cuda_ext.sorting import Span, sort, spans
from lightning_rec.cuda_ext.steps import TABLE, Steps

_SOURCE = struct.Struct("qII")
_KEY_RANGE = struct.Struct("2q")
_PARTS_OF_A_NORM = 32


def update(
    tables: list[Tensor],
    states: list[Tensor],
    rule: int,
    coefficients: list[float],
    noise: list[int],
    scales: Tensor | None,
    sources: list[int],
    ids: list[Tensor],
    offsets: list[Tensor],
    weights: list[Tensor | None],
    grads: list[Tensor],
    status: Tensor,
    keys: Tensor | None = None,
    values: Tensor | None = None,
    origins: Tensor | None = None,
    first_keys: list[int] | None = None,
    *,
    idle: list[Tensor] | None = None,
    clocks: list[int] | None = None,
) -> None:
    """The op ``tbe_update``."""
    if not ids:
        return
    sums = _RowSums(tables, sources, ids, offsets, weights, grads, keys, values, origins, first_keys)
    steps, device = Steps(tables, states, rule, coefficients, noise, idle, clocks, scales), sums.device
    gate = address(status, "status", torch.int64, device, 3)
    for width, members in sums.by_width.items():
        descriptors, alignment = steps.describe((index, sums.first_keys[index]) for index in members)
        shape = row_shape(tables[0].dtype, width, alignment, sums.alignment[width])
        tasks, squares = steps.tasks(shape), None
        if len(tasks) > 1:
            squares = torch.empty(sums.count, shape.slices + 1, dtype=torch.float64, device=device)
        sums.run(shape, descriptors, rule, tasks, gate, squares, marks=idle is not None)


def squared_norms(
    tables: list[Tensor],
    sources: list[int],
    ids: list[Tensor],
    offsets: list[Tensor],
    weights: list[Tensor | None],
    grads: list[Tensor],
    keys: Tensor | None = None,
    values: Tensor | None = None,
    origins: Tensor | None = None,
    first_keys: list[int] | None = None,
) -> Tensor:
    """The op ``tbe_squared_norms``."""
    device = tables[0].device
    if not ids:
        return torch.zeros(len(tables), dtype=torch.float64, device=device)
    sums = _RowSums(tables, sources, ids, offsets, weights, grads, keys, values, origins, first_keys)
    ranges = [_KEY_RANGE.pack(*key_range) for key_range in zip(sums.first_keys, sums.rows, strict=True)]
    shapes = [row_shape(torch.float32, width, 16, sums.alignment[width]) for width in sums.by_width]
    slices = max((shape.slices for shape in shapes), default=1)
    squares = torch.zeros(sums.count, slices, dtype=torch.float64, device=device)
    for shape in shapes:
        descriptors = [ranges[index].ljust(TABLE.size, b"\0") for index in sums.by_width[shape.width]]
        sums.run(shape, descriptors, 0, (Task.MEASURE_NORM,), 0, squares)
    totals = torch.empty(len(tables), _PARTS_OF_A_NORM, dtype=torch.float64, device=device)
    buffers = (driver.constant(device, b"".join(ranges)), sums.keys, squares, totals)
    driver.launch(
        device,
        keys_program(sums.keys.dtype),
        {"total_squares": (len(tables), _PARTS_OF_A_NORM)},
        *(buffer.data_ptr() for buffer in buffers),
        *(sums.count, slices),
    )
    return totals.sum(1)


class _RowSums:
    """The sorted ids of some lookups and the places of their gradients."""

    def __init__(
        self,
        tables: list[Tensor],
        sources: list[int],
        ids: list[Tensor],
        offsets: list[Tensor],
        weights: list[Tensor | None],
        grads: list[Tensor],
        keys: Tensor | None,
        values: Tensor | None,
        origins: Tensor | None,
        first_keys: list[int] | None,
    ) -> None:
        self.device = tables[0].device
        self.rows, widths = zip(*(table.shape for table in tables), strict=True)
        if keys is None or values is None or origins is None or first_keys is None:
            keys, values, origins = sort(list(self.rows), sources, ids, offsets, weights)
            first_keys = list(accumulate(self.rows[:-1], initial=0))
        self.keys, self.values, self.origins, self.first_keys = keys, values, origins, first_keys
        self.count = keys.numel()

        gradients = []
        for span in spans(sources, ids, offsets):
            grad = grads[span.lookup]
            height, stride = span.batch if span.pooled else ids[span.lookup].numel(), grad.shape[1]
            gradients.append((span, address(grad, "gradient", torch.float32, self.device, height * stride), stride))
        self.sources, self.alignment = _describe(widths, tuple(gradients))

        self.by_width: dict[int, list[int]] = defaultdict(list)
        for index in sorted(range(len(tables)), key=first_keys.__getitem__):
            if self.rows[index] and widths[index] in self.alignment:
                self.by_width[widths[index]].append(index)

    def run(
        self,
        shape: RowShape,
        tables: list[bytes],
        rule: int,
        tasks: tuple[Task, ...],
        status: int,
        squares: Tensor | None = None,
        marks: bool = False,
    ) -> None:
        """Sum the gradient of each row of some tables of one width, and do each task with it in turn."""
        descriptors = driver.upload(self.device, b"".join(tables) + self.sources)
        for task in tasks:
            program, chunk = update_program(shape, self.keys.dtype, rule, task)
            chunks = ceil_div(self.count, chunk)
            partials = torch.empty(2 * chunks, shape.width, dtype=torch.float32, device=self.device)
            fields = (
                descriptors.data_ptr(),
                descriptors.data_ptr() + len(tables) * TABLE.size,
                *(self.keys.data_ptr(), self.values.data_ptr(), self.origins.data_ptr()),
                status,
                partials.data_ptr(),
                0 if squares is None else squares.data_ptr(),
                *(
                    len(tables),
                    len(self.sources) // _SOURCE.size,
                    self.count,
                    0 if squares is None else squares.shape[1],
                ),
            )
            grid = ceil_div(chunks, shape.groups), shape.slices
            first = {"mark_rows": (ceil_div(self.count, THREADS), 1)} if marks and task is Task.STEP else {}
            driver.launch(self.device, program, {**first, "sum_chunks": grid, "join_chunks": grid}, *fields)


@lru_cache(maxsize=256)
def _describe(widths: tuple[int, ...], gradients: tuple[tuple[Span, int, int], ...]) -> tuple[bytes, dict[int, int]]:
    """The Sources of update.cu, and the alignment of each width's gradients."""
    sources, alignment = [], dict[int, int]()
    for span, start, stride in gradients:
        for index, (_, table, _, column) in enumerate(span.features):
            if table < 0:
                continue
            width, first = widths[table], start + 4 * column
            if column + width > stride:
                raise ValueError(f"Expected {column + width} or more columns of gradient, but got {stride}.")
            alignment[width] = gcd(alignment.get(width, 16), first, 4 * stride)
            sources.append(_SOURCE.pack(first, span.first_unit + index * span.batch * span.pooled, stride))
    return b"".join(sources), alignment
