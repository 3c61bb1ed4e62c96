"""Puts a checkpoint in its place, or takes it away, in one step.

Until then it lies in a hidden folder next to its path.

new         old                    the one step
any         nothing                rename
file        file or link           rename
directory   directory              the new data folder moves in, then the manifest is replaced
otherwise                          the two names are exchanged
"""

import ctypes
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lightning_rec.strategies.checkpoints.manifest import DATA_FOLDER, MANIFEST

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _hidden(target: Path, role: str) -> Path:
    # Lightning finds "last" and "hpc" checkpoints by a part of their names, so this must not repeat it.
    return target.with_name(f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}.{role}")


def _is_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _delete(path: Path) -> None:
    if _is_directory(path):
        # On NFS a file that is still open somewhere keeps its folder. The next save tries again.
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    """A new file, which is on the disk when the block ends."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _require_checkpoint(target: Path) -> None:
    if _is_directory(target):
        names = os.listdir(target)
        if names and not any(DATA_FOLDER.fullmatch(name) for name in names):
            raise IsADirectoryError(
                f"{target} is a directory that holds something other than a checkpoint. Give the "
                f"checkpoint a name of its own, such as {target / 'model.ckpt'}."
            )


def begin(target: Path) -> Path:
    """Make an empty folder to write in, and clear away what killed saves to this target have left."""
    _require_checkpoint(target)
    prefix = _hidden(target, "saving-")
    for stale in target.parent.glob(f"{prefix.name}*"):
        _delete(stale)
    staging = prefix.with_name(prefix.name + secrets.token_hex(6))
    staging.mkdir(parents=True)
    return staging


def abandon(staging: Path) -> None:
    _delete(staging)


def commit(new: Path, target: Path) -> None:
    """Move a finished file or directory to ``target``. What is left at ``new`` is to be thrown away."""
    if new.is_dir():
        (folder,) = (entry for entry in new.iterdir() if entry.name != MANIFEST)
        _sync(folder)
        _sync(new)
    if new.is_dir() and _is_directory(target):
        folder.rename(target / folder.name)
        _sync(target)
        (new / MANIFEST).replace(target / MANIFEST)
        _sync(target)
        for entry in target.iterdir():
            if DATA_FOLDER.fullmatch(entry.name) and entry.name != folder.name:
                _delete(entry)
    elif os.path.lexists(target) and (new.is_dir() or _is_directory(target)):
        _exchange(new, target)
    else:
        new.replace(target)
    _sync(target.parent)
    _delete(_hidden(target, "previous"))


def _exchange(new: Path, target: Path) -> None:
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = _AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(target)
    if renameat2 is None or renameat2(*paths, _RENAME_EXCHANGE) != 0:
        # Network file systems cannot. Between these renames, `locate` finds the old checkpoint.
        previous = _hidden(target, "previous")
        _delete(previous)
        target.rename(previous)
        new.rename(target)


def locate(target: Path) -> Path:
    for path in (target, _hidden(target, "previous")):
        if path.exists():
            return path
    raise FileNotFoundError(f"Checkpoint file not found: {target}")


def remove(target: Path) -> None:
    if _is_directory(target):
        staging = begin(target)
        target.rename(staging / "removed")
        target = staging
    _delete(target)
