"""Describes the tables of an update or a sweep as row.cuh wants them."""

import struct
from collections.abc import Iterable
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rec.cuda_ext.geometry import ROW_WISE_ADAGRAD, STATES, RowShape, Task
from lightning_rec.cuda_ext.inputs import address

_COEFFICIENTS = 11
TABLE = struct.Struct(f"9qi{_COEFFICIENTS}f5q")


class Steps(NamedTuple):
    """The arguments that the ops ``tbe_update`` and ``tbe_sweep`` share."""

    tables: list[Tensor]
    states: list[Tensor]
    rule: int
    coefficients: list[float]
    noise: list[int]
    idle: list[Tensor] | None
    clocks: list[int] | None
    scales: Tensor | None = None

    def describe(self, first_keys: Iterable[tuple[int, int]]) -> tuple[list[bytes], int]:
        """A Table for each pair of a table's index and its first key, and the alignment of their memory in bytes."""
        tables, states, rule, coefficients, noise, _, _, scales = self
        device, dtype, per_table = tables[0].device, tables[0].dtype, STATES[rule]
        first_scale = address(scales, "scales", torch.float32, device, len(tables))
        descriptors, alignment = [], 16
        for index, first_key in first_keys:
            (rows, width), weight = tables[index].shape, address(tables[index], "tables", dtype, device)
            state = [0, 0, 0]
            for slot in range(per_table):
                size = rows if rule == ROW_WISE_ADAGRAD else rows * width
                state[slot] = address(states[index * per_table + slot], "state", torch.float32, device, size)
                if rule != ROW_WISE_ADAGRAD and state[slot] % 16:
                    alignment = dtype.itemsize
            alignment = gcd(alignment, weight)
            descriptors.append(
                TABLE.pack(
                    first_key,
                    rows,
                    weight,
                    *state,
                    first_scale and first_scale + 4 * index,
                    *noise[3 * index : 3 * index + 3],
                    *coefficients[_COEFFICIENTS * index : _COEFFICIENTS * (index + 1)],
                    *self._idle(index, rows, device),
                )
            )
        return descriptors, alignment

    def _idle(self, index: int, rows: int, device: torch.device) -> tuple[int, ...]:
        if self.idle is None or self.clocks is None:
            return 0, 0, 0, 0, 0
        stamps, decays = self.idle[2 * index : 2 * index + 2]
        now, horizon, missed = self.clocks[3 * index : 3 * index + 3]
        if decays.numel() < 2 * (missed + 1):
            raise ValueError(f"Expected the decays of {missed} missed steps, but got the shape {list(decays.shape)}.")
        places = address(stamps, "stamps", torch.int32, device, rows), address(decays, "decays", torch.float64, device)
        return *places, now, horizon, missed

    def tasks(self, shape: RowShape) -> tuple[Task, ...]:
        """More than one needs scratch for the squares."""
        measures = self.rule == ROW_WISE_ADAGRAD and shape.slices > 1
        return (Task.MEASURE_FOR_STEP, Task.STEP) if measures else (Task.STEP,)
