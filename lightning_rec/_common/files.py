"""Writes a file or a folder so that readers, other writers and a crash see all of it or none."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def sync(path: Path) -> None:
    """Put a file's bytes, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder.
        if error.errno != errno.EINVAL:
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an unused name at which to make a file or a folder. If the block ends well, it becomes ``path``.

    A file replaces a file in one step. A folder that holds anything is never replaced: that raises
    ``FileExistsError``, which tells the later of two processes that build the same folder to use the first one's.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex[:16]}.partial")
    try:
        yield partial
        for made in (*partial.rglob("*"), partial):
            sync(made)
        try:
            partial.replace(path)
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:
                raise FileExistsError(errno.EEXIST, "A folder that is not empty is in the way", str(path)) from None
            raise
    finally:
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink(missing_ok=True)
