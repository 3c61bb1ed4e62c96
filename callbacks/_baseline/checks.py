"""Measures how far the run is from the reference model, and says how far it may be."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_rec.callbacks._baseline.prediction import Expected, Prediction, Slot, as_number, is_number
from lightning_rec.callbacks._baseline.reference import Outputs
from lightning_rec.callbacks._baseline.tables import RowTable

_ENOUGH_FOR_A_MEAN = 100
_NEGLIGIBLE_MOVE = 1e-6


class Check(NamedTuple):
    tensor: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def severity(self) -> float:
        return self.error / self.tolerance if self.tolerance else math.inf if self.error else 0.0


class Tolerances(NamedTuple):
    output: float
    update: float
    """Much the wider: a rounding error that takes one ReLU across zero changes a sample's whole gradient."""


_TOLERANCES = {
    torch.float64: Tolerances(1e-9, 1e-6),
    torch.float32: Tolerances(1e-4, 2e-2),
    torch.float16: Tolerances(5e-3, 0.15),
    torch.bfloat16: Tolerances(4e-2, 0.4),
}


def tolerances_of(model: LightningModule, tables: Iterable[RowTable]) -> Tolerances:
    """Those of the coarsest type that the step computes in."""
    by_rows = {table.module.weight: table for table in tables}
    dtypes = {by_rows[p].output_dtype if p in by_rows else p.dtype for p in model.parameters()}
    precision = model.trainer.precision
    dtypes |= {torch.bfloat16} if "bf16" in precision else {torch.float16} if "16" in precision else set()
    backend = torch.backends.cuda.matmul if model.device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    # TF32 has the ten bits of fp16.
    dtypes.add({"tf32": torch.float16, "bf16": torch.bfloat16}.get(backend.fp32_precision, torch.float64))
    return max(_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES)


def check_outputs(run: Outputs, reference: Outputs, tolerance: float) -> Iterator[Check]:
    for name, expected in reference.items():
        # DDP reaches `training_step` through `forward`, so the run may have one more output of that.
        actual = run.get(name, [])[: len(expected)]
        if expected and len(actual) == len(expected):
            yield Check(name, max(map(output_error, actual, expected)), tolerance)
        # Modules that the user has compiled show no outputs.
        elif expected and not name.startswith("output of "):
            yield Check(name, math.inf, tolerance)


def output_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference over the largest value, which has a floor because values may cancel."""
    if actual.shape != expected.shape:
        return math.inf
    if not expected.numel():
        return 0.0
    actual, expected = actual.to_dense().double(), expected.to_dense().double()
    difference = _where_unequal(actual - expected, actual, expected).abs().max()
    return _number(difference / _finite(expected).abs().max().clamp(min=0.01))


def allowance(expected: Expected, storage: torch.dtype) -> Tensor:
    """For each element, how much storing it can change it."""
    info = torch.finfo(storage)
    largest = torch.maximum(expected.before.abs(), expected.after.abs()).double()
    return 2 * info.eps * _finite(largest).clamp(min=info.tiny)


def check_slot(
    slot: Slot, weight: Tensor, state: Mapping[str, Any], prediction: Prediction, tolerance: float
) -> Iterator[Check]:
    """A parameter and its optimizer state, as the run's step left them."""
    name, expected = f"'{slot.name}'", prediction.expected[slot.name, None]
    if slot.table is not None and not slot.table.lazy and len(weight):
        # The fused update passes over rows that have been idle so long that their move is lost beside any other.
        slack = _NEGLIGIBLE_MOVE * _finite(expected.after - expected.before).abs().max()
        expected = Expected(expected.before, expected.after, expected.low - slack, expected.high + slack)
    yield from _check_rows("", slot, weight, expected, slot.source.dtype, tolerance)
    names = prediction.state_names.get(slot.name, state.keys())
    # A fused table gets its state before torch would make it.
    extra = set() if slot.table and slot.table.fused else state.keys() - names
    yield from (Check(f"'{key}' of {name} (missing)", math.inf, tolerance) for key in sorted(names - state.keys()))
    yield from (Check(f"'{key}' of {name} (unexpected)", math.inf, tolerance) for key in sorted(extra))
    for key, value in state.items():
        if (slot.name, key) not in prediction.expected:
            continue
        expected = prediction.expected[slot.name, key]
        if is_number(value):
            # A count is exact, however large.
            rounded = key != "step" and isinstance(value, Tensor) and value.is_floating_point()
            storage = value.dtype if rounded else torch.float64
            yield from check_update(f"'{key}' of {name}", as_number(value), expected, storage, tolerance)
        else:
            yield from _check_rows(f"'{key}' of ", slot, value, expected, value.dtype, tolerance)


def _check_rows(
    prefix: str, slot: Slot, actual: Tensor, expected: Expected, storage: torch.dtype, tolerance: float
) -> Iterator[Check]:
    """Idle rows get a check of their own, since they are few among those held, and may move far less."""
    if slot.held is None:
        yield from check_update(f"{prefix}'{slot.name}'", actual, expected, storage, tolerance)
        return
    for kind, rows in ("rows", slot.held.looked_up), ("idle rows", ~slot.held.looked_up):
        yield from check_update(f"{prefix}{kind} of '{slot.name}'", actual[rows], expected[rows], storage, tolerance)


def check_update(
    name: str, actual: Tensor, expected: Expected, storage: torch.dtype, tolerance: float
) -> Iterator[Check]:
    """Compare the step's change, since against the values themselves even a wrong update is small."""
    if actual.shape != expected.after.shape:
        yield Check(name, math.inf, tolerance)
        return
    rounding, actual = allowance(expected, storage), actual.to_dense().double()
    excess = actual - actual.clamp(expected.low - rounding, expected.high + rounding)
    excess = _where_unequal(excess, actual, expected.after)
    change = _finite(expected.after.double() - expected.before)
    size = max(float(change.norm()), float(_finite(actual - expected.before).norm()))
    yield Check(name, _number(excess.norm() / size) if excess.any() else 0.0, tolerance)
    # Rounding errors point every way, and a wrong rate points along the update, so that direction is held
    # tighter.
    mostly_rounding = (expected.high - expected.low).double().norm() > change.norm() / 2
    if change.count_nonzero() >= _ENOUGH_FOR_A_MEAN and not mostly_rounding:
        yield Check(
            f"step size of {name}", _number((excess * change).sum().abs() / change.square().sum()), tolerance / 10
        )


def worst(checks: Iterable[Check]) -> list[Check]:
    """One check for each tensor, in the order of their first appearance."""
    found: dict[str, Check] = {}
    for check in checks:
        if check.tensor not in found or check.severity > found[check.tensor].severity:
            found[check.tensor] = check
    return list(found.values())


def _where_unequal(difference: Tensor, actual: Tensor, expected: Tensor) -> Tensor:
    """An infinity or a NaN that the reference model has too is no mismatch."""
    return difference.masked_fill((actual == expected) | (actual.isnan() & expected.isnan()), 0.0)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def _number(error: Tensor) -> float:
    return math.inf if error.isnan() else float(error)
