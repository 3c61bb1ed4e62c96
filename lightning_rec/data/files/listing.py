"""The files that a path names: one file, a folder or a pattern."""

import glob
import os
import re
import zlib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO

from lightning_rec.data.errors import DataError


@dataclass(frozen=True)
class Listing:
    """Files in the order in which they are joined, as they were when they were listed."""

    name: str
    files: tuple[Path, ...]
    states: tuple[tuple[str, int, int, int], ...]

    @property
    def source(self) -> str:
        return os.path.realpath(self.name)

    @classmethod
    def of(cls, path: Path, without: Path | None = None) -> "Listing":
        """``without`` is a folder that holds no data even if it lies among it, such as the cache."""
        matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
        # A wildcard does not reach into a folder such as Spark's _temporary, unless it starts as that does.
        asked = [part for part in path.parts if _is_aside(part)]
        matches = [
            match
            for match in matches
            if all(any(part == it or fnmatchcase(part, it) for it in asked) for part in match.parts if _is_aside(part))
        ]
        found = {file for match in matches for file in (_below(match) if match.is_dir() else [match])}
        if without and not path.is_file():
            found = {file for file in found if without.resolve() not in file.resolve().parents}
        files = sorted(found, key=_natural)
        if not files:
            problem = "holds no file" if matches else "does not exist"
            raise DataError(f"{path} {problem}. Give a CSV, TSV or Parquet file, or a folder or a pattern of them.")
        states = []
        for file in files:
            if not file.is_file():
                raise DataError(f"{file} is not a regular file. Save its rows as a CSV, TSV or Parquet file.")
            status = file.stat()
            states.append((str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return cls(str(path), tuple(files), tuple(states))


def would_list(path: Path, file: Path) -> bool:
    """Whether ``file``, once it exists, is among those that ``path`` names."""
    places = [file.resolve(), *file.resolve().parents]
    if path.exists():
        return path.resolve() in (places if path.is_dir() else places[:1])
    pattern = path.resolve()
    depth_fits = (place for place in places if "**" in pattern.parts or len(place.parts) == len(pattern.parts))
    return any(fnmatchcase(str(place), str(pattern).replace("**/", "*")) for place in depth_fits)


def _is_aside(name: str) -> bool:
    """Spark and Hadoop give their markers, checksums and unfinished parts such names."""
    return name.startswith((".", "_"))


def _below(folder: Path) -> list[Path]:
    children = [child for child in folder.iterdir() if not _is_aside(child.name)]
    return [file for child in children for file in (_below(child) if child.is_dir() else [child])]


def _natural(path: Path) -> tuple[list[str | int], str]:
    """Puts day_2 before day_10."""
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], str(path)


def checksum(path: Path) -> list[int]:
    """A file's size and its CRC-32."""
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return [size, crc]


def private_file(path: Path) -> BinaryIO:
    """Create a file that only its owner can read."""
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")
