"""Starts a run from a folder that TorchRec saved. Each rank reads its own blocks, a piece at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import lightning
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lightning_rec._common.ranks import Ranks
from lightning_rec.optim.split import parts_of
from lightning_rec.strategies.checkpoints.location import Location
from lightning_rec.strategies.checkpoints.manifest import BUFFER_BYTES, FORMAT, KEY
from lightning_rec.strategies.checkpoints.stored import StoredTensor
from lightning_rec.strategies.checkpoints.torchrec import keyed
from lightning_rec.strategies.checkpoints.torchrec.folder import Folder
from lightning_rec.strategies.checkpoints.torchrec.names import listed, match
from lightning_rec.strategies.fused_optim.rules import STATE_NAMES, fused_step, has_fused_form
from lightning_rec.strategies.planner.sharded_model import ShardedModel

FIRST, SECOND = "momentum1", ("momentum2", "exp_avg_sq")
"""What TorchRec calls a fused table's state, whatever its optimizer."""
_REMEDY = "Pair them with RecShardedStrategy(torchrec_names={'part of a key there': 'that part here'})"
_METRICS = ("torchrec.metrics", "torchmetrics")
_LONG_RUN = 100_000
"""Where no count of steps was saved, Adam's bias correction is taken to be over."""


class Import:
    """Matches the weights at once, and the optimizer state when there are optimizers. Making it is collective."""

    def __init__(self, path: Location, model: LightningModule, ranks: Ranks, renames: Mapping[str, str]) -> None:
        folder = Folder(path)
        self._path, self._model, self._reader = path, model, folder.reader
        metrics = tuple(f"{path}." for path, m in model.named_modules() if type(m).__module__.startswith(_METRICS))
        entries = model.state_dict()
        # A TorchRec job keeps its metrics outside the model, so they start afresh.
        self._kept = {name: value for name, value in entries.items() if name.startswith(metrics)}
        own = [name for name, value in entries.items() if isinstance(value, Tensor) and name not in self._kept]
        self._matches = found = match([*self._reader.tensors, *self._reader.others], own, renames)
        left = {"model": found.ours_left, "checkpoint": found.theirs_left}
        sides = ", and ".join(f"only the {side} has {listed(names)}" for side, names in left.items() if names)
        if found.ours_left and model.strict_loading:
            raise ValueError(
                f"The TorchRec checkpoint {path} does not fit: {sides}. {_REMEDY}, or set the module's strict_loading "
                "to False, which leaves those weights as they are."
            )
        if found.ours_left or found.theirs_left:
            rank_zero_warn(f"Not all of the TorchRec checkpoint {path} was matched: {sides}.")
        folder.verify(ranks)

    def checkpoint(self) -> dict[str, Any]:
        """As Lightning would have saved it before the first step."""
        found = self._matches
        return {
            "pytorch-lightning_version": lightning.__version__,
            "epoch": 0,
            "global_step": 0,
            "state_dict": self._kept | {name: self._tensor(key) for name, key in found.weights.items()},
            "optimizer_states": [],
            "lr_schedulers": [],
            KEY: {"format": FORMAT, "rules": {name: "lazy" for name, kinds in found.state.items() if FIRST in kinds}},
        }

    def _tensor(self, key: str) -> Tensor:
        stored = self._reader.stored(key)
        return stored if stored.nbytes > BUFFER_BYTES else stored.clone()

    def load_optimizers(self, optimizers: Sequence[Optimizer], sharded: ShardedModel) -> None:
        parameters, found = dict(self._model.named_parameters()), self._matches
        state = {
            id(parameters[name]): self._state(name, parameters[name]) for name in found.state if name in parameters
        }
        self._check(optimizers, state)
        for optimizer in optimizers:
            keyed.load_by_parameter(optimizer, state, sharded)
            keyed.load_warmups(optimizer, [{"warmup": self._tensor(key)} for key in found.warmups])
        rank_zero_info(f"Took {len(found.weights)} weights, {len(state)} with optimizer state, from TorchRec's save.")

    def _state(self, name: str, parameter: Tensor) -> keyed.State:
        kinds = {kind: key for kind, key in self._matches.state[name].items() if key in self._reader.tensors}
        if FIRST not in kinds:
            return {kind: self._tensor(key) for kind, key in kinds.items()}
        second = next((kinds.pop(kind) for kind in SECOND if kind in kinds), None)
        keys = {"exp_avg": kinds.pop(FIRST), "exp_avg_sq": second} if second else {"sum": kinds.pop(FIRST)}
        if kinds:
            raise ValueError(f"only FBGEMM's kernel can go on from {listed(list(kinds.values()))}")
        state = {kind: self._per_row(key, name, len(parameter)) for kind, key in keys.items()}
        return {"step": torch.tensor(float(self._steps() or (_LONG_RUN if second else 1))), **state}

    def _steps(self) -> int:
        """Those of the dense layers, since a fused table's count is not saved."""
        counts = (kinds.get("step") for kinds in self._matches.state.values())
        return max((int(self._tensor(key)) for key in counts if key in self._reader.tensors), default=0)

    def _per_row(self, key: str, name: str, rows: int) -> Tensor:
        """Row-wise state is a vector, in which each block of a column-wise table's columns has sums of its own."""
        entry = self._reader.tensors[key]
        if len(entry.size) != 1 or entry.size[0] % rows:
            return self._tensor(key)
        widths = [1]
        if entry.size[0] > rows:
            weight = self._reader.tensors[self._matches.weights[name]]
            widths = [width for _, width in sorted({(chunk.offsets[1], chunk.sizes[1]) for chunk in weight.chunks})]
            rank_zero_warn(
                f"TorchRec kept {len(widths)} row-wise sums for each row of '{name}', since it split the columns. "
                "This run goes on from their mean, which is the sum of the whole row, so its steps will differ."
            )

        def read(offsets: tuple[int, ...], destination: Tensor) -> None:
            part = torch.empty(len(destination), dtype=entry.properties.dtype)
            destination.zero_()
            for block, width in enumerate(widths):
                self._reader.read(key, (block * rows + offsets[0],), part)
                destination.add_(part[:, None].to(destination.device), alpha=width / sum(widths))

        return StoredTensor.of(key, (rows, 1), entry.properties.dtype, read)

    def _check(self, optimizers: Sequence[Optimizer], state: Mapping[int, keyed.State]) -> None:
        """The options are those of ``configure_optimizers()``, which must have chosen the optimizer that saved."""
        names, lacking, unused = {id(p): name for name, p in self._model.named_parameters()}, [], set(state)
        for part in parts_of(optimizers):
            for group, parameter in ((g, p) for g in part.param_groups for p in g["params"] if id(p) in names):
                needed = set(STATE_NAMES[fused_step(part, group).rule]) if has_fused_form(part) else None
                name, saved = names[id(parameter)], {k for k, v in state.get(id(parameter), {}).items() if v.dim()}
                unused.discard(id(parameter))
                if saved and needed is not None and saved != needed and parameter.dim():
                    raise ValueError(
                        f"'{name}' has the state {listed(sorted(saved))}, but {type(part).__name__} keeps "
                        f"{listed(sorted(needed))}. Give it the optimizer that it had in TorchRec, which for a "
                        "table that was data_parallel there is that of the dense layers"
                    )
                if id(parameter) not in state and needed != set() and parameter.requires_grad:
                    lacking += [name] * (name in self._matches.weights)
        if lacking and (left := self._matches.state_left()):
            raise ValueError(f"it has no state for {listed(lacking)}, and no owner for {listed(left)}. {_REMEDY}")
        if lacking:
            rank_zero_warn(
                f"The TorchRec checkpoint {self._path} has no optimizer state for {listed(lacking)}, which start with "
                "none, and so will not train as they did. Save the optimizers' state_dict() beside the model's."
            )
        if unused:
            rank_zero_warn(f"No optimizer has {listed([names[key] for key in unused])}, so their state is dropped.")
