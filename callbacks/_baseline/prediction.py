"""Works out, with plain torch optimizers, what the run's step should make of the weights and the state."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import SGD, Adagrad, Adam, Optimizer

from lightning_rec.callbacks._baseline.copying import copy_of, plain_optimizer
from lightning_rec.callbacks._baseline.reference import ReferenceModel
from lightning_rec.callbacks._baseline.tables import Held, RowTable
from lightning_rec.optim.split import parts_of

Error = Callable[[Tensor, float], Tensor]

_ERRORS: tuple[Error, ...] = (
    lambda grad, size: grad + size,
    lambda grad, size: grad - size,
    # A square is least at zero, which lies between the other two.
    lambda grad, size: grad - grad.clamp(-size, size),
)


@dataclass
class Expected:
    """A tensor before and after the reference model's update, and the range that rounding in the gradient allows."""

    before: Tensor
    after: Tensor
    low: Tensor
    high: Tensor

    def __getitem__(self, rows: Tensor) -> "Expected":
        return Expected(self.before[rows], self.after[rows], self.low[rows], self.high[rows])


@dataclass
class Slot:
    """A parameter of the run with the reference model's copy, which for a `RowTable` has only the rows held."""

    name: str
    source: Tensor
    weight: Tensor
    table: RowTable | None = None
    held: Held | None = None

    def read(self, state: Tensor | None = None) -> Tensor:
        """The run's present values, or those of one of its state tensors. Collective."""
        if self.table is None or self.held is None:
            return self.source.detach() if state is None else state
        return self.table.read(self.held.ids, state)

    def read_state(self, optimizer: Optimizer) -> dict[str, Any]:
        entries = sorted(entry for entry in optimizer.state.get(self.source, {}).items() if entry[1] is not None)
        return {key: self.read(value) if _is_array(value) else value for key, value in entries}


