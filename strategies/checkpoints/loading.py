"""Checks and opens either form of a checkpoint, even while another run saves to its path."""

import errno
import os
import pickle
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_rec._common import progress
from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.checkpoints import atomic, shards
from lightning_rec.strategies.checkpoints.archives import Archive, verify_records
from lightning_rec.strategies.checkpoints.location import Location
from lightning_rec.strategies.checkpoints.manifest import (
    BUFFER_BYTES,
    DATA_FOLDER,
    KEY,
    MANIFEST,
    METADATA,
    REFERENCE,
    UNSHARDED,
    Manifest,
    damaged,
    folder_in_use,
    require_known_format,
)
from lightning_rec.strategies.checkpoints.stored import StoredTensor, rebuild

Checkpoint = dict[str, Any]
T = TypeVar("T")

_COPIED_LATER = ("state_dict", "optimizer_states")
_ATTEMPTS = 20
_MOST_HELD = 512
"""Open files, well under the usual limit of 1,024 a process."""


class ReplacedError(OSError):
    """Another run saved to the path, or removed it, during a load."""


def on_each(ranks: Ranks, work: Callable[[], T]) -> T:
    """Run ``work`` on every rank. If it fails on one, it fails on all."""
    try:
        result = work()
    except Exception as error:
        ranks.raise_together(error)
        raise
    ranks.raise_together(None)
    return result


def _hold(owner: object, file: Location) -> Path:
    """A name for the file's present content, or for a download of it, that lasts as long as ``owner``."""
    if file.is_local:
        descriptor = os.open(file, os.O_RDONLY)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            file.call("get_file", f"{scratch}/file")
            descriptor = os.open(f"{scratch}/file", os.O_RDONLY)
    weakref.finalize(owner, os.close, descriptor)
    return Path(f"/proc/self/fd/{descriptor}")


class File:
    """One ordinary checkpoint."""

    identity: Hashable

    def __init__(self, location: Location) -> None:
        self._location, self._held = location, _hold(self, location)
        if self._held.is_dir():
            raise ReplacedError(f"The checkpoint {location} was replaced while it was being loaded.")

    def verify(self, share: slice) -> None:
        try:
            with zipfile.ZipFile(self._held) as archive:
                self.identity = zlib.crc32(str([record.CRC for record in archive.infolist()]).encode())
                verify_records(archive, share)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
            raise damaged(self._location, str(error) or "it ends too soon") from error

    def open(self, weights_only: bool | None) -> Checkpoint:
        def off_the_map(value: Any, where: tuple[Any, ...]) -> Any:
            # Callbacks and loops keep the tensors that they are given, which must outlive the file.
            return value.clone() if type(value) is Tensor and where[0] not in _COPIED_LATER else value

        try:
            loaded = torch.load(self._held, map_location="cpu", weights_only=weights_only, mmap=True)
        except RuntimeError as error:
            if os.strerror(errno.ENOMEM) not in str(error):
                raise damaged(self._location, str(error)) from error
            loaded = self._open_unmapped(weights_only)
        if not isinstance(loaded, dict) or "state_dict" not in loaded:
            raise ValueError(
                f"{self._location} is not a Lightning checkpoint: it has no 'state_dict'. Load bare weights with "
                "load_state_dict()."
            )
        checkpoint: Checkpoint = rebuild(loaded, off_the_map)
        return checkpoint

    def _open_unmapped(self, weights_only: bool | None) -> Any:
        """torch maps a file so that it can be changed in memory, which the system refuses if it could not hold it."""

        def fill(value: Any, where: tuple[Any, ...]) -> Any:
            if not isinstance(value, Tensor):
                return value
            stored = StoredTensor.of(
                "/".join(map(str, where)), value.shape, value.dtype, partial(archive.read_block, value)
            )
            return stored if value.nbytes > BUFFER_BYTES and where[0] in _COPIED_LATER else stored.clone()

        archive = Archive(self._read, 0, self._held.stat().st_size)
        return rebuild(archive.outline(weights_only), fill)

    def _read(self, offset: int, length: int) -> bytes:
        return bytes(Location.of(self._held).call("cat_file", start=offset, end=offset + length))


