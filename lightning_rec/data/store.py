"""A file's rows, encoded once and kept on disk, so that any of them can be read at the speed of a copy.

A store is a folder. ``records`` has a fixed-size record for each row, ``bag<N>`` the hashes of a multi-valued
column, and ``contents.json`` says what they hold. Nothing in it depends on the split or on table sizes.
"""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from lightning_rec.data.errors import DataError
from lightning_rec.data.options import Dialect, Roles

VERSION = 1
RECORDS = "records"
_CONTENTS = "contents.json"

log = logging.getLogger("lightning.pytorch.lightning_rec")


def bag_file(position: int) -> str:
    return f"bag{position}"


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning_rec" / "data"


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
    version: int = VERSION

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
class Store:
    folder: Path
    contents: Contents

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


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def open_store(path: Path, dialect: Dialect, roles: Roles, cache: Path) -> Store:
    """The store of this file as it is now. One process encodes it, and any other waits for that."""
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise DataError(f"{path} {problem}. Give the path of a CSV, TSV or Parquet file.")
    real, status = path.resolve(), path.stat()
    home = cache / _digest(str(real))
    revision = _digest(VERSION, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    spelling = _digest(dialect, roles.value_separator)
    folder = home / revision / f"{spelling}-{_digest(roles)}"
    try:
        # A model asks by name for the columns that its training took by default. That needs no second pass.
        for store in map(_load, sorted(folder.parent.glob(f"{spelling}-*"))):
            if store.contents.covers(roles):
                return store
        if not folder.exists():
            home.mkdir(parents=True, exist_ok=True)
            with FileLock(home.with_suffix(".lock")):
                if not folder.exists():
                    log.info(f"Encoding {path} once, into {home}")
                    _build(real, dialect, roles, folder)
    except DataError as error:
        raise DataError(f"Cannot read {path}: {error}") from None
    except OSError as error:
        raise DataError(
            f"Cannot encode {path} into {cache}: {error}. The file must be readable, and --data.cache_dir a "
            "writable folder with room for 4 bytes a cell."
        ) from None
    return _load(folder)


def _load(folder: Path) -> Store:
    return Store(folder, Contents(**json.loads((folder / _CONTENTS).read_text())))


def _build(path: Path, dialect: Dialect, roles: Roles, folder: Path) -> None:
    # Imported here so that a run from the cache does not load DuckDB.
    from lightning_rec.data.convert import convert

    revision, home = folder.parents[:2]
    # Stores of the file's earlier revisions, and what a killed run left.
    for stale in set(home.iterdir()) - {revision}:
        shutil.rmtree(stale)
    partial = home / "partial"
    partial.mkdir()
    try:
        contents = convert(path, dialect, roles, partial)
        (partial / _CONTENTS).write_text(json.dumps(asdict(contents)))
        revision.mkdir(exist_ok=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
