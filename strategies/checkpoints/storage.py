"""Saves and opens the two forms of a checkpoint: one ordinary file, and a directory of shards."""

import os
import pickle
import secrets
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from fsspec.core import url_to_fs
from fsspec.utils import get_protocol
from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor

from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.checkpoints import atomic, shards
from lightning_rec.strategies.checkpoints.manifest import KEY, MANIFEST, Digest, Manifest, damaged
from lightning_rec.strategies.checkpoints.stored import StoredTensor, rebuild

Checkpoint = dict[str, Any]
T = TypeVar("T")

_UNSHARDED = "unsharded.pt"
_REFERENCE = "lightning_rec.sharded_tensor"
"""In the unsharded part, ``{_REFERENCE: key}`` stands where a sharded tensor was."""


def is_local(path: str | os.PathLike[str]) -> bool:
    return bool(get_protocol(os.fspath(path)) in ("file", "local"))


def local_path(path: str | os.PathLike[str], user: str) -> Path:
    if not is_local(path):
        raise ValueError(
            f"{user} cannot use {path}, because it needs a file system that renames in one step. Give a "
            "local path that all nodes share, and copy the checkpoint from or to there."
        )
    return Path(url_to_fs(os.fspath(path))[1])


def _on_each(ranks: Ranks, work: Callable[[], T]) -> T:
    """Run ``work`` on every rank. If it fails on one, it fails on all."""
    try:
        result = work()
    except Exception as error:
        ranks.raise_together(error)
        raise
    ranks.raise_together(None)
    return result


@contextmanager
def _naming(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise type(error)(
            f"Could not save the checkpoint {target}: {error}. What was at that path is unchanged."
        ) from error


def _dump(value: Any, path: Path) -> None:
    with atomic.durable(path) as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:
            # torch hides a failed write behind a failure to close its archive.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def save_file(make: Callable[[Path], Checkpoint], target: Path) -> None:
    """Save what ``make`` returns. It is given a folder for scratch files."""
    with _naming(target):
        staging = atomic.begin(target)
    try:
        with _naming(target):
            _dump(make(staging), staging / "new")
        atomic.commit(staging / "new", target)
    finally:
        atomic.abandon(staging)


def save_directory(checkpoint: Checkpoint, target: Path, ranks: Ranks) -> None:
    """Every rank writes its shards. Rank 0 writes the rest, and its ``target`` is the one that counts."""
    tensors: dict[str, ShardedTensor] = {}

    def take_out(value: Any, path: tuple[Any, ...]) -> Any:
        if not isinstance(value, ShardedTensor):
            return value
        key = _key(checkpoint, path)
        tensors[key] = value
        return {_REFERENCE: key}

    def prepare() -> Path:
        folder = atomic.begin(target) / "new" / f"data-{secrets.token_hex(6)}"
        folder.mkdir(parents=True)
        return folder

    def write_unsharded() -> None:
        if not folder.is_dir():
            raise OSError(
                f"rank {ranks.rank} does not see the folder that rank 0 made in {target.parent}. "
                "Save to a file system that all nodes share"
            )
        if ranks.rank == 0:
            _dump(unsharded, folder / _UNSHARDED)

    def digests() -> dict[str, Digest]:
        own = [*folder.glob(f"__{ranks.rank}_*")]
        own += [folder / _UNSHARDED, folder / shards.METADATA] if ranks.rank == 0 else []
        return {path.name: Digest.of(path) for path in own}

    def write_manifest() -> None:
        with atomic.durable(folder.parent / MANIFEST) as file:
            file.write(Manifest(folder.name, files).text().encode())

    unsharded = rebuild(checkpoint, take_out)
    with _naming(target):
        folder = ranks.from_first(prepare)
    try:
        with _naming(target):
            _on_each(ranks, write_unsharded)
            shards.write(tensors, folder, ranks.control)
            files = {n: d for own in ranks.gather(_on_each(ranks, digests)) for n, d in own.items()}
            ranks.from_first(write_manifest)
        ranks.from_first(lambda: atomic.commit(folder.parent, target))
    finally:
        if ranks.rank == 0:
            atomic.abandon(folder.parent.parent)


def _key(checkpoint: Checkpoint, path: tuple[Any, ...]) -> str:
    match path:
        case ("optimizer_states", optimizer, "state", int(index), *rest):
            names = [name for group in checkpoint[KEY]["parameter_names"][optimizer] for name in group]
            path = ("optimizer_states", optimizer, names[index], *rest)
    return "/".join(map(str, path))


def load(target: Path, ranks: Ranks, weights_only: bool | None) -> Checkpoint:
    """Check every byte, each rank its share, and open the checkpoint. Tables stay on disk."""
    share = slice(ranks.rank, None, ranks.size)

    def verify() -> tuple[Path, Manifest | None]:
        path = atomic.locate(target)
        if path.is_file():
            _verify_file(path, share)
            return path, None
        manifest = Manifest.read(path)
        manifest.verify(path, share)
        return path, manifest

    path, manifest = _on_each(ranks, verify)
    if manifest is None:
        return _on_each(ranks, lambda: _open_file(path, weights_only))
    return _on_each(ranks, lambda: _open_directory(path, manifest, weights_only))


def _verify_file(path: Path, share: slice) -> None:
    """torch writes a checksum for each record of its archive, and never reads it."""
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            for record in archive.infolist()[share]:
                # The checksum is 0 where `torch.serialization.set_crc32_options` turned it off.
                with archive.open(record) as stream:
                    while record.CRC and stream.read(2**20):
                        pass
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
            raise damaged(path, str(error) or "it ends too soon") from error


def _open_file(path: Path, weights_only: bool | None) -> Checkpoint:
    def off_the_map(value: Any, where: tuple[Any, ...]) -> Any:
        # Callbacks and loops keep the tensors that they are given, which must outlive the file.
        copied_later = where[:1] in (("state_dict",), ("optimizer_states",))
        return value.clone() if type(value) is Tensor and not copied_later else value

    try:
        loaded = torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)
    except RuntimeError as error:
        raise damaged(path, str(error)) from error
    if not isinstance(loaded, dict) or "state_dict" not in loaded:
        raise ValueError(
            f"{path} is not a Lightning checkpoint: it has no 'state_dict'. Load bare weights with load_state_dict()."
        )
    checkpoint: Checkpoint = rebuild(loaded, off_the_map)
    return checkpoint


def _open_directory(path: Path, manifest: Manifest, weights_only: bool | None) -> Checkpoint:
    def put_back(value: Any, _: tuple[Any, ...]) -> Any:
        is_reference = type(value) is dict and _REFERENCE in value
        return StoredTensor.whole(reader, value[_REFERENCE]) if is_reference else value

    def require_listed(names: set[str]) -> None:
        if unlisted := names - set(manifest.files):
            raise damaged(path, f"{MANIFEST} does not list {min(unlisted)}")

    require_listed({_UNSHARDED, shards.METADATA})
    try:
        reader = shards.Reader(path / manifest.folder)
    except pickle.UnpicklingError as error:
        raise damaged(path, str(error)) from error
    require_listed(reader.files)
    checkpoint: Checkpoint = rebuild(_open_file(path / manifest.folder / _UNSHARDED, weights_only), put_back)
    return checkpoint
