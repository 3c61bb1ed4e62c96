"""Runs the batches of one optimizer step through an eager, unsharded copy of the model.

The reference model starts every optimizer step from the run's own weights and state. So rounding errors never add up, a
mismatch shows in the step that caused it, and a table costs only the rows of that step.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torchmetrics import Metric, MetricCollection

from lightning_rec._common import peers
from lightning_rec._common.random_state import RandomState
from lightning_rec._common.ranks import Ranks
from lightning_rec.callbacks._baseline.copying import copy_of, copy_of_parameter, plain_copy
from lightning_rec.callbacks._baseline.generators import generators_in_reach, wound_back
from lightning_rec.callbacks._baseline.tables import RowTable, WithheldWeight, serve_rows
from lightning_rec.nn.dynamic import DynamicTable

Outputs = dict[str, list[Tensor]]


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.seconds = 0.0
        self._device = device
        self._since: float | None = None

    def switch(self, on: bool) -> bool:
        """Start or stop, once the device has caught up. Returns whether it was running."""
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        now, since = time.perf_counter(), self._since
        self.seconds += 0.0 if since is None else now - since
        self._since = now if on else None
        return since is not None

    @contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        was_on = self.switch(on)
        try:
            yield
        finally:
            self.switch(was_on)


class ReferenceModel:
    """For each batch, call `forward` before the run's step, and `backward` after the run's. Both are collective."""

    model: LightningModule

    def __init__(self, run: LightningModule, tables: Sequence[RowTable], ranks: Ranks, share: Sequence[str]) -> None:
        self.run_model, self.ranks, self._share = run, ranks, share
        self.stopwatch = Stopwatch(ranks.device)
        shared = {part for value in self._shared() if isinstance(value, nn.Module) for part in value.modules()}
        self._private_modules = set(run.modules()) - shared
        self.tables = [table for table in tables if table.module not in shared]
        self.weights: dict[Tensor, Tensor] = {table.module.weight: table.begin_step() for table in self.tables}
        """By the run's parameter. They last for the whole optimizer step, and gather its gradients."""
        for module in self._private_modules:
            for weight in module.parameters(recurse=False):
                if weight not in self.weights:
                    self.weights[weight] = copy_of_parameter(weight)
        scaler = getattr(run.trainer.precision_plugin, "scaler", None)
        self.loss_scale: float | None = scaler.get_scale() if scaler is not None and scaler.is_enabled() else None
        owners = [*run.modules(), getattr(run.trainer, "datamodule", None)]
        functions = [value for module in run.modules() for value in vars(module).values() if callable(value)]
        self._generators = generators_in_reach([*map(type, owners), *functions, *self._shared()])
        self._loss: Tensor | None = None
        self._memo: dict[int, Any] = {}

    def _shared(self) -> list[Any]:
        return [getattr(self.run_model, name) for name in self._share]

    def drop_model(self) -> None:
        """The copy is full of cycles, so its memory would otherwise wait for a full collection."""
        if self._memo:
            vars(self.model).clear()
            self._memo.clear()

    def _copy_model(self) -> None:
        """Anew for each batch, which carries over whatever hooks and callbacks have set on the model."""
        for source, weight in self.weights.items():
            if not (is_lazy(source) or is_lazy(weight)):
                weight.requires_grad_(source.requires_grad)
                if not isinstance(weight, WithheldWeight):
                    weight.detach().copy_(source.detach())
        self.drop_model()
        self.model = plain_copy(self.run_model, self.weights, self._shared(), self._memo)
        for table in self.tables:
            module = self.model.get_submodule(table.name)
            has_map = isinstance(module, DynamicTable)
            vars(module)["look_up_rows" if has_map else "forward"] = partial(self._look_up, table)
            if has_map:
                # Its rows are read from the run's table, where the run is about to write the same first vectors.
                own = [] if isinstance(module.weight, WithheldWeight) else [module.weight]
                vars(module)["mirrors"] = [table.module.weight, *own]

    def forward(self, args: Sequence[Any], watch_modules: bool) -> tuple[Outputs, RandomState]:
        """Going first, it finds everything as the run will. Returns the generators as it left them, too."""
        self._copy_model()
        args, precision = copy_of(args), self.run_model.trainer.precision_plugin
        with self.isolated(), self._serving_rows():
            with watching(self.model, watch_modules) as outputs, precision.train_step_context():
                returned = self.model.training_step(*args)
            drawn = RandomState(self.ranks.device)
        loss = returned.get("loss") if isinstance(returned, Mapping) else returned
        self._loss = cast(Tensor | None, loss)
        return outputs | outputs_of(returned, self.model), drawn

    def backward(self, weight: Tensor | float) -> None:
        """``weight`` is the gradient that hooks gave the run's loss."""
        loss, self._loss = self._loss, None
        with self.isolated(), self._serving_rows():
            if loss is not None:
                batches = self.run_model.trainer.accumulate_grad_batches
                self.model.backward(loss / batches * (self.loss_scale or 1.0) * weight)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        def refuse(module: nn.Module, args: Any) -> None:
            if module in self._private_modules:
                raise RuntimeError(
                    f"BaselineComparison's reference model called the run's own {type(module).__name__}, through a "
                    "lambda or a global that a copy cannot replace. Reach the module through a method of "
                    "the model instead."
                )

        with (
            RandomState(self.ranks.device).replayed(),
            wound_back(self._generators),
            peers.spanning(self.ranks.control) if self.ranks.size > 1 else nullcontext(),
            torch.compiler.set_stance("force_eager"),
            register_module_forward_pre_hook(refuse),
        ):
            try:
                yield
            except Exception as error:
                error.add_note("This was in BaselineComparison's reference model, which goes before the run.")
                raise

    @contextmanager
    def _serving_rows(self) -> Iterator[None]:
        with self.stopwatch.switched(True):
            yield
        serve_rows(self.tables, self.ranks)

    def _look_up(
        self, table: RowTable, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        # A real baseline would have the rows at hand.
        with self.stopwatch.switched(False):
            fetched = table.fetch(input, self.tables)
        return table.look_up(*fetched, offsets, per_sample_weights)


def overrides(model: LightningModule, hook: str) -> bool:
    """By name, since Lightning's two packages each have a class of their own."""
    return getattr(getattr(model, hook), "__qualname__", None) != f"LightningModule.{hook}"


@contextmanager
def watching(model: nn.Module, enabled: bool) -> Iterator[Outputs]:
    """Collect the outputs of the model's children and of its ``forward``, in the order in which they come."""
    outputs: Outputs = defaultdict(list)

    def keep(name: str, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            outputs[name] += _floats(output)

    with ExitStack() as hooks:
        named = [("output of forward", model), *((f"output of '{n}'", m) for n, m in _children(model))]
        for name, module in named if enabled else ():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        yield outputs


def outputs_of(returned: Any, model: nn.Module) -> Outputs:
    """What ``training_step`` returned, and the buffers that it left."""
    entries = returned if isinstance(returned, Mapping) else {"loss": returned}
    outputs = {key if key == "loss" else f"output '{key}'": _floats(value) for key, value in entries.items()}
    return outputs | {
        f"buffer '{name}'": _floats(buffer) for name, buffer in model.named_buffers() if not is_lazy(buffer)
    }


def _children(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, Metric | MetricCollection | torch.jit.ScriptModule):
            continue
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _children(child, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", child


def _floats(value: Any) -> list[Tensor]:
    """Integers, such as predicted classes, are left out, because any rounding error can change one."""
    leaves = torch.utils._pytree.tree_leaves(value)
    return [leaf.detach().clone() for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
