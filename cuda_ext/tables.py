"""Describes the tables of an update or a sweep as row.cuh wants them: a launch takes those of one width."""

import struct
from collections import defaultdict
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from lightning_rec._common.descriptors import ROW_WISE_ADAGRAD, TABLE, TableRecord, Tables
from lightning_rec.cuda_ext.geometry import RowShape, Task


class OfWidth(NamedTuple):
    width: int
    tables: int
    described: bytes
    alignment: int
    """Of the weights and the state, in bytes."""
    has_stamps: bool


@lru_cache(maxsize=512)
def of_width(tables: Tables, rule: int, first_keys: tuple[int, ...]) -> list[OfWidth]:
    """The tables that have any elements, by rising key."""
    by_width: dict[int, list[tuple[int, TableRecord]]] = defaultdict(list)
    for key, record in sorted(zip(first_keys, tables.records, strict=False)):
        if record.rows and record.width:
            by_width[record.width].append((key, record))
    groups = []
    for width, members in by_width.items():
        records = [record for _, record in members]
        states = [start for record in records for start in (record.first, record.second, record.third)]
        is_aligned = rule == ROW_WISE_ADAGRAD or gcd(16, *states) == 16
        alignment = gcd(16 if is_aligned else tables.dtype.itemsize, *(record.weight for record in records))
        described = b"".join(TABLE.pack(*record) + struct.pack("q", key) for key, record in members)
        groups.append(OfWidth(width, len(members), described, alignment, bool(records[0].stamps)))
    return groups


def tasks_of(rule: int, shape: RowShape) -> tuple[Task, ...]:
    """More than one needs scratch for the squares."""
    return (Task.MEASURE_FOR_STEP, Task.STEP) if rule == ROW_WISE_ADAGRAD and shape.slices > 1 else (Task.STEP,)
