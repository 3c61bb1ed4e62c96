"""Writes a checkpoint as the folder that a TorchRec job loads with ``torch.distributed.checkpoint``."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from lightning_rec._common import progress
from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.checkpoints import loading
from lightning_rec.strategies.checkpoints.location import AnyPath, Location
from lightning_rec.strategies.checkpoints.manifest import KEY
from lightning_rec.strategies.checkpoints.shards import PiecewiseSave
from lightning_rec.strategies.checkpoints.stored import StoredTensor
from lightning_rec.strategies.checkpoints.torchrec.folder import Folder, is_foreign
from lightning_rec.strategies.checkpoints.torchrec.importing import FIRST, SECOND
from lightning_rec.strategies.checkpoints.torchrec.keyed import State
from lightning_rec.strategies.checkpoints.torchrec.names import Matches, listed, match


def to_torchrec(
    checkpoint: AnyPath,
    output: AnyPath,
    like: AnyPath,
    names: Mapping[str, str] | None = None,
    weights_only: bool | None = None,
) -> str:
    """Write a checkpoint's weights and optimizer state as a TorchRec job saves them. No table is held whole.

    Args:
        checkpoint: A file or a directory that ``rec_sharded`` saved.
        output: The folder to make, on this machine.
        like: Any checkpoint of that job, even an untrained one. It gives the keys and the shapes, and the entries that
            ``checkpoint`` has nothing for, such as a loader's position.
        names: As the strategy's ``torchrec_names``.
        weights_only: As for ``torch.load``. False runs any code in the checkpoint, so you must trust it.

    Returns:
        What was written, and what was left unmatched on either side.
    """
    target, template = Location.of(output), Location.of(like)
    if not target.is_local or os.path.lexists(target):
        raise FileExistsError(f"{target} {'exists' if target.is_local else 'is remote'}. Name a new local folder.")
    if not is_foreign(template):
        raise ValueError(f"{template} is no folder that torch.distributed.checkpoint saved. Give one of the job's.")
    folder, saved = Folder(template), loading.load(Location.of(checkpoint), Ranks(torch.device("cpu")), weights_only)
    reader, weights = folder.reader, {n: t for n, t in saved["state_dict"].items() if isinstance(t, Tensor)}
    found = match([*reader.tensors, *reader.others], weights, names or {})
    if found.ours_left and found.theirs_left and any(key in reader.tensors for key in found.theirs_left):
        raise ValueError(
            f"The names do not fit: only {checkpoint} has {listed(found.ours_left)}, and only {template} "
            f"{listed(found.theirs_left)}. Pair them with --name THEIRS=OURS."
        )
    values, dropped = _values(found, saved)
    tensors = {
        key: _shaped(key, value, reader.tensors[key].size) for key, value in values.items() if key in reader.tensors
    }
    copied = [key for key in (*reader.tensors, *reader.others) if key not in tensors]
    tensors |= {key: reader.stored(key) for key in copied if key in reader.tensors}
    pickles = {i.fqn: folder.archive(place).readall() for i, place in reader.places.items() if i.fqn in reader.others}
    _write(PiecewiseSave(tensors, pickles), Path(target))
    return (
        f"Wrote {len(values)} tensors to {target}.\nCopied from {template}: {listed(copied)}.\n"
        f"Left out: {listed([*found.ours_left, *dropped])}."
    )


def _write(planner: PiecewiseSave, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=".lightning-rec-", dir=target.parent) as scratch,
        progress.showing("Writing"),
    ):
        try:
            dcp.save({}, checkpoint_id=Path(scratch, target.name), planner=planner, no_dist=True)
        except dcp.CheckpointException as failure:
            raise OSError(f"Could not write {target}: {failure.failures[0][0]}") from failure
        Path(scratch, target.name).rename(target)


def _values(found: Matches, saved: Mapping[str, Any]) -> tuple[dict[str, Tensor], list[str]]:
    """Our tensor for each of their keys, and the state that they have no key for."""
    values, state = {key: saved["state_dict"][name] for name, key in found.weights.items()}, _state_by_name(saved)
    for name, kinds in found.state.items():
        own = state.get(name, {})
        for kind, key in kinds.items():
            first = "exp_avg" if any(second in kinds for second in SECOND) else "sum"
            ours = {FIRST: first, **dict.fromkeys(SECOND, "exp_avg_sq")}.get(kind, kind)
            if ours not in own:
                raise ValueError(
                    f"TorchRec's job keeps '{key}', but for '{name}' the checkpoint has {listed(list(own))}. Both must "
                    "use the same optimizer, and the checkpoint must be of a run that has taken a step."
                )
            value = own.pop(ours)
            values[key] = value if isinstance(value, Tensor) else torch.tensor(float(value))
    counts = [count for kept in saved.get(KEY, {}).get("wrappers", []) for count in kept.get("warmups", []) if count]
    values |= {key: count["warmup"] for key, count in zip(found.warmups, counts, strict=False)}
    return values, [f"{name}.{kind}" for name, own in state.items() for kind in own if kind != "step"]


def _state_by_name(saved: Mapping[str, Any]) -> dict[str, State]:
    ours, state = saved.get(KEY, {}), {}
    for index, optimizer in enumerate(saved.get("optimizer_states", [])):
        if "parameter_names" not in ours:
            raise ValueError("The checkpoint does not name its optimizer state. Save it again under rec_sharded.")
        keys = [key for group in optimizer.get("param_groups", []) for key in group["params"]]
        by_place = dict(zip(keys, (name for group in ours["parameter_names"][index] for name in group), strict=False))
        names = ours["wrappers"][index].get("names", by_place) if "wrappers" in ours else by_place
        for key, entry in optimizer["state"].items():
            state[names.get(key, key)] = {kind: value for kind, value in entry.items() if value is not None}
    return state


def _shaped(key: str, value: Tensor, shape: torch.Size) -> Tensor:
    """Row-wise sums become a vector, once for each block of columns that TorchRec keeps them for."""
    if value.shape == shape:
        return value.to_dense() if value.is_sparse else value
    if value.shape[1:] != (1,) or len(shape) != 1 or shape[0] % len(value):
        raise ValueError(
            f"'{key}' has the shape {tuple(shape)} in TorchRec's job, but {tuple(value.shape)} in the checkpoint. Both "
            "must use the same sizes and the same optimizer."
        )

    def read(offsets: tuple[int, ...], destination: Tensor) -> None:
        done = 0
        while done < len(destination):
            row = (offsets[0] + done) % len(value)
            part = value[row : row + len(destination) - done]
            destination[done : done + len(part), None].copy_(part)
            done += len(part)

    return StoredTensor.of(key, shape, value.dtype, read)
