"""Brings the ids of equal rows together, which needs no gradient and so can run ahead of it. See keys.cuh."""

import struct
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rec.cuda_ext import driver
from lightning_rec.cuda_ext.geometry import KEYS_PER_BLOCK, ceil_div, keys_program, sort_passes
from lightning_rec.cuda_ext.inputs import batch_size, check_count, lookup_addresses

_MEAN, _UNPOOLED = 1, 2


class Source(NamedTuple):
    """One feature of the ops' ``sources``."""

    lookup: int
    table: int
    pooling: int
    column: int


class Span(NamedTuple):
    """A lookup that has ids, and where its units start."""

    lookup: int
    features: tuple[Source, ...]
    batch: int
    first_unit: int

    @property
    def pooled(self) -> bool:
        return self.features[0].pooling != _UNPOOLED


def spans(sources: list[int], ids: list[Tensor], offsets: list[Tensor]) -> Iterator[Span]:
    first_unit = 0
    for lookup, features in _by_lookup(tuple(sources)):
        span = Span(lookup, features, batch_size(offsets[lookup], len(features)), first_unit)
        if span.batch and ids[lookup].numel():
            first_unit += span.batch * len(features) if span.pooled else ids[lookup].numel()
            check_count(first_unit)
            yield span


def sort(
    rows: list[int], sources: list[int], ids: list[Tensor], offsets: list[Tensor], weights: list[Tensor | None]
) -> tuple[Tensor, Tensor, Tensor]:
    """The op ``tbe_sort``: the sorted keys, their values, and the origins, if any are needed."""
    device, no_key = ids[0].device, sum(rows)
    lookups = list(spans(sources, ids, offsets))
    *starts, count = accumulate((ids[span.lookup].numel() for span in lookups), initial=0)
    check_count(count)
    keys = torch.empty(count, dtype=torch.int32 if no_key < 2**31 else torch.int64, device=device)
    values = torch.empty(count, dtype=torch.int32, device=device)
    has_factors = _MEAN in sources[2::4] or any(each is not None for each in weights)
    origins = torch.empty(count if has_factors else 0, dtype=torch.int64, device=device)
    for (lookup, features, batch, first_unit), start in zip(lookups, starts, strict=True):
        id_count, bag_count = ids[lookup].numel(), batch * len(features)
        check_count(bag_count)
        descriptors = driver.constant(device, _describe(tuple(rows), features))
        driver.launch(
            device,
            keys_program(keys.dtype),
            {"make_keys": (ceil_div(id_count, KEYS_PER_BLOCK), 1)},
            descriptors.data_ptr(),
            *lookup_addresses(ids[lookup], offsets[lookup], weights[lookup], device),
            *(keys.data_ptr(), values.data_ptr(), origins.data_ptr() if has_factors else 0),
            *(batch, bag_count, id_count, max(1, id_count // bag_count), start, first_unit, no_key),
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


@lru_cache(maxsize=256)
def _by_lookup(sources: tuple[int, ...]) -> list[tuple[int, tuple[Source, ...]]]:
    features = (Source(*sources[start : start + 4]) for start in range(0, len(sources), 4))
    return [(lookup, tuple(group)) for lookup, group in groupby(features, key=lambda source: source.lookup)]


@lru_cache(maxsize=256)
def _describe(rows: tuple[int, ...], features: tuple[Source, ...]) -> bytes:
    first_keys = list(accumulate(rows, initial=0))
    return b"".join(
        struct.pack("3q", first_keys[table], rows[table] if table >= 0 else 0, pooling)
        for _, table, pooling, _ in features
    )