class Directory:
    """The files of one save. Local ones are held open, so they outlast the next save, which deletes their names."""

    def __init__(self, location: Location, manifest: Manifest) -> None:
        self._location, self._manifest = location, manifest
        self.identity: Hashable = manifest.folder
        self._require_listed({UNSHARDED, METADATA})
        self._files = {name: location / manifest.folder / name for name in manifest.files}
        with self._reading(UNSHARDED):
            self._unsharded = File(self._files[UNSHARDED])
        for name in islice(manifest.files, _MOST_HELD if location.is_local else 0):
            with self._reading(name):
                self._files[name] = Location.of(_hold(self, self._files[name]))

    def _require_listed(self, names: set[str]) -> None:
        if unlisted := names - set(self._manifest.files):
            raise damaged(self._location, f"{MANIFEST} does not list {min(unlisted)}")

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if folder_in_use(self._location) != self._manifest.folder:
                raise ReplacedError(
                    f"The checkpoint {self._location} was replaced or removed while it was being loaded. Load it "
                    "again, or load one that no run saves over."
                ) from error
            if isinstance(error, FileNotFoundError):
                raise damaged(self._location, f"{self._manifest.folder}/{name} is missing") from error
            raise

    def _read(self, name: str, offset: int, length: int) -> bytes:
        end = min(offset + length, self._manifest.files[name].size)
        with self._reading(name):
            return bytes(self._files[name].call("cat_file", start=offset, end=end))

    def verify(self, share: slice) -> None:
        """Read a share of the files through, and compare them with what was written."""
        for name, expected in list(self._manifest.files.items())[share]:
            shown, crc32 = f"{self._manifest.folder}/{name}", 0
            with self._reading(name):
                file = self._files[name]
                size = Path(file).stat().st_size if file.is_local else file.call("size")
            if size != expected.size:
                raise damaged(self._location, f"{shown} has {size} bytes, not {expected.size}")
            for offset in range(0, size, BUFFER_BYTES):
                crc32 = zlib.crc32(self._read(name, offset, BUFFER_BYTES), crc32)
                progress.advance(min(size - offset, BUFFER_BYTES))
            if crc32 != expected.crc32:
                raise damaged(self._location, f"{shown} fails its checksum")

    def open(self, weights_only: bool | None) -> Checkpoint:
        return self.with_shards(self._unsharded.open(weights_only))

    def with_shards(self, unsharded: Checkpoint) -> Checkpoint:
        def put_back(value: Any, _: tuple[Any, ...]) -> Any:
            is_reference = type(value) is dict and REFERENCE in value
            return reader.stored(value[REFERENCE]) if is_reference else value

        try:
            reader = shards.Reader(self._read(METADATA, 0, self._manifest.files[METADATA].size), self._read)
        except pickle.UnpicklingError as error:
            raise damaged(self._location, str(error)) from error
        self._require_listed(reader.files)
        checkpoint: Checkpoint = rebuild(unsharded, put_back)
        return checkpoint


def whole_of(path: Location) -> Location:
    """A directory's unsharded part stands for all of it, for LightningCLI, which looks only into files."""
    return path.parent.parent if path.name == UNSHARDED and DATA_FOLDER.fullmatch(path.parent.name) else path


def find(path: Location) -> File | Directory:
    target = whole_of(path)
    target = atomic.locate(target) if target.is_local else target
    if target.is_http or (Path(target).is_file() if target.is_local else target.call("isfile")):
        return File(target)
    if not target.is_local and not target.names():
        raise FileNotFoundError(f"Checkpoint file not found: {target}")
    manifest = Manifest.read(target)
    if path != whole_of(path) and path.parent.name != manifest.folder:
        raise FileNotFoundError(f"{path} is not of the save that {target} now holds. Give {target}.")
    return Directory(target, manifest)


def load(path: Location, ranks: Ranks, weights_only: bool | None) -> Checkpoint:
    """Check every byte, each rank its share, and open the checkpoint. Tables stay where they are stored."""

    def attempt() -> File | Directory | None:
        try:
            found = find(path)
            with progress.showing("Checking the checkpoint"):
                found.verify(slice(ranks.rank, None, ranks.size))
        except ReplacedError:
            return None
        return found

    seen: list[Hashable] = []
    for _ in range(_ATTEMPTS):
        found = on_each(ranks, attempt)
        before, seen = seen, ranks.gather(found and found.identity)
        if found and len(set(seen)) == 1:
            break
        if seen == before and None not in seen:
            raise OSError(f"The ranks see different checkpoints at {path}. Give a path that all nodes share.")
    else:
        raise OSError(
            f"The checkpoint {path} was replaced during each of {_ATTEMPTS} attempts to load it. Load one that no "
            "run saves over."
        )
    checkpoint = on_each(ranks, lambda: found.open(weights_only))
    if KEY in checkpoint:
        require_known_format(path, checkpoint[KEY]["format"])
    return checkpoint
