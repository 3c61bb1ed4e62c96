"""A file's rows, encoded once and kept on disk, so that any of them can be read at the speed of a copy.

A store is a folder. ``records`` has a fixed-size record for each row, ``bag<N>`` the hashes of a multi-valued
column, and ``contents.json`` says what they hold. Nothing in it depends on the split or on table sizes.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lightning_rec.data.errors import DataError
from lightning_rec.data.options import Roles

VERSION = 2
RECORDS = "records"
DATA_FILE = re.compile(r"records|bag\d+|unpacked")


def bag_file(position: int) -> str:
    return f"bag{position}"


@dataclass
class Contents:
    """The columns of a store, and what the pass over the file counted."""

    label: str | None
    numeric: list[str]
    categorical: list[str]
    multi_valued: list[str]
    rows: int = 0
    labels: dict[str, int] = field(default_factory=dict)  # rows for each value; a record holds its place here
    distinct: dict[str, int] = field(default_factory=dict)
    decimal: str | None = None

    def covers(self, roles: Roles) -> bool:
        """Whether the store has every column that ``roles`` names, in that role."""
        return (
            roles.categorical is not None
            and roles.label in (None, self.label)
            and set(roles.numeric) <= set(self.numeric)
            and set(roles.categorical) <= set(self.categorical)
            and set(roles.multi_valued) <= set(self.multi_valued)
        )

    @property
    def record(self) -> np.dtype[np.void]:
        return np.dtype(
            [
                ("bag_starts", "<i8", (len(self.multi_valued),)),
                ("bag_lengths", "<i4", (len(self.multi_valued),)),
                ("numbers", "<f4", (len(self.numeric),)),
                ("hashes", "<u4", (len(self.categorical),)),
                ("label", "<u4"),
            ]
        )


@dataclass
class Rows:
    """Rows in memory. The records' ``bag_starts`` point into ``bags``."""

    records: NDArray[np.void]
    bags: list[NDArray[np.uint32]]

    def take(self, rows: NDArray[np.int64]) -> "Rows":
        return Rows(self.records.take(rows), self.bags)


@dataclass(frozen=True)
class EncodedRows:
    folder: Path
    contents: Contents
    lease: object  # keeps the folder from being removed

    def read(self, ranges: Sequence[range]) -> Rows:
        """These runs of rows, joined. Plain reads, since mapped pages would count as the process's memory."""
        records = np.empty(sum(map(len, ranges)), self.contents.record)
        parts = np.split(records, np.cumsum([len(rows) for rows in ranges[:-1]], dtype=np.int64))
        self._fill(RECORDS, [rows.start for rows in ranges], parts)
        bags = []
        for position in range(len(self.contents.multi_valued)):
            starts = [int(part["bag_starts"][0, position]) for part in parts]
            lengths = records["bag_lengths"][:, position]
            sizes = [part["bag_lengths"][:, position].sum() for part in parts]
            bags.append(np.empty(lengths.sum(), "<u4"))
            self._fill(bag_file(position), starts, np.split(bags[-1], np.cumsum(sizes)[:-1]))
            records["bag_starts"][:, position] = np.cumsum(lengths) - lengths
        return Rows(records, bags)

    def _fill(self, name: str, starts: Sequence[int], parts: Sequence[NDArray[np.generic]]) -> None:
        with (self.folder / name).open("rb") as file:
            for start, part in zip(starts, parts, strict=True):
                file.seek(start * part.itemsize)
                if file.readinto(part.view(np.uint8).data) != part.nbytes:
                    raise DataError(f"The cache in {self.folder} is cut short. Delete that folder.")
