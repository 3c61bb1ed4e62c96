"""Turns any checkpoint into one ordinary file."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.checkpoints import storage
from lightning_rec.strategies.checkpoints.manifest import KEY, require_known_format
from lightning_rec.strategies.checkpoints.stored import StoredTensor, rebuild


def consolidate(
    checkpoint: str | os.PathLike[str], output: str | os.PathLike[str], weights_only: bool | None = None
) -> None:
    """Write a checkpoint as one ordinary Lightning file, for ``load_from_checkpoint`` or any other strategy.

    It needs no model and no process group. Tables pass through scratch files next to ``output``.

    Args:
        checkpoint: A directory that ``rec_sharded`` saved, or a checkpoint that is one file already.
        output: The file to write. If it exists, it is replaced in one step.
        weights_only: As for ``torch.load``. False runs any code in the checkpoint, so you must trust it.
    """
    source, target = (storage.local_path(path, "consolidate") for path in (checkpoint, output))
    if source.resolve() in target.resolve().parents:
        raise ValueError(f"The output {target} is inside the checkpoint {source}. Give a path next to it.")
    loaded = storage.load(source, Ranks(torch.device("cpu")), weights_only)
    if KEY in loaded:
        require_known_format(source, loaded[KEY]["format"])

    def with_tables(scratch: Path) -> storage.Checkpoint:
        def read(value: Any, _: tuple[Any, ...]) -> Any:
            if not isinstance(value, StoredTensor):
                return value
            with tempfile.NamedTemporaryFile(dir=scratch) as file:
                # Without the space reserved, a full disk would end the process with SIGBUS.
                os.posix_fallocate(file.fileno(), 0, value.nbytes)
                mapped = torch.from_file(file.name, shared=True, size=value.numel(), dtype=value.dtype)
            return value.read_into(mapped.view(value.shape))

        whole: storage.Checkpoint = rebuild(loaded, read)
        return whole

    storage.save_file(with_tables, target)


def main() -> None:
    from lightning_rec.cli.consolidate import main

    main()
