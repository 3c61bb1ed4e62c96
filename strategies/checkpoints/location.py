"""A path on this machine, or an address that fsspec knows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from fsspec.core import url_to_fs
from fsspec.utils import get_protocol

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Location:
    url: str
    """An absolute path, if it is local."""

    @classmethod
    def of(cls, path: AnyPath) -> "Location":
        text = os.fspath(path)
        if not text.startswith("/") and get_protocol(text) in ("file", "local"):
            text = url_to_fs(text)[1]
        return cls(str(Path(text)) if text.startswith("/") else text.rstrip("/"))

    def __str__(self) -> str:
        return self.url

    __fspath__ = __str__

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.url.rpartition("/")[0] or "/")

    @property
    def protocol(self) -> str:
        return "file" if self.url.startswith("/") else str(get_protocol(self.url))

    @property
    def is_local(self) -> bool:
        return self.protocol == "file"

    @property
    def is_http(self) -> bool:
        return self.protocol in ("http", "https")

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of fsspec's file system on this path."""
        fs, path = (url_to_fs("/")[0], self.url) if self.is_local else url_to_fs(self.url)
        # It would answer from listings that it made before other processes wrote.
        fs.invalidate_cache()
        return getattr(fs, method)(path, *args, **kwargs)

    def names(self) -> list[str]:
        """Of what is in this folder. Empty if it is a file, or nothing."""
        try:
            entries, own = self.call("ls", detail=False), self.call("_strip_protocol").strip("/")
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(entry.rstrip("/").rpartition("/")[2] for entry in entries if entry.strip("/") != own)

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """A new file, which is stored for good when the block ends."""
        with Path(self).open("wb") if self.is_local else self.call("open", "wb") as file:
            yield file
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())
