"""Launches forward.cu."""

import struct
from collections import defaultdict
from functools import lru_cache
from itertools import accumulate
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rec.cuda_ext import driver
from lightning_rec.cuda_ext.geometry import THREADS, RowShape, ceil_div, forward_program, row_shape
from lightning_rec.cuda_ext.inputs import address, batch_size, check_count, lookup_addresses

_FEATURE = struct.Struct("5q")
_SHORT_BAG = 3


class _Launch(NamedTuple):
    shape: RowShape
    features: bytes


def forward(
    tables: list[Tensor],
    feature_tables: list[int],
    means: list[bool],
    pooled: bool,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    status: Tensor,
) -> Tensor:
    """The op ``tbe_forward``: one launch for each distinct width."""
    device, dtype = tables[0].device, tables[0].dtype
    places = tuple((address(table, "tables", dtype, device), table.shape) for table in tables)
    output_width, launches = _plan(places, dtype, tuple(feature_tables), tuple(means), pooled)
    batch, id_count = batch_size(offsets, len(feature_tables)), ids.numel()
    bag_count = batch * len(feature_tables)
    check_count(max(id_count, bag_count))
    output = torch.empty(batch if pooled else id_count, output_width, dtype=torch.float32, device=device)
    buffers = (
        *lookup_addresses(ids, offsets, weights, device),
        output.data_ptr(),
        address(status, "status", torch.int64, device, 3),
    )
    short_bags = not pooled or id_count < _SHORT_BAG * bag_count
    for shape, features in launches:
        program, per_block = forward_program(shape, short_bags, weights is not None)
        count = len(features) // _FEATURE.size
        per_feature = ceil_div(batch, per_block)
        blocks = count * per_feature if pooled else max(ceil_div(id_count, per_block), ceil_div(bag_count, THREADS))
        descriptors = driver.constant(device, features)
        driver.launch(
            device,
            program,
            {"pool" if pooled else "gather": (max(blocks, 1), shape.slices)},
            descriptors.data_ptr(),
            *buffers,
            *(count, batch, bag_count, id_count, output_width, per_feature),
        )
    return output


@lru_cache(maxsize=256)
def _plan(
    places: tuple[tuple[int, torch.Size], ...],
    dtype: torch.dtype,
    feature_tables: tuple[int, ...],
    means: tuple[bool, ...],
    pooled: bool,
) -> tuple[int, list[_Launch]]:
    widths = [places[table][1][1] for table in feature_tables]
    if not pooled and len(set(widths)) > 1:
        raise ValueError(f"The tables of an unpooled lookup must share a width, but got {sorted(set(widths))}.")
    *columns, output_width = accumulate(widths, initial=0) if pooled else (*[0] * len(widths), widths[0])
    by_width = defaultdict(list)
    for index, (table, column, mean) in enumerate(zip(feature_tables, columns, means, strict=True)):
        start, (rows, width) = places[table]
        by_width[width].append((start, rows, index, column, mean))
    launches = []
    for width, features in by_width.items():
        alignment = gcd(16, *(start for start, *_ in features))
        output_alignment = 4 * gcd(4, output_width, *(column for *_, column, _ in features))
        shape = row_shape(dtype, width, alignment, output_alignment)
        launches.append(_Launch(shape, b"".join(_FEATURE.pack(*feature) for feature in features)))
    return output_width, launches
