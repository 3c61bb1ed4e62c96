"""Saves the two forms of a checkpoint: one ordinary file, and a directory of shards."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_rec._common import progress
from lightning_rec._common.ranks import Ranks
from lightning_rec._common.sharded import SpreadTensor
from lightning_rec.strategies.checkpoints import atomic, loading, object_store, shards
from lightning_rec.strategies.checkpoints.loading import Checkpoint, on_each
from lightning_rec.strategies.checkpoints.location import Location
from lightning_rec.strategies.checkpoints.manifest import KEY, REFERENCE, UNSHARDED, Manifest, require_room
from lightning_rec.strategies.checkpoints.stored import StoredTensor, rebuild
from lightning_rec.tbe.storage import Disk, in_order, on_host

_Save = atomic.Staging | object_store.Upload


def _begin(target: Location, for_file: bool) -> _Save:
    if target.is_http:
        raise OSError("an http address can only be read")
    (atomic.require_replaceable if target.is_local else require_room)(target, for_file)
    return atomic.Staging(target) if target.is_local else object_store.Upload(target)


@contextmanager
def _naming(target: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise type(error)(
            f"Could not save the checkpoint {target}: {error}. What was at that path is unchanged."
        ) from error


def remove(target: Location) -> None:
    """Of a directory, only what a save wrote is deleted."""
    (atomic if target.is_local else object_store).remove(target)


def save_file(checkpoint: Checkpoint, target: Location) -> None:
    with ExitStack() as stack:
        with _naming(target):
            save = stack.enter_context(closing(_begin(target, for_file=True)))
            file = _write_file(checkpoint, save.scratch)
        save.commit_file(file)


def _write_file(checkpoint: Checkpoint, scratch: Path) -> Path:
    """Tensors that are still on disk pass through mapped files, so that none needs to fit in memory."""

    def read(value: Any, _: tuple[Any, ...]) -> Any:
        if isinstance(value, StoredTensor):
            return value.read_into(disk.allocate(value.shape, value.dtype))
        return _off_the_gpu(value)

    disk = Disk(scratch)
    with progress.showing("Joining the shards"):
        whole = rebuild(checkpoint, read)
    with Location.of(scratch / "file").create() as file, shards.plain_write_errors(), _saving():
        torch.save(whole, progress.Writer(file))  # type: ignore[arg-type]
    return scratch / "file"


def _off_the_gpu(value: Any) -> Any:
    """``torch.save`` would copy a table in pinned memory, which it takes for the GPU's."""
    return on_host(value) if type(value) is Tensor else value


@contextmanager
def _saving() -> Iterator[None]:
    with progress.showing("Saving the checkpoint"), in_order():
        yield


def save_sharded(checkpoint: Checkpoint, target: Location, ranks: Ranks, as_file: bool = False) -> None:
    """Every rank writes its shards. Rank 0 writes the rest, and its arguments are the ones that count.

    With ``as_file``, rank 0 goes on to join them into one ordinary file.
    """
    tensors: dict[str, SpreadTensor] = {}
    save: _Save

    def take_out(value: Any, path: tuple[Any, ...]) -> Any:
        if not isinstance(value, SpreadTensor):
            return _off_the_gpu(value)
        key = _key(checkpoint, path)
        tensors[key] = value
        return {REFERENCE: key}

    def begin() -> Location:
        nonlocal save
        save = stack.enter_context(closing(_begin(target, as_file)))
        return save.make_data_folder()

    def write_unsharded() -> None:
        if location.is_local and not Path(location).is_dir():
            raise OSError(
                f"rank {ranks.rank} does not see the folder that rank 0 made in {target.parent}. "
                "Save to a file system that all nodes share"
            )
        if ranks.rank == 0:
            with folder.create_stream(UNSHARDED) as stream:
                torch.save(unsharded, stream)

    def commit() -> None:
        if not as_file:
            save.commit_directory(manifest)
            return
        with _naming(target):
            file = _write_file(loading.Directory(location.parent, manifest).with_shards(unsharded), save.scratch)
        save.commit_file(file)

    unsharded = rebuild(checkpoint, take_out)
    with ExitStack() as stack:
        with _naming(target), _saving():
            location = ranks.from_first(begin)
            folder = shards.DataFolder(location)
            on_each(ranks, write_unsharded)
            shards.write(tensors, folder, ranks.control)
        manifest = Manifest(location.name, {n: d for own in ranks.gather(folder.digests) for n, d in own.items()})
        ranks.from_first(commit)


def _key(checkpoint: Checkpoint, path: tuple[Any, ...]) -> str:
    match path:
        case ("optimizer_states", optimizer, "state", int(index), *rest):
            names = [name for group in checkpoint[KEY]["parameter_names"][optimizer] for name in group]
            path = ("optimizer_states", optimizer, names[index], *rest)
    return "/".join(map(str, path))
