"""Reads a folder that ``torch.distributed.checkpoint`` saved for someone else."""

import io
import math
import pickle
import zipfile
import zlib
from itertools import starmap

from lightning_rec._common import progress
from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.checkpoints import shards
from lightning_rec.strategies.checkpoints.archives import Archive, verify_records
from lightning_rec.strategies.checkpoints.loading import on_each
from lightning_rec.strategies.checkpoints.location import Location
from lightning_rec.strategies.checkpoints.manifest import BUFFER_BYTES, DATA_FOLDER, METADATA, damaged


def is_foreign(path: Location) -> bool:
    try:
        return not path.is_http and not DATA_FOLDER.fullmatch(path.name) and METADATA in path.names()
    except (ValueError, OSError, ImportError):
        # It may be an address that only the user's CheckpointIO can open.
        return False


class Folder:
    def __init__(self, location: Location) -> None:
        self.location = location
        try:
            self.reader = shards.Reader((location / METADATA).call("cat_file"), self._read)
        except (pickle.UnpicklingError, EOFError, AttributeError) as error:
            raise damaged(location, f"{METADATA} cannot be read ({error})") from error
        if missing := self.reader.files - set(location.names()):
            raise damaged(location, f"{min(missing)} is missing")

    def _read(self, name: str, offset: int, length: int) -> bytes:
        return bytes((self.location / name).call("cat_file", start=offset, end=offset + length))

    def archive(self, place: shards.Place) -> Archive:
        return Archive(lambda at, length: self._read(place.relative_path, at, length), place.offset, place.length)

    def verify(self, ranks: Ranks) -> None:
        """Collective. torch would fill what it finds of a tensor, and read no checksum."""
        for key, entry in self.reader.tensors.items():
            if sum(math.prod(chunk.sizes) for chunk in entry.chunks) < math.prod(entry.size):
                raise damaged(self.location, f"it has only some of the shards of '{key}'")
        pieces = [(index.fqn, place) for index, place in self.reader.places.items() if index.fqn in self.reader.tensors]
        with progress.showing("Checking the checkpoint"):
            on_each(ranks, lambda: list(starmap(self._verify, pieces[ranks.rank :: ranks.size])))

    def _verify(self, key: str, place: shards.Place) -> None:
        try:
            verify_records(zipfile.ZipFile(io.BufferedReader(self.archive(place), min(place.length, BUFFER_BYTES))))
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            raise damaged(
                self.location, f"'{key}' in {place.relative_path} is cut short or changed ({error})"
            ) from error
