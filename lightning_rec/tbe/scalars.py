"""The numbers that change from step to step, in one tensor on the device: `StepScalars` of row_update.h.

Kernels read them by address. So their descriptors stay as they are, and a graph can be replayed with a new rate.
"""

import math
import struct
from collections.abc import Sequence
from enum import IntEnum
from itertools import starmap

import torch
from torch import Tensor

from lightning_rec._common import devices
from lightning_rec.tbe.idle import MOST_MISSED
from lightning_rec.tbe.spec import Gradient, Step

_HEADER, _ROW = struct.Struct("q"), struct.Struct("12f5q")
_SCALE = 11
"""Its place among a row's floats."""
_GOLDEN = 0x2545F4914F6CDD1D


class Skip(IntEnum):
    """What the CUDA kernels leave out of a step."""

    NOTHING = 0
    SWEEP = 1
    ALL = 2


def pack(updates: Sequence[tuple[Gradient, Step]], dense: Sequence[Step] = (), skip: Skip = Skip.NOTHING) -> bytes:
    """A row for each table, then one for each step of dense parameters, and then the decays that the rows point to."""
    idles = [step.idle for _, step in updates if step.idle]
    keys = list(map(id, [idle.decays for idle in idles]))
    blocks, starts, end = [], {}, _HEADER.size + _ROW.size * (len(updates) + len(dense))
    for key, one in dict(zip(keys, idles, strict=True)).items():
        if len(one.decays) <= one.missed:
            raise ValueError(f"Expected the decays of {one.missed} missed steps, but got {len(one.decays) - 1}.")
        blocks.append(one.decays.double().numpy().tobytes())
        starts[key], end = end, end + len(blocks[-1])
    start_of = dict(zip(idles, map(starts.get, keys), strict=True))
    rows = [
        (
            *step.coefficients,
            gradient.clip,
            1.0,
            (gradient.table.seed + step.number * _GOLDEN) % 2**63,
            *((start_of[idle], idle.now, idle.horizon, idle.missed) if (idle := step.idle) else (0, 0, 0, 0)),
        )
        for gradient, step in updates
    ]
    rows += [(*step.coefficients, math.inf, 1.0, 0, 0, 0, 0, 0) for step in dense]
    return b"".join([_HEADER.pack(skip), *starmap(_ROW.pack, rows), *blocks])


def distinct_decays(updates: Sequence[tuple[Gradient, Step]]) -> int:
    return len(set(map(id, [step.idle.decays for _, step in updates if step.idle])))


def on_device(updates: Sequence[tuple[Gradient, Step]], device: torch.device, dense: Sequence[Step] = ()) -> Tensor:
    """With the gradients' scales, which the device has worked out and the host never sees."""
    scalars = devices.upload(pack(updates, dense), device, room=16 * (MOST_MISSED + 1) * distinct_decays(updates))
    scales = [gradient.scale for gradient, _ in updates]
    if given := [scale for scale in scales if scale is not None]:
        rows = scalars[_HEADER.size :][: _ROW.size * len(updates)].view(torch.float32).view(len(updates), -1)
        if len(set(map(id, scales))) == 1:
            rows[:, _SCALE] = given[0]
        else:
            one = torch.ones_like(given[0])
            rows[:, _SCALE] = torch.stack([one if scale is None else scale for scale in scales])
    return scalars
