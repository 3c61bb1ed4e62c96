"""A file's rows, encoded once and kept on disk, so that any of them can be read at the speed of a copy.

``records`` has a fixed-size record for each row, and ``bag<N>`` the hashes of a multi-valued column. Nothing in them
depends on the split or on table sizes. Numbers are kept squashed, since the logarithm would take half of an epoch.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lightning_rec.data.errors import DataError
from lightning_rec.data.hashing import Hashes, hash_type
from lightning_rec.data.options import Roles

VERSION = 3
RECORDS = "records"
DATA_FILE = re.compile(r"records|bag\d+|unpacked")


def bag_file(position: int) -> str:
    return f"bag{position}"


@dataclass
class Contents:
    """The columns of the records, and what the pass over the files found."""

    labels: dict[str, dict[str, int]]  # the rows of each value; a record holds its place here
    numeric: list[str]
    categorical: list[str]
    multi_valued: list[str]
    beside: list[str | None]  # the columns of weights, times and groups
    columns: list[str] = field(default_factory=list)  # all that the files have
    rows: int = 0
    blank_rows: int = 0
    title_rows: int = 0
    fingerprint: str = ""  # of the files' bytes, whatever their paths
    decimal: str | None = None
    distinct: dict[str, int] = field(default_factory=dict)
    # For the hashed columns that look like numbers: a cell with a fraction, and one that is no number.
    fractions: dict[str, str] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    rounded: list[str] = field(default_factory=list)
    unfit: dict[str, str] = field(default_factory=dict)
    wide: bool = False

    def covers(self, roles: Roles) -> bool:
        """Whether these are the rows that ``roles`` would give, with every column in its role."""
        beside = zip((roles.weight, roles.time, roles.group), self.beside, strict=True)
        return (
            roles.closed
            and roles.wide == self.wide
            and (roles.labels == tuple(self.labels) if roles.labels else not self.blank_rows)
            and set(roles.numeric) <= set(self.numeric) - (set(self.texts) - set(roles.categorical))
            and set(roles.categorical) <= set(self.categorical)
            and set(roles.multi_valued) <= set(self.multi_valued)
            and all(wanted in (None, held) for wanted, held in beside)
        )

    @property
    def record(self) -> np.dtype[np.void]:
        weights, times, groups = (int(name is not None) for name in self.beside)
        return np.dtype(
            [
                ("bag_starts", "<i8", (len(self.multi_valued),)),
                ("time", "<f8", (times,)),
                ("group", "<i8", (groups,)),
                ("bag_lengths", "<i4", (len(self.multi_valued),)),
                ("numbers", "<f4", (len(self.numeric),)),
                ("hashes", hash_type(self.wide), (len(self.categorical),)),
                ("weight", "<f4", (weights,)),
                ("labels", "u1", (len(self.labels),)),
            ],
            align=True,
        )


@dataclass(frozen=True)
class EncodedRows:
    folder: Path
    contents: Contents
    lease: object  # keeps the folder from being removed

    def read(self, ranges: Sequence[range]) -> NDArray[np.void]:
        """The records of these runs of rows. Plain reads, since mapped pages would count as the process's memory."""
        records = np.empty(sum(map(len, ranges)), self.contents.record)
        self._fill(RECORDS, [rows.start for rows in ranges], [len(rows) for rows in ranges], records)
        return records

    def read_bags(self, position: int, starts: Sequence[int], lengths: Sequence[int]) -> Hashes:
        """These runs of a multi-valued column's hashes, joined."""
        hashes = np.empty(sum(lengths), hash_type(self.contents.wide))
        self._fill(bag_file(position), starts, lengths, hashes)
        return hashes

    def _fill(self, name: str, starts: Sequence[int], lengths: Sequence[int], array: NDArray[np.generic]) -> None:
        size, rest = array.itemsize, array.view(np.uint8).data
        with (self.folder / name).open("rb", buffering=0) as file:
            for start, length in zip(starts, lengths, strict=True):
                if length and os.preadv(file.fileno(), [rest[: length * size]], start * size) != length * size:
                    raise DataError(f"The cache in {self.folder} was cut short while in use. Start the run again.")
                rest = rest[length * size :]
