"""Puts a checkpoint in its place on a store with no rename and no locks, or takes it away.

The ranks write straight to a new data folder, and writing the manifest commits it. Where a path is both an object and
a prefix, as it is while one form of checkpoint replaces the other, the object counts.
"""

import json
import secrets
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from fsspec.core import url_to_fs

from lightning_rec.strategies.checkpoints.location import Location
from lightning_rec.strategies.checkpoints.manifest import (
    ABANDONED_AFTER,
    CLAIM,
    DATA_FOLDER,
    MANIFEST,
    Manifest,
    data_files,
    folder_in_use,
    is_sharded,
)


class Upload:
    """One save or removal. It answers the same calls as `atomic.Staging`.

    Its claim is an object that lists data folders: they are ours to delete, unless the manifest names them. If this
    process is killed, one that comes a day later settles the claim.
    """

    def __init__(self, target: Location) -> None:
        self._target, self._token = target, secrets.token_hex(6)
        self._claimed: list[str] = []
        self._claim_file = target / f".saving-{self._token}"
        for name in filter(CLAIM.fullmatch, target.names()):
            with suppress(OSError, ValueError, KeyError, TypeError):
                claim = json.loads((target / name).call("cat_file"))
                if time.time() - claim["time"] > ABANDONED_AFTER:
                    _settle(target / name, claim["folders"])
        self._temporary = tempfile.TemporaryDirectory()
        self.scratch = Path(self._temporary.name)

    def close(self) -> None:
        self._temporary.cleanup()
        if self._claimed:
            # The claim stays if the store is down or forbids deleting, and the save is no worse for that.
            with suppress(OSError, ValueError):
                _settle(self._claim_file, self._claimed)

    def make_data_folder(self) -> Location:
        folder = self._target / f"data-{self._token}"
        folder.call("makedirs", exist_ok=True)
        self._claim(folder.name)
        return folder

    def commit_directory(self, manifest: Manifest) -> None:
        if missing := set(manifest.files) - set((self._target / manifest.folder).names()):
            raise OSError(f"rank 0 does not see {min(missing)}. Save to a store that all nodes share")
        self._claim(folder_in_use(self._target))
        # A write that is reported as failed may still arrive, so nothing may be deleted after one.
        claimed, self._claimed = self._claimed, []
        (self._target / MANIFEST).call("pipe_file", manifest.text().encode())
        self._claimed = claimed
        if self._target.call("isfile"):
            self._target.call("rm_file")

    def commit_file(self, file: Path) -> None:
        self._target.parent.call("makedirs", exist_ok=True)
        fs, path = url_to_fs(self._target.url)
        fs.put_file(str(file), path)
        remove_directory(self._target)

    def _claim(self, folder: str | None) -> None:
        if folder:
            self._claimed.append(folder)
            self._claim_file.call("pipe_file", json.dumps({"time": time.time(), "folders": self._claimed}).encode())

    def remove_directory(self) -> None:
        self._claim(folder_in_use(self._target))
        _delete(self._target / MANIFEST)


def remove_directory(target: Location) -> None:
    if is_sharded(target):
        upload = Upload(target)
        try:
            upload.remove_directory()
        finally:
            upload.close()


def remove(target: Location) -> None:
    # In this order, so that an older directory never comes to light.
    remove_directory(target)
    if target.call("isfile"):
        _delete(target)


def _delete(file: Location) -> None:
    with suppress(FileNotFoundError):
        file.call("rm_file")


def _settle(claim: Location, folders: list[str]) -> None:
    target = claim.parent
    unused = [target / name for name in set(filter(DATA_FOLDER.fullmatch, folders)) - {folder_in_use(target)}]
    for file in (*(file for folder in unused for file in data_files(folder)), claim):
        _delete(file)
    # Some of fsspec's file systems do have folders.
    for folder in (*unused, target):
        if folder.call("isdir") and not folder.names():
            folder.call("rmdir")
