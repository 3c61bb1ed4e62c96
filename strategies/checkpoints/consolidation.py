"""Turns any checkpoint into one ordinary file."""

import os
import shlex
import sys
import tempfile
from argparse import ArgumentParser
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from lightning_rec._common.ranks import Ranks
from lightning_rec._compat import lightning as _lightning
from lightning_rec.strategies.checkpoints import storage
from lightning_rec.strategies.checkpoints.manifest import KEY, MANIFEST, require_known_format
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


def _point_here(path: Any, error: IsADirectoryError) -> None:
    if (Path(path) / MANIFEST).exists():
        raise IsADirectoryError(
            f"{path} is a sharded checkpoint, which only strategy='rec_sharded' opens. Make one ordinary "
            f"file of it with `lightning-rec consolidate {shlex.quote(str(path))} OUTPUT`, or with "
            "lightning_rec.strategies.consolidate()."
        ) from error


_lightning.explain_failed_loads(_point_here)


def main() -> None:
    parser = ArgumentParser("lightning-rec consolidate", description="Write a checkpoint as one ordinary file.")
    parser.add_argument("checkpoint", help="a directory that rec_sharded saved")
    parser.add_argument("output", help="the file to write")
    parser.add_argument(
        "--trust", action="store_true", help="load with weights_only=False, which runs any code in the checkpoint"
    )
    arguments = parser.parse_args(sys.argv[2:])
    try:
        consolidate(arguments.checkpoint, arguments.output, weights_only=not arguments.trust)
    except UnpicklingError:
        sys.exit(
            f"lightning-rec: {arguments.checkpoint} holds Python objects besides tensors and plain data, "
            "and loading them can run code. If you trust it, add --trust."
        )
    except (OSError, ValueError) as error:
        sys.exit(f"lightning-rec: {error}")
    print(f"Wrote {arguments.output}")
