"""Runs lookups and updates on our own kernels, host or CUDA."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate, repeat

import torch
from torch import Tensor

from lightning_rec.tbe import ops
from lightning_rec.tbe.backends.early_sort import EarlySort
from lightning_rec.tbe.faults import FaultMonitor
from lightning_rec.tbe.spec import Gradient, Lookup, Rule, Step, Table
from lightning_rec.tbe.storage import allocate

_LookupArguments = tuple[list[int], list[Tensor], list[Tensor], list[Tensor | None], list[Tensor | None]]
_UNPOOLED = 2


class NativeKernel:
    """Our table-batched kernels, for any number of tables on one device. It is a `Backend`."""

    checks_its_input = True

    def __init__(self, device: torch.device) -> None:
        self.reads_strips = device.type == "cpu"
        self._device = device
        self.faults = FaultMonitor(device)
        self._early_sort = EarlySort(device) if device.type == "cuda" else None

    def allocate(self, table: Table, present: Tensor | None = None) -> Tensor:
        return allocate(table.weight.shape, table.weight.dtype, self._device) if present is None else present

    def state(self, table: Table, rule: Rule) -> Sequence[Tensor]:
        return ()

    def supports(self, table: Table, step: Step) -> bool:
        return True

    def forward(self, lookup: Lookup, training: bool = False) -> Tensor:
        layout = lookup.layout
        output: Tensor = ops.forward(
            [table.weight for table in layout.tables],
            layout.feature_tables,
            layout.means,
            layout.pooled,
            lookup.ids,
            lookup.offsets,
            lookup.weights,
            self.faults.status,
        )
        self.faults.watch(layout)
        if training and self._early_sort is not None:
            self._early_sort.start(lookup)
        return output

    def update(self, updates: Sequence[tuple[Gradient, Step]]) -> None:
        calls: dict[Hashable, list[tuple[Gradient, Step]]] = defaultdict(list)
        early = self._early_sort.split([gradient for gradient, _ in updates]) if self._early_sort else repeat(None)
        for (gradient, step), sorted_early in zip(updates, early, strict=False):
            calls[gradient.table.weight.dtype, step.rule, step.idle is None, sorted_early].append((gradient, step))
        for call in calls.values():
            gradients = [gradient for gradient, _ in call]
            ops.update(
                *_step_arguments(call),
                _scales(gradients),
                *_lookup_arguments(gradients),
                self.faults.status,
                *self._sorted(gradients),
                **_idle_arguments(call),
            )

    def sweep(self, updates: Sequence[tuple[Gradient, Step]]) -> None:
        """After `update`, apply the same steps to the rows that had no gradient. Each step has its ``idle``."""
        calls: dict[Hashable, list[tuple[Gradient, Step]]] = defaultdict(list)
        for gradient, step in updates:
            calls[gradient.table.weight.dtype, step.rule].append((gradient, step))
        for call in calls.values():
            ops.sweep(*_step_arguments(call), status=self.faults.status, **_idle_arguments(call))

    def squared_norms(self, gradients: Sequence[Gradient]) -> Tensor:
        """Each gradient's squared 2-norm before its scale and clip, in float64. The tables share a dtype."""
        tables = [gradient.table.weight for gradient in gradients]
        norms: Tensor = ops.squared_norms(tables, *_lookup_arguments(gradients), *self._sorted(gradients))
        return norms

    def _sorted(self, gradients: Sequence[Gradient]) -> tuple[object, ...]:
        return () if self._early_sort is None else self._early_sort.arguments(gradients)


def _step_arguments(call: Sequence[tuple[Gradient, Step]]) -> tuple[object, ...]:
    rounds = call[0][0].table.weight.dtype is not torch.float32
    return (
        [gradient.table.weight for gradient, _ in call],
        [state for _, step in call for state in step.state],
        call[0][1].rule,
        [value for gradient, step in call for value in (*step.coefficients, gradient.clip)],
        [value for gradient, step in call for value in _noise(gradient, step)] if rounds else [0, 0, 0] * len(call),
    )


def _idle_arguments(call: Sequence[tuple[Gradient, Step]]) -> dict[str, object]:
    if call[0][1].idle is None:
        return {}
    idle = [step.idle for _, step in call if step.idle]
    return {"idle": [tensor for own in idle for tensor in own[:2]], "clocks": [n for own in idle for n in own[2:]]}


def _noise(gradient: Gradient, step: Step) -> tuple[int, int, int]:
    table = gradient.table
    return (table.seed + step.number * 0x2545F4914F6CDD1D) % 2**63, table.first_row, table.first_column


def _scales(gradients: Sequence[Gradient]) -> Tensor | None:
    given = next((gradient.scale for gradient in gradients if gradient.scale is not None), None)
    if given is None:
        return None
    one = torch.ones_like(given)
    return torch.stack([one if gradient.scale is None else gradient.scale for gradient in gradients])


def _lookup_arguments(gradients: Sequence[Gradient]) -> _LookupArguments:
    positions: dict[Lookup, dict[object, int]] = defaultdict(dict)
    for position, gradient in enumerate(gradients):
        for lookup in gradient.lookups:
            positions[lookup][gradient.table] = position
    sources: list[int] = []
    for index, (lookup, position_of) in enumerate(positions.items()):
        layout = lookup.layout
        for feature, column in zip(layout.features, accumulate(layout.widths, initial=0), strict=False):
            pooling = (int(feature.mean), column) if layout.pooled else (_UNPOOLED, 0)
            sources += (index, position_of.get(feature.table, -1), *pooling)
    return (
        sources,
        [lookup.ids for lookup in positions],
        [lookup.offsets for lookup in positions],
        [lookup.weights for lookup in positions],
        [lookup.grad for lookup in positions],
    )
