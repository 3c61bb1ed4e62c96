"""Runs lookups and updates on our own kernels, host or CUDA.

What runs for every table at every step is a comprehension or a `map`, which makes no call in Python.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from importlib import import_module
from itertools import chain, repeat
from types import ModuleType

import torch
from torch import Tensor

from lightning_rec._common import devices
from lightning_rec._common.descriptors import Inputs, Sources, Tables, fingerprint, sources_of, tables_of
from lightning_rec.tbe import scalars as step_scalars
from lightning_rec.tbe.backends.early_sort import EarlySort
from lightning_rec.tbe.faults import FaultMonitor
from lightning_rec.tbe.spec import Gradient, Lookup, Rule, Step, Table

Updates = Sequence[tuple[Gradient, Step]]


def launcher_for(device: torch.device) -> ModuleType:
    """Both have ``forward``, ``update``, ``sweep`` and ``squared_norms``. CUDA's has a few more."""
    return import_module("lightning_rec.cuda_ext" if devices.runs_ahead(device) else "lightning_rec.tbe.host")


class NativeKernel:
    """Our table-batched kernels, for any number of tables on one device. It is a `Backend`."""

    checks_its_input = True

    def __init__(self, device: torch.device) -> None:
        self.reads_strips = not devices.runs_ahead(device)
        self.device, self.launcher = device, launcher_for(device)
        self.faults = FaultMonitor(device)
        self.early_sort = EarlySort(device, self.launcher) if devices.runs_ahead(device) else None

    def allocate(self, table: Table, present: Tensor | None = None) -> Tensor:
        shape, dtype = table.weight.shape, table.weight.dtype
        return table.storage.allocate(shape, dtype, self.device) if present is None else present

    def state(self, table: Table, rule: Rule) -> Sequence[Tensor]:
        return ()

    def supports(self, table: Table, step: Step) -> bool:
        return True

    def forward(self, lookup: Lookup, training: bool = False) -> Tensor:
        layout = lookup.layout
        tables = tables_of(fingerprint([table.weight for table in layout.tables]))
        inputs = Inputs(lookup.ids, lookup.offsets, lookup.weights)
        arguments = tables, layout.sources, inputs, self.faults.status, layout.number, lookup.count
        output: Tensor = self.launcher.forward(*arguments, *([layout.pinned] if layout.pinned else []))
        self.faults.watch(layout)
        if training and self.early_sort is not None:
            self.early_sort.start(lookup, tables)
        return output

    def update(self, updates: Updates, scalars: Tensor | None = None) -> None:
        """``scalars`` are those of these very updates, if the caller has put them on the device already."""
        scalars = step_scalars.on_device(updates, self.device) if scalars is None else scalars
        early = self.early_sort.split([gradient for gradient, _ in updates]) if self.early_sort else repeat(None)
        calls: dict[Hashable, dict[int, tuple[Gradient, Step]]] = defaultdict(dict)
        for row, ((gradient, step), sorted_early) in enumerate(zip(updates, early, strict=False)):
            if gradient.lookups:
                calls[gradient.table.weight.dtype, step.rule, step.idle is None, sorted_early][row] = gradient, step
        for call in calls.values():
            gradients = [gradient for gradient, _ in call.values()]
            arguments = *_stepped(call), scalars, self.faults.status, *_lookups(gradients)
            self.launcher.update(*arguments, *self._sorted(gradients))

    def sweep(self, updates: Updates, scalars: Tensor | None = None) -> None:
        """After `update`, apply those steps that have an ``idle`` to the rows that had no gradient."""
        scalars = step_scalars.on_device(updates, self.device) if scalars is None else scalars
        calls: dict[Hashable, dict[int, tuple[Gradient, Step]]] = defaultdict(dict)
        for row, (gradient, step) in enumerate(updates):
            if step.idle:
                calls[gradient.table.weight.dtype, step.rule][row] = gradient, step
        for call in calls.values():
            self.launcher.sweep(*_stepped(call), scalars, self.faults.status)

    def squared_norms(self, gradients: Sequence[Gradient]) -> Tensor:
        """Each gradient's squared 2-norm before its scale and clip, in float64. The tables share a dtype."""
        sources, inputs = _lookups(gradients)
        if not inputs:
            return torch.zeros(len(gradients), dtype=torch.float64, device=self.device)
        tables = tables_of(fingerprint([gradient.table.weight for gradient in gradients]))
        norms: Tensor = self.launcher.squared_norms(tables, sources, inputs, *self._sorted(gradients))
        return norms

    def _sorted(self, gradients: Sequence[Gradient]) -> tuple[object, ...]:
        return () if self.early_sort is None else (self.early_sort.take(gradients),)


def _stepped(call: dict[int, tuple[Gradient, Step]]) -> tuple[Tables, Rule]:
    """``call`` is by the row in the step's scalars."""
    tables, steps = [gradient.table for gradient, _ in call.values()], [step for _, step in call.values()]
    described = tables_of(
        fingerprint([table.weight for table in tables]),
        steps[0].rule,
        fingerprint(list(chain.from_iterable([step.state for step in steps]))),
        fingerprint([step.idle.stamps for step in steps if step.idle]),
        tuple([(table.first_row, table.first_column, row) for table, row in zip(tables, call, strict=True)]),
    )
    return described, steps[0].rule


def _lookups(gradients: Sequence[Gradient]) -> tuple[Sources, list[Inputs]]:
    positions: dict[Lookup, dict[Table, int]] = defaultdict(dict)
    for position, gradient in enumerate(gradients):
        for lookup in gradient.lookups:
            positions[lookup][gradient.table] = position
    features = [
        (tuple(map(position_of.get, lookup.layout.readers, repeat(-1))), lookup.layout.poolings, lookup.layout.columns)
        for lookup, position_of in positions.items()
    ]
    return sources_of(*features), [Inputs(k.ids, k.offsets, k.weights, k.grad) for k in positions]
