"""Keeps each file's encoded rows for later runs."""

import hashlib
import json
import logging
import os
import shutil
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock

from lightning_rec.data.encoded.convert import convert
from lightning_rec.data.encoded.records import VERSION, Contents, EncodedRows
from lightning_rec.data.errors import DataError
from lightning_rec.data.options import Dialect, Roles

_CONTENTS = "contents.json"

log = logging.getLogger("lightning.pytorch.lightning_rec")


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning_rec" / "data"


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def open_encoded(path: Path, dialect: Dialect, roles: Roles, cache: Path) -> EncodedRows:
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


def _load(folder: Path) -> EncodedRows:
    return EncodedRows(folder, Contents(**json.loads((folder / _CONTENTS).read_text())))


def _build(path: Path, dialect: Dialect, roles: Roles, folder: Path) -> None:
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
