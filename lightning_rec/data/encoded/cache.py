"""Keeps encoded rows for later runs: private to the user, checked for damage, and bounded in size.

An entry is a folder with a lock file, on which every process that uses it holds a shared lock. Only an entry whose
lock can be taken exclusively is ever removed, and of it only the files that an entry has.
"""

import fcntl
import hashlib
import json
import logging
import os
import re
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lightning_rec.data.encoded.convert import convert
from lightning_rec.data.encoded.records import DATA_FILE, VERSION, Contents, EncodedRows
from lightning_rec.data.errors import DataError
from lightning_rec.data.files.listing import Listing, checksum, private_file
from lightning_rec.data.options import Dialect, Roles

_CONTENTS, _LOCK = "contents.json", "lock"
_ENTRY = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}-[0-9a-f]{8}")  # the path, the state of its files, and a unique part

log = logging.getLogger("lightning.pytorch.lightning_rec")


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning_rec" / "data"


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


class _Lease:
    """Keeps an entry from being removed for as long as this object, or a copy of it, lives."""

    def __init__(self, entry: Path) -> None:
        self.entry = entry
        descriptor = os.open(entry / _LOCK, os.O_RDWR)
        self.release = weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(descriptor)  # the least recently used entries go first

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lease, (self.entry,)


@contextmanager
def _locked(path: Path, flags: int = os.O_CREAT, wait: bool = True) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDWR | flags, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Cache:
    folder: Path
    max_bytes: float

    def home(self) -> Path:
        """This user's folder, which nobody else can read or write."""
        home = self.folder / f"user-{os.getuid()}"
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            home.mkdir(0o700, exist_ok=True)
            if home.is_symlink() or home.stat().st_uid != os.getuid():
                raise DataError(f"{home} is a link, or belongs to another user. Give another --data.cache_dir.")
            home.chmod(0o700)
        except OSError as error:
            raise DataError(f"Cannot make the cache: {error}. Give a writable --data.cache_dir.") from None
        return home

    def open(self, listing: Listing, dialect: Dialect, roles: Roles) -> EncodedRows:
        """The rows of these files. One process encodes them, and any other waits for that."""
        home, source = self.home(), _digest(listing.source)
        prefix = f"{source}-{_digest(VERSION, listing.states)}"
        try:
            if found := _find(home, prefix, dialect, roles):
                return found
            # One of 256 locks, since a lock file cannot be removed safely and the paths are without number.
            with _locked(home / f"{source[:2]}.lock"):
                return _find(home, prefix, dialect, roles) or self._build(home, prefix, listing, dialect, roles)
        except OSError as error:
            raise DataError(
                f"Cannot encode {listing.name} into {self.folder}: {error}. The file must be readable, and "
                "--data.cache_dir a writable folder with room for 4 bytes a cell."
            ) from None

    def _build(self, home: Path, prefix: str, listing: Listing, dialect: Dialect, roles: Roles) -> EncodedRows:
        entry = home / f"{prefix}-{uuid.uuid4().hex[:8]}"
        log.info(f"Encoding {listing.name} once, into {entry}")
        with _locked(home / _LOCK):  # or another run could take the new entry for one that a killed run left
            entry.mkdir(0o700)
            private_file(entry / _LOCK).close()
            lease = _Lease(entry)
        try:
            self._evict(home, prefix)
            contents = convert(listing, dialect, roles, entry)
            saved = {
                "request": _request(dialect, roles),
                "checksums": {file.name: checksum(file) for file in _data_files(entry)},
                "contents": asdict(contents),
            }
            # With its digest, a file that is cut short reads as damaged. So nothing needs a rename or a sync.
            text = json.dumps(saved)
            with private_file(entry / _CONTENTS) as file:
                file.write(json.dumps([_digest(text), text]).encode())
        except BaseException:
            lease.release()
            _remove(entry)
            raise
        self._evict(home, prefix)
        return EncodedRows(entry, contents, lease)

    def _evict(self, home: Path, prefix: str) -> None:
        """Remove what killed runs left, what this path's files held earlier, and then the least recently used."""
        source, kept = prefix.partition("-")[0], []
        with _locked(home / _LOCK):
            for entry in _entries(home, ""):
                outdated = entry.name.startswith(source) and not entry.name.startswith(prefix)
                if outdated or _saved(entry) is None:
                    _remove(entry)
                with suppress(FileNotFoundError):
                    size = sum(file.stat().st_size for file in _data_files(entry))
                    kept.append(((entry / _LOCK).stat().st_mtime_ns, size, entry))
            total = sum(size for _, size, _ in kept)
            for _, size, entry in sorted(kept):
                if total > self.max_bytes and _remove(entry):
                    total -= size


def _entries(home: Path, prefix: str) -> list[Path]:
    entries = sorted(entry for entry in home.glob(f"{prefix}*") if _ENTRY.fullmatch(entry.name))
    return [entry for entry in entries if not entry.is_symlink() and (entry / _LOCK).is_file()]


def _data_files(entry: Path) -> list[Path]:
    return [file for file in entry.iterdir() if DATA_FILE.fullmatch(file.name)]


def _request(dialect: Dialect, roles: Roles) -> dict[str, Any]:
    spelling = _digest(replace(dialect, decimal=None), roles.value_separator)
    return {"spelling": spelling, "decimal": dialect.decimal, "roles": _digest(roles)}


def _saved(entry: Path) -> dict[str, Any] | None:
    """What an entry says of itself, unless it is unfinished or that is damaged."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        digest, text = json.loads((entry / _CONTENTS).read_bytes())
        if digest == _digest(text):
            return dict(json.loads(text))
    return None


def _find(home: Path, prefix: str, dialect: Dialect, roles: Roles) -> EncodedRows | None:
    wanted = _request(dialect, roles)
    for entry in _entries(home, prefix):
        if (saved := _saved(entry)) is None:
            continue
        contents, made = Contents(**saved["contents"]), saved["request"]
        # A model asks by name for the columns and the mark that its training found. That needs no second pass.
        if (
            made["spelling"] != wanted["spelling"]
            or dialect.decimal not in (made["decimal"], contents.decimal or ".")
            or not (made["roles"] == wanted["roles"] or contents.covers(roles))
        ):
            continue
        try:
            lease = _Lease(entry)
        except FileNotFoundError:
            continue
        with suppress(FileNotFoundError):
            if all(checksum(entry / name) == value for name, value in saved["checksums"].items()):
                return EncodedRows(entry, contents, lease)
            log.warning(f"The cache in {entry} is damaged, and is made again.")
        lease.release()
        (entry / _CONTENTS).unlink(missing_ok=True)
    return None


def _remove(entry: Path) -> bool:
    """Remove an entry, unless a live run uses it."""
    try:
        with _locked(entry / _LOCK, flags=0, wait=False):
            for file in (entry / _CONTENTS, *_data_files(entry), entry / _LOCK):
                file.unlink(missing_ok=True)
    except (BlockingIOError, FileNotFoundError):
        return False
    with suppress(OSError):  # someone has put a file of their own here
        entry.rmdir()
    return True
