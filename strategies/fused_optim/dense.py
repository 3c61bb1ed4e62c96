"""Steps the dense layers on a GPU with our own kernel, which a fault in the batch stops as it stops the tables'.

Whatever that kernel does not cover is left to torch, and then the host waits for the check of the ids first.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rec.strategies.fused_optim.rules import STATE_NAMES, Group, fused_step, no_fused_form
from lightning_rec.tbe.backends.native import NativeKernel
from lightning_rec.tbe.spec import Rule, Step

DenseGroups = Sequence[tuple[Group, Sequence[tuple[Tensor, Tensor]]]]
"""In each parameter group, the parameters that have a gradient, with that gradient."""


class DenseStep(NamedTuple):
    steps: list[Step]
    calls: dict[Rule, tuple[list[Tensor], list[int]]]
    """Each parameter, its gradient and its state in turn, and the index of each parameter's step."""
    counters: list[Tensor]

    def launch(self, kernel: NativeKernel, scalars: Tensor, first_row: int) -> None:
        for rule, (tensors, indices) in self.calls.items():
            rows = [first_row + index for index in indices]
            kernel.launcher.step_dense(tensors, rows, rule, scalars, kernel.faults.status)

    def weights(self) -> list[Tensor]:
        return [t for rule, (tensors, _) in self.calls.items() for t in tensors[:: 2 + len(STATE_NAMES[rule])]]


class DenseUpdates:
    """Those of one optimizer. Its state stays as torch keeps it, so either of the two can take the next step."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        self._counts: dict[int, tuple[Tensor, int, int]] = {}
        """The counters that are on the device, as with ``fused=True``, each with a version and its value then."""

    def prepare(self, groups: DenseGroups) -> DenseStep | str:
        """The step, or what keeps the kernel from it."""
        optimizer, result = self._optimizer, DenseStep([], defaultdict(lambda: ([], [])), [])
        name = type(optimizer).__name__
        for group, pairs in groups:
            if not pairs:
                continue
            if obstacle := no_fused_form(optimizer, group):
                return f"{obstacle} has no fused form"
            rule, indices = fused_step(optimizer, group).rule, dict[int, int]()
            if rule is Rule.ROW_WISE_ADAGRAD or isinstance(optimizer, torch.optim.SparseAdam):
                return f"{name} has no fused form for dense layers"
            is_counted = rule not in (Rule.SGD, Rule.MOMENTUM)
            for weight, grad in pairs:
                entry: dict[str, Any] = optimizer.state.get(weight, {})
                tensors, counter = [weight.data, grad, *map(entry.get, STATE_NAMES[rule])], entry.get("step")
                if type(weight) is not nn.Parameter or not self._are_plain(tensors):
                    return "a parameter, its gradient or its state is not a contiguous fp32 tensor"
                if is_counted and not isinstance(counter, Tensor):
                    return f"{name} has no count of its steps"
                # SGD's first step with momentum, which differs, makes the buffer.
                number = self._read(entry["step"]) + 1 if is_counted else 2
                if number not in indices:
                    indices[number] = len(result.steps)
                    result.steps.append(fused_step(optimizer, group, number))
                result.calls[rule][0].extend([weight, *tensors[1:]])  # type: ignore[list-item]
                result.calls[rule][1].append(indices[number])
                result.counters.extend([entry["step"]] if is_counted else [])
        return result

    def _are_plain(self, tensors: Sequence[Any]) -> bool:
        wanted = torch.strided, torch.float32, self._device, tensors[0].shape
        alike = all([type(t) is Tensor and (t.layout, t.dtype, t.device, t.shape) == wanted for t in tensors])  # noqa: C419
        return alike and all(map(Tensor.is_contiguous, tensors))

    def _read(self, counter: Tensor) -> int:
        if counter.is_cpu:
            return int(counter)
        known = self._counts.get(id(counter))
        if known is None or known[1] != counter._version:
            known = self._counts[id(counter)] = counter, counter._version, int(counter)
        return known[2]

    def count(self, step: DenseStep) -> Callable[[], None]:
        """Call once the step has been launched. Returns what takes the count back."""
        torch.autograd.graph.increment_version(step.weights())
        self._add(step.counters, 1)
        return lambda: self._add(step.counters, -1)

    def _add(self, counters: list[Tensor], steps: int) -> None:
        known = [(counter, self._read(counter)) for counter in counters if not counter.is_cpu]
        if counters:
            torch._foreach_add_(counters, steps)
        self._counts |= {id(counter): (counter, counter._version, value + steps) for counter, value in known}