class Prediction:
    """Made after the run's backward and before its update. Collective."""

    def __init__(self, reference: ReferenceModel, optimizer: Optimizer, gradient_error: float, recording: bool) -> None:
        self._reference, self._optimizer = reference, optimizer
        self.slots = [*self._dense_slots(), *(self._table_slot(table, recording) for table in reference.tables)]
        self.state_names: dict[str, set[str]] = {}
        """What each parameter's state should hold. Empty if the loss scaler skips the step."""
        self._states = {slot.source: slot.read_state(optimizer) for slot in self.slots}
        for slot in self.slots:
            if slot.weight.grad is not None:
                slot.weight.grad.div_(reference.ranks.size * (reference.loss_scale or 1.0))
        unclipped = {slot.name: _typical_size(slot) for slot in self.slots}
        with reference.isolated():
            with reference.stopwatch.switched(True):
                self._settings = self._finish_gradients()
            results = self._step(None, {})
            self.expected = {key: Expected(before, after, after, after) for key, (before, after) in results.items()}
            """By the parameter's name, and the name of the state, which is None for the weight."""
            # Adam and Adagrad move a weight by the sign of its gradient, even where the gradient is rounding
            # error.
            spread = self._spread(unclipped, gradient_error)
            for error in _ERRORS:
                for key, (_, after) in self._step(error, spread).items():
                    entry = self.expected[key]
                    entry.low, entry.high = torch.minimum(entry.low, after), torch.maximum(entry.high, after)

    def _dense_slots(self) -> Iterator[Slot]:
        reference, by_rows = self._reference, {table.module.weight for table in self._reference.tables}
        slots = [
            Slot(name, source, reference.weights[source])
            for name, source in reference.run_model.named_parameters()
            if source in reference.weights and source not in by_rows and not is_lazy(source)
        ]
        everyones = reference.ranks.gather([slot.weight.grad is not None for slot in slots])
        for slot, *has_gradient in zip(slots, *everyones, strict=True):
            if any(has_gradient):
                grad = slot.weight.grad
                with reference.stopwatch.switched(True):
                    slot.weight.grad = reference.ranks.sum(torch.zeros_like(slot.weight) if grad is None else grad)
            yield slot

    def _table_slot(self, table: RowTable, recording: bool) -> Slot:
        held, gradient = table.take_gradient(recording)
        weight = nn.Parameter(table.read(held.ids), table.module.weight.requires_grad)
        weight.grad = gradient
        self._reference.model.get_submodule(table.name).weight = weight
        return Slot(f"{table.name}.weight", table.module.weight, weight, table, held)

    def _finish_gradients(self) -> Optimizer | None:
        """Clip, through the model's own hooks. Returns None if the scaler would skip the step."""
        reference, model, trainer = self._reference, self._reference.model, self._reference.run_model.trainer
        grads = [slot.weight.grad for slot in self.slots if slot.weight.grad is not None]
        weights = {slot.source: slot.weight for slot in self.slots}
        # A parameter of a shared module has no copy, and no gradient either.
        others = {p: nn.Parameter(torch.empty(0)) for group in self._optimizer.param_groups for p in group["params"]}
        optimizer = plain_optimizer(self._optimizer, others | weights, defaultdict(dict))
        # Schedulers and `self.optimizers()` lead to the Trainer's copy, and what they set must reach this one.
        known = model.trainer.optimizers[0]
        for theirs, ours in zip([known, *parts_of([known])], [optimizer, *parts_of([optimizer])], strict=True):
            theirs.param_groups = ours.param_groups
        overflow = reference.loss_scale is not None and not all(_values(grad).isfinite().all() for grad in grads)
        model.on_after_backward()
        model.on_before_optimizer_step(optimizer)
        model.configure_gradient_clipping(optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
        return None if overflow else optimizer

    def _spread(self, unclipped: Mapping[str, float], gradient_error: float) -> Mapping[str, float]:
        """How far rounding may have moved the elements of each gradient."""
        # Some gradients, such as that of a bias before a norm, are only the others' rounding errors.
        floor = max((unclipped[slot.name] for slot in self.slots if slot.table is None), default=0.0) / 10
        spread = {}
        for slot in self.slots:
            size, before = _typical_size(slot), unclipped[slot.name]
            kept = size / before if size < before else 1.0
            spread[slot.name] = gradient_error * max(size, 0.0 if slot.table else floor * kept)
        return spread

    def _step(
        self, error: Error | None, spread: Mapping[str, float]
    ) -> dict[tuple[str, str | None], tuple[Tensor, Tensor]]:
        """Each tensor before and after a step on copies, with that error of that size in each gradient."""
        weights: dict[Tensor, Tensor] = {slot.weight: nn.Parameter(slot.weight.detach().clone()) for slot in self.slots}
        state: dict[Tensor, Any] = defaultdict(dict)
        for slot in self.slots:
            weights[slot.weight].grad = _gradient(slot, error, spread.get(slot.name, 0.0))
            state[weights[slot.weight]] = {
                key: value.clone() if isinstance(value, Tensor) else copy_of(value)
                for key, value in self._states[slot.source].items()
            }
        if self._settings is not None:
            others = {p: p for group in self._settings.param_groups for p in group["params"]}
            optimizer = plain_optimizer(self._settings, others | weights, state)
            tables = {weights[slot.weight]: slot.table for slot in self.slots if slot.table}
            for part in parts_of([optimizer]):
                _follow_the_rule_of_rows(part, tables)
            with self._reference.stopwatch.switched(error is None):
                optimizer.step()
            self.state_names = {
                slot.name: {key for key, value in state[weights[slot.weight]].items() if value is not None}
                for slot in self.slots
            }
        results: dict[tuple[str, str | None], tuple[Tensor, Tensor]] = {}
        for slot in self.slots:
            weight, old = weights[slot.weight], self._states[slot.source]
            results[slot.name, None] = _kept(slot, slot.weight.detach(), weight.detach())
            for key, after in state[weight].items():
                if _is_array(after):
                    before = (
                        old[key].to_dense().clone() if _is_array(old.get(key)) else torch.zeros_like(after.to_dense())
                    )
                    results[slot.name, key] = _kept(slot, before, after.to_dense())
                elif is_number(after):
                    results[slot.name, key] = as_number(old.get(key, 0)), as_number(after)
        return results


def _follow_the_rule_of_rows(optimizer: Optimizer, tables: Mapping[Tensor, RowTable]) -> None:
    """Give each table that is updated by rows a group of its own, and set it up as the run's rule demands."""
    groups = []
    for group in optimizer.param_groups:
        groups.append({**group, "params": [weight for weight in group["params"] if weight not in tables]})
        for weight in (weight for weight in group["params"] if weight in tables and weight.grad is not None):
            state, own = optimizer.state[weight], {**group, "params": [weight]}
            groups.append(own)
            own.update({name: False for name in ("foreach", "fused", "capturable") if name in own})
            taken = int(state.get("step", 0))
            if isinstance(optimizer, Adam) and tables[weight].lazy:
                # SparseAdam adds eps before the bias correction, and Adam after it.
                own["eps"] = group["eps"] / math.sqrt(1 - float(group["betas"][1]) ** (taken + 1))
            elif isinstance(optimizer, SGD) and "step" in state:
                # A fused table has its buffer from the start, and so counts its steps, which torch's SGD does not.
                state["step"] = state["step"] + 1
                if not taken:
                    state.pop("momentum_buffer", None)
            elif isinstance(optimizer, Adagrad) and not state:
                state.update(step=torch.tensor(0.0), sum=torch.full_like(weight, group["initial_accumulator_value"]))
            elif isinstance(optimizer, torch.optim.SparseAdam):
                weight.grad = weight.grad.to_sparse(1)
    optimizer.param_groups = groups


def _kept(slot: Slot, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    if slot.table is None or slot.held is None or not slot.table.lazy:
        return before, after
    return before, after.where(slot.held.looked_up[:, None], before)


def _gradient(slot: Slot, error: Error | None, size: float) -> Tensor | None:
    grad = slot.weight.grad
    if grad is None or error is None:
        return None if grad is None else grad.clone()
    if grad.is_sparse:
        grad = grad.coalesce().clone()
        grad.values().copy_(error(grad.values(), size))
        return grad
    return error(grad, size) if slot.held is None else error(grad, size).where(slot.held.looked_up[:, None], grad)


def _typical_size(slot: Slot) -> float:
    """The root mean square of the gradient's elements that are not zero."""
    if slot.weight.grad is None:
        return 0.0
    values = _values(slot.weight.grad).abs().double()
    size = float(values.norm()) / math.sqrt(max(int(values.count_nonzero()), 1))
    return size if math.isfinite(size) else 0.0


def _values(grad: Tensor) -> Tensor:
    return grad.coalesce().values() if grad.is_sparse else grad


def is_number(value: Any) -> bool:
    """Such as a step count, or the state of a parameter that has no dimensions."""
    return isinstance(value, int | float) or (isinstance(value, Tensor) and not value.dim() and not value.is_complex())


def as_number(value: Any) -> Tensor:
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0 and value.is_floating_point()
