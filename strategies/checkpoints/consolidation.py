"""Turns any checkpoint into one ordinary file."""

import os

import torch

from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.checkpoints import loading, saving
from lightning_rec.strategies.checkpoints.location import AnyPath, Location


def consolidate(checkpoint: AnyPath, output: AnyPath, weights_only: bool | None = None) -> None:
    """Write a checkpoint as one ordinary Lightning file, for ``load_from_checkpoint`` or any other strategy.

    It needs no model and no process group. Tables pass through scratch files next to ``output``, or in the temporary
    folder if that is remote.

    Args:
        checkpoint: A directory that ``rec_sharded`` saved, or a checkpoint that is one file already.
        output: The file to write. If it exists, it is replaced in one step.
        weights_only: As for ``torch.load``. False runs any code in the checkpoint, so you must trust it.
    """
    source, target = Location.of(checkpoint), Location.of(output)
    outer, inner = (os.path.realpath(p) if p.is_local else p.url for p in (loading.whole_of(source), target.parent))
    if f"{inner}/".startswith(f"{outer}/"):
        raise ValueError(f"The output {target} is inside the checkpoint {source}. Give a path next to it.")
    saving.save_file(loading.load(source, Ranks(torch.device("cpu")), weights_only), target)
