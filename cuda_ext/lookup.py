"""Launches forward.cu."""

import struct
from collections import defaultdict
from functools import lru_cache
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rec._common import devices
from lightning_rec._common.descriptors import MEAN, UNPOOLED, Inputs, Sources, Tables, address, columns_read
from lightning_rec.cuda_ext.geometry import RowShape, ceil_div, check_count, forward_program, row_shape
from lightning_rec.cuda_ext.runtime import driver
from lightning_rec.cuda_ext.staging import Stage

_FEATURE = struct.Struct("6q")
_SHORT_BAG = 3


class _Launch(NamedTuple):
    shape: RowShape
    features: bytes
    staged: bool


def forward(
    tables: Tables,
    sources: Sources,
    inputs: Inputs,
    status: Tensor,
    number: int,
    count: Tensor | None = None,
    pinned: frozenset[int] = frozenset(),
) -> Tensor:
    """One launch for each distinct width.

    Args:
        count: Given if a pooled lookup's ids are a buffer with room to spare.
        pinned: The positions of the tables in host memory. Each of their distinct rows is read once.
    """
    device, (features,), (width,) = status.device, sources.lookups, columns_read(tables, sources)
    pooled, batch, id_count = features[0].pooling != UNPOOLED, inputs.batch(len(features)), inputs.ids.numel()
    bag_count = batch * len(features)
    check_count(max(id_count, bag_count))
    output = torch.empty(batch if pooled else id_count, width, dtype=torch.float32, device=device)
    buffers = (
        *inputs.addresses(device),
        address(count, "count", torch.int64, device, 1),
        output.data_ptr(),
        status.data_ptr(),
    )
    short_bags = not pooled or id_count < _SHORT_BAG * bag_count
    stage = Stage(tables, sources, inputs, pinned) if pinned and batch and id_count else None
    for shape, described, staged in _plan(tables, sources, pinned):
        copies = stage.copy(shape) if stage and staged else ()
        program, per_block = forward_program(shape, short_bags, inputs.weights is not None, bool(copies))
        own, per_feature = len(described) // _FEATURE.size, ceil_div(batch, per_block)
        blocks = (
            own * per_feature if pooled else max(ceil_div(id_count, per_block), ceil_div(bag_count, driver.THREADS))
        )
        descriptors = devices.constant(described, device)
        driver.launch(
            device,
            program,
            {"pool" if pooled else "gather": (max(blocks, 1), shape.slices)},
            descriptors.data_ptr(),
            *buffers,
            *(map(Tensor.data_ptr, copies) if copies else (0, 0)),
            *(own, batch, bag_count, id_count, width, per_feature, number),
        )
    return output


@lru_cache(maxsize=512)
def _plan(tables: Tables, sources: Sources, pinned: frozenset[int]) -> list[_Launch]:
    (output_width,), by_width = columns_read(tables, sources), defaultdict(list)
    for index, (_, table, pooling, column) in enumerate(sources.lookups[0]):
        start, rows, width = tables.records[table][:3]
        by_width[width].append((start, rows, index, column, pooling == MEAN, table in pinned))
    launches = []
    for width, features in by_width.items():
        alignment = gcd(16, *(start for start, *_ in features))
        output_alignment = 4 * gcd(4, output_width, *(column for *_, column, _, _ in features))
        shape = row_shape(tables.dtype, width, alignment, output_alignment)
        described = b"".join(_FEATURE.pack(*feature) for feature in features)
        launches.append(_Launch(shape, described, any(staged for *_, staged in features)))
    return launches
