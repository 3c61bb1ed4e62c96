"""Which rows train and which validate: the last in the files, or the latest by a time column."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lightning_rec.data.encoded.records import EncodedRows
from lightning_rec.data.errors import DataError

BLOCK_ROWS = 1024
_SAMPLED_TIMES = 2**20
_SCAN_BYTES = 16 * 2**20


@dataclass(frozen=True, eq=False)
class Selection:
    """Some of the encoded rows, in blocks of consecutive ones. With a period, only those whose time lies in it."""

    encoded: EncodedRows
    span: range
    counts: NDArray[np.int64]  # the rows selected in each block
    period: tuple[float, float] | None = None

    @classmethod
    def of(cls, encoded: EncodedRows, span: range | None = None) -> "Selection":
        span = range(encoded.contents.rows) if span is None else span
        return cls(encoded, span, np.minimum(span.stop - np.arange(span.start, span.stop, BLOCK_ROWS), BLOCK_ROWS))

    def __len__(self) -> int:
        return int(self.counts.sum())

    def read(self, blocks: Sequence[int]) -> NDArray[np.void]:
        return self._read([self.span[block * BLOCK_ROWS : (block + 1) * BLOCK_ROWS] for block in blocks])

    def sample(self, blocks: int) -> NDArray[np.void]:
        """About this many blocks' worth of rows, from all over the files."""
        if self.period is not None:
            filled = np.flatnonzero(self.counts)
            return self.read(filled[:: math.ceil(len(filled) / blocks)].tolist())
        step = max(BLOCK_ROWS, len(self.span) // blocks)
        return self._read([self.span[start : start + BLOCK_ROWS] for start in range(0, len(self.span), step)])

    def _read(self, ranges: Sequence[range]) -> NDArray[np.void]:
        records = self.encoded.read(ranges)
        if self.period is None:
            return records
        times = records["time"][:, 0]
        return records[(self.period[0] <= times) & (times < self.period[1])]


def split(encoded: EncodedRows, fraction: float, by_time: bool) -> tuple[Selection, Selection]:
    """The rows that train, and the ``fraction`` that validates."""
    rows = encoded.contents.rows
    cut = rows - round(rows * fraction)
    if not by_time or cut in (0, rows):
        return Selection.of(encoded, range(cut)), Selection.of(encoded, range(cut, rows))

    # The rows of one moment stay together, so the cut is at the change of time that is nearest to the fraction.
    sample = np.sort(np.concatenate([times[:: math.ceil(rows / _SAMPLED_TIMES)].copy() for times in _times(encoded)]))
    changes = np.flatnonzero(np.diff(sample)) + 1
    if not len(changes):
        raise DataError("All rows have the same --data.time, so none is later. Leave that option out.")
    moment = float(sample[changes[np.abs(changes - len(sample) * cut / rows).argmin()]])
    earlier = np.concatenate(
        [np.add.reduceat(times < moment, range(0, len(times), BLOCK_ROWS), dtype=np.int64) for times in _times(encoded)]
    )
    whole = Selection.of(encoded)
    return (
        Selection(encoded, whole.span, earlier, (-math.inf, moment)),
        Selection(encoded, whole.span, whole.counts - earlier, (moment, math.inf)),
    )


def _times(encoded: EncodedRows) -> Iterator[NDArray[np.float64]]:
    rows = encoded.contents.rows
    step = BLOCK_ROWS * max(_SCAN_BYTES // (BLOCK_ROWS * encoded.contents.record.itemsize), 1)
    for start, stop in pairwise([*range(0, rows, step), rows]):
        yield encoded.read([range(start, stop)])["time"][:, 0]
