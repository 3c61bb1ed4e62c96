"""Puts a checkpoint in its place on a file system, or takes it away, in one step.

Until then it lies in a hidden folder next to its path.

new         old                    the one step
any         nothing                rename
file        file or link           rename
directory   directory              the new data folder moves in, then the manifest is replaced
otherwise                          the two names are exchanged
"""

import ctypes
import errno
import fcntl
import hashlib
import os
import secrets
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path

from lightning_rec._common.files import sync
from lightning_rec.strategies.checkpoints.location import Location
from lightning_rec.strategies.checkpoints.manifest import (
    ABANDONED_AFTER,
    DATA_FOLDER,
    MANIFEST,
    Manifest,
    data_files,
    folder_in_use,
    is_sharded,
    require_room,
)

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_PATH_CHANGED = (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.EISDIR, errno.ENOTDIR)


class Staging:
    """The hidden folder of one save or removal. It is locked while in use, so that other runs leave it alone.

    An empty file in it that is named after a data folder is a claim: that folder of the target is ours to delete,
    unless the manifest names it. If this process is killed, the next one settles the claims.
    """

    def __init__(self, target: Location) -> None:
        self._target = Path(target)
        _clear_abandoned(self._target)
        while True:
            self.scratch = Path(f"{_own_prefix(self._target)}{secrets.token_hex(6)}")
            self.scratch.mkdir(parents=True)
            # Until it is locked, another run may clear it away.
            with suppress(FileNotFoundError):
                self._lock = (self.scratch / "lock").open("ab")
                with suppress(OSError):
                    fcntl.flock(self._lock, fcntl.LOCK_EX)
                if (self.scratch / "lock").exists():
                    break
                self._lock.close()
        self._new = self.scratch / "new"

    def close(self) -> None:
        with self._lock:
            _settle(self.scratch, self._target)
        # On NFS a file that is open keeps its folder, so this comes after the lock's end.
        shutil.rmtree(self.scratch, ignore_errors=True)

    def make_data_folder(self) -> Location:
        folder = self._new / f"data-{secrets.token_hex(6)}"
        folder.mkdir(parents=True)
        return Location.of(folder)

    def commit_directory(self, manifest: Manifest) -> None:
        with Location.of(self._new / MANIFEST).create() as file:
            file.write(manifest.text().encode())
        sync(self._new / manifest.folder)
        sync(self._new)
        self._commit(self._new, manifest.folder)

    def commit_file(self, file: Path) -> None:
        self._commit(file, None)

    def _commit(self, new: Path, folder: str | None) -> None:
        try:
            self._move_in(new, folder)
        except OSError as error:
            if error.errno not in _PATH_CHANGED:
                raise
            # Another run made or removed the target between the look and the step.
            self._move_in(new, folder)
        sync(self._target.parent)
        _delete(_hidden(self._target, "previous"))

    def _move_in(self, new: Path, folder: str | None) -> None:
        target = self._target
        require_replaceable(Location.of(target), for_file=folder is None)
        if folder and _is_directory(target):
            self._claim(folder)
            (new / folder).rename(target / folder)
            sync(target)
            self._claim(folder_in_use(Location.of(target)))
            (new / MANIFEST).replace(target / MANIFEST)
            sync(target)
        elif os.path.lexists(target) and (folder or _is_directory(target)):
            _exchange(new, target)
        else:
            new.replace(target)

    def _claim(self, folder: str | None) -> None:
        if folder:
            (self.scratch / folder).touch()

    def remove_directory(self) -> None:
        self._claim(folder_in_use(Location.of(self._target)))
        (self._target / MANIFEST).unlink(missing_ok=True)
        _settle(self.scratch, self._target)
        with suppress(OSError):
            self._target.rmdir()


def require_replaceable(target: Location, for_file: bool) -> None:
    """A link is replaced itself, so what it leads to is of no concern."""
    if _is_directory(Path(target)):
        require_room(target, for_file)


def remove(target: Location) -> None:
    path = Path(target)
    if not _is_directory(path):
        path.unlink(missing_ok=True)
    elif is_sharded(target):
        staging = Staging(target)
        try:
            staging.remove_directory()
        finally:
            staging.close()
    _delete(_hidden(path, "previous"))


def locate(target: Location) -> Location:
    for path in (Path(target), _hidden(Path(target), "previous"), Path(target)):
        if path.exists():
            return Location.of(path)
    raise FileNotFoundError(f"Checkpoint file not found: {target}")


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def _hidden(target: Path, role: str) -> Path:
    # Lightning finds "last" and "hpc" checkpoints by a part of their names, so this must not repeat it.
    return target.parent / f".{_short_hash(target.name)}.{role}"


def _own_prefix(target: Path) -> Path:
    return _hidden(target, f"saving-{_short_hash(socket.gethostname())}-")


def _is_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _delete(path: Path) -> None:
    if _is_directory(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _settle(staging: Path, target: Path) -> None:
    """Move the claimed files that the checkpoint does not use into ``staging``, which is quicker than to delete."""
    with suppress(OSError, ValueError):
        claims = set(filter(DATA_FOLDER.fullmatch, os.listdir(staging))) if _is_directory(target) else set()
        for folder in claims and claims - {folder_in_use(Location.of(target))}:
            with suppress(OSError):
                for file in data_files(Location.of(target / folder)):
                    Path(file).rename(staging / f"{folder}-{file.name}")
                (target / folder).rmdir()


def _clear_abandoned(target: Path) -> None:
    for staging in target.parent.glob(f"{_hidden(target, 'saving-').name}*"):
        with suppress(OSError):
            if _is_directory(staging):
                _clear_if_dead(staging, target)


def _clear_if_dead(staging: Path, target: Path) -> None:
    # Some cluster file systems have no locks, and others keep each host's to itself.
    idle = time.time() - max(path.lstat().st_mtime for path in (staging, *staging.rglob("*"))) > ABANDONED_AFTER
    if not (idle or staging.name.startswith(_own_prefix(target).name)):
        return
    with (staging / "lock").open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError) or not idle:
                return
        _settle(staging, target)
        shutil.rmtree(staging, ignore_errors=True)
    # For NFS, as in `Staging.close`.
    staging.rmdir()


def _exchange(new: Path, target: Path) -> None:
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = _AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(target)
    if renameat2 is None or renameat2(*paths, _RENAME_EXCHANGE) != 0:
        # Network file systems cannot. Between these renames, `locate` finds the old checkpoint.
        previous = _hidden(target, "previous")
        _delete(previous)
        target.rename(previous)
        new.rename(target)
