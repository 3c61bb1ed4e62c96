"""The comparison of one optimizer step."""

import math
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rec._common.random_state import RandomState
from lightning_rec.callbacks._baseline import record
from lightning_rec.callbacks._baseline.checks import Check, Tolerances, allowance, check_outputs, check_slot, worst
from lightning_rec.callbacks._baseline.prediction import Expected, Prediction, Slot
from lightning_rec.callbacks._baseline.reference import ReferenceModel, Stopwatch, outputs_of, overrides, watching
from lightning_rec.callbacks._baseline.report import BATCH, StepResult


class ComparedStep:
    """Its methods are called in their order: the first three for each batch, and `compare` just after the update."""

    def __init__(self, number: int, reference: ReferenceModel, tolerances: Tolerances, recording: bool) -> None:
        self.number, self._reference, self._tolerances, self._recording = number, reference, tolerances, recording
        self.stopwatch = Stopwatch(reference.ranks.device)
        """The run's time, which stands still while the reference model works."""
        self.predicted = False
        self._prediction: Prediction | None = None
        self._compiled, self._lost_batches, self._draws_alike, self._loss_weight = False, 0, True, 1.0
        self._checks: list[Check] = []
        self._losses: list[tuple[float, float]] = []
        self._changes: dict[str, record.Change] = {}

    def training_step(self, run: Callable[..., Any], args: tuple[Any, ...], missed: list[Any], compiled: bool) -> Any:
        """``missed`` holds the loader's batches that should have come in place of this one."""
        reference, model = self._reference, self._reference.run_model
        self._compiled |= compiled
        self._lost_batches += len(missed)
        with self.stopwatch.switched(False):
            expected, drawn = reference.forward((missed[0], *args[1:]) if missed else args, not compiled)
        # A hook inside a compiled step would change its graphs.
        with watching(model, not compiled) as outputs:
            returned = run(*args)
        with self.stopwatch.switched(False):
            self._draws_alike &= drawn.matches(RandomState(reference.ranks.device))
            actual = outputs | outputs_of(returned, model)
            if model.global_rank:  # DDP has replaced this rank's buffers by the first rank's.
                expected = {name: value for name, value in expected.items() if not name.startswith("buffer ")}
            self._checks += check_outputs(actual, expected, self._tolerances.output)
            self._losses.append((_loss(actual), _loss(expected)))
        return returned

    def before_backward(self, loss: Tensor) -> None:
        """Hooks on the loss may weight the batch, as the data module's does where ranks get unequal shares."""
        self._loss_weight = 1.0

        def note(grads: tuple[Tensor | None, ...]) -> None:
            if grads[0] is not None:
                self._loss_weight = float(grads[0])

        # The reference model runs a `backward` of the model's own, and would apply that one's factors twice.
        if loss.grad_fn is not None and not overrides(self._reference.run_model, "backward"):
            loss.grad_fn.register_prehook(note)

    def after_backward(self) -> None:
        with self.stopwatch.switched(False):
            self._reference.backward(self._loss_weight)

    def predict(self, optimizer: Optimizer) -> None:
        with self.stopwatch.switched(False):
            self._prediction = Prediction(self._reference, optimizer, self._tolerances.output, self._recording)
        self.predicted = True

    def compare(self, optimizer: Optimizer) -> None:
        prediction, self._prediction = self._prediction, None
        if prediction is None:
            return
        with self.stopwatch.switched(False):
            for slot in prediction.slots:
                weight, state = slot.read(), slot.read_state(optimizer)
                self._checks += check_slot(slot, weight, state, prediction, self._tolerances.update)
                if self._recording:
                    self._changes[slot.name] = _change(slot, weight, prediction.expected[slot.name, None])

    def finish(self, recorded: record.Entry | None) -> tuple[StepResult, record.Entry]:
        """The same on every rank."""
        reference = self._reference
        reference.drop_model()
        own = [Check(BATCH, self._lost_batches, 0), *self._checks], self._losses, self._draws_alike
        checks, losses, draws_alike = zip(*reference.ranks.gather(own), strict=True)
        loss, baseline_loss = (fmean(pair[side] for pairs in losses for pair in pairs) for side in (0, 1))
        entry = record.Entry(loss, self._changes)
        against_record = [] if recorded is None else record.check_against(recorded, entry, self._tolerances)
        everyones = reference.ranks.gather(list(against_record))
        result = StepResult(
            self.number,
            self._compiled,
            loss,
            baseline_loss,
            1000 * self.stopwatch.seconds,
            1000 * reference.stopwatch.seconds,
            worst(check for of_rank in (*checks, *everyones) for check in of_rank),
            all(draws_alike),
            [f"{table.name}.weight" for table in reference.tables if table.fused and not table.lazy],
        )
        return result, entry


def _loss(outputs: Mapping[str, list[Tensor]]) -> float:
    return next((float(loss) for loss in outputs.get("loss", ())), math.nan)


def _change(slot: Slot, weight: Tensor, expected: Expected) -> record.Change:
    rows = None
    if slot.held is not None:
        kept = slot.held.recorded
        weight, expected, rows = weight[kept], expected[kept], slot.held.ids[kept]
    change = weight.double() - expected.before
    slack = torch.where(change != 0, expected.high - expected.low + allowance(expected, slot.source.dtype), 0.0)
    return record.Change(record.sketch(change, rows), float(slack.nan_to_num(0.0, 0.0, 0.0).norm()))
