"""Brings the ids of equal rows together, which needs no gradient and so can run ahead of it. See keys.cuh."""

import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rec._common import devices
from lightning_rec._common.descriptors import UNPOOLED, Inputs, Sources, Tables
from lightning_rec.cuda_ext.geometry import KEYS_PER_BLOCK, ceil_div, check_count, keys_program, sort_passes
from lightning_rec.cuda_ext.runtime import driver


class Span(NamedTuple):
    """A lookup that has ids, and where its units start."""

    lookup: int
    pooled: bool
    batch: int
    first_unit: int


def spans(sources: Sources, inputs: Sequence[Inputs]) -> Iterator[Span]:
    first_unit = 0
    for lookup, (features, own) in enumerate(zip(sources.lookups, inputs, strict=True)):
        span = Span(lookup, features[0].pooling != UNPOOLED, own.batch(len(features)), first_unit)
        if span.batch and own.ids.numel():
            first_unit += span.batch * len(features) if span.pooled else own.ids.numel()
            check_count(first_unit)
            yield span


@lru_cache(maxsize=512)
def first_keys_of(tables: Tables) -> tuple[int, ...]:
    """Of each table, and then the key of ids that are left out."""
    return tuple(accumulate((record.rows for record in tables.records), initial=0))


def sort(tables: Tables, sources: Sources, inputs: Sequence[Inputs]) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted keys, their values, and the origins, if any are needed."""
    device, no_key = inputs[0].ids.device, first_keys_of(tables)[-1]
    lookups, described = list(spans(sources, inputs)), _describe(tables, sources)
    *starts, count = accumulate((inputs[span.lookup].ids.numel() for span in lookups), initial=0)
    check_count(count)
    keys = torch.empty(count, dtype=torch.int32 if no_key < 2**31 else torch.int64, device=device)
    values = torch.empty(count, dtype=torch.int32, device=device)
    has_factors = sources.has_means or any(own.weights is not None for own in inputs)
    origins = torch.empty(count if has_factors else 0, dtype=torch.int64, device=device)
    for (lookup, _, batch, first_unit), start in zip(lookups, starts, strict=True):
        id_count, bag_count = inputs[lookup].ids.numel(), batch * len(sources.lookups[lookup])
        check_count(bag_count)
        descriptors = devices.constant(described[lookup], device)
        driver.launch(
            device,
            keys_program(keys.dtype),
            {"make_keys": (ceil_div(id_count, KEYS_PER_BLOCK), 1)},
            descriptors.data_ptr(),
            *inputs[lookup].addresses(device),
            *(keys.data_ptr(), values.data_ptr(), origins.data_ptr() if has_factors else 0),
            *(batch, bag_count, id_count, start, first_unit, no_key),
        )
    return *sort_pairs(keys, values, max(1, no_key.bit_length())), origins


def sort_pairs(keys: Tensor, values: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Launches sort.cu on keys from 0 to below ``2 ** bits``, and int32 values. Overwrites both."""
    device, count = keys.device, keys.numel()
    if not count:
        return keys, values
    tile, passes = sort_passes(keys.dtype, bits)
    tiles = ceil_div(count, tile)
    counts = torch.empty(passes[0].digits, tiles + 1, dtype=torch.int32, device=device)
    source, target = (keys, values), (torch.empty_like(keys), torch.empty_like(values))
    for program, shift, digits in passes:
        grids = {"count_digits": (tiles, 1), "scan_counts": (digits, 1), "scatter": (tiles, 1)}
        buffers = [buffer.data_ptr() for buffer in (*source, *target, counts)]
        driver.launch(device, program, grids, *buffers, count, tiles, shift)
        source, target = target, source
    return source


@lru_cache(maxsize=512)
def _describe(tables: Tables, sources: Sources) -> list[bytes]:
    first_keys = first_keys_of(tables)
    return [
        b"".join(
            struct.pack("3q", first_keys[table], tables.records[table].rows if table >= 0 else 0, pooling)
            for _, table, pooling, _ in features
        )
        for features in sources.lookups
    ]
