"""The comparison of one optimizer step."""

import math
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rec.callbacks._baseline import record
from lightning_rec.callbacks._baseline.checks import Check, Tolerances, allowance, check_outputs, check_update, worst
from lightning_rec.callbacks._baseline.prediction import Expected, Prediction, Slot
from lightning_rec.callbacks._baseline.reference import ReferenceModel, Stopwatch, outputs_of, watching
from lightning_rec.callbacks._baseline.report import BATCH, StepResult


class ComparedStep:
    """Call `training_step` for each batch, `predict` before the update, `compare` after it, and `finish`."""

    def __init__(self, number: int, reference: ReferenceModel, tolerances: Tolerances, recording: bool) -> None:
        self.number, self._reference, self._tolerances, self._recording = number, reference, tolerances, recording
        self.stopwatch = Stopwatch(reference.ranks.device)
        """The run's time, which stands still while the reference model works."""
        self.predicted = False
        self._prediction: Prediction | None = None
        self._compiled, self._lost_batches = False, 0
        self._checks: list[Check] = []
        self._losses: list[tuple[float, float]] = []
        self._changes: dict[str, record.Change] = {}

    def training_step(
        self, run: Callable[..., Any], args: tuple[Any, ...], passed_over: list[Any], compiled: bool
    ) -> Any:
        """``passed_over`` holds the batches that the loader gave before this one, and no step has had."""
        reference, model = self._reference, self._reference.run_model
        self._compiled |= compiled
        self._lost_batches += len(passed_over)
        with self.stopwatch.switched(False):
            reference.take((passed_over[0], *args[1:]) if passed_over else args)
        # A hook inside a compiled step would change its graphs.
        with watching(model, not compiled) as outputs:
            returned = run(*args)
        with self.stopwatch.switched(False):
            actual, expected = outputs | outputs_of(returned, model), reference.run(not compiled)
            if model.global_rank:  # DDP has replaced this rank's buffers by the first rank's.
                expected = {name: value for name, value in expected.items() if not name.startswith("buffer ")}
            self._checks += check_outputs(actual, expected, self._tolerances.output)
            self._losses.append((_loss(actual), _loss(expected)))
        return returned

    def predict(self, optimizer: Optimizer) -> None:
        with self.stopwatch.switched(False):
            self._prediction, self.predicted = (Prediction(self._reference, optimizer, self._tolerances.output), True)

    def compare(self, optimizer: Optimizer) -> None:
        prediction, self._prediction = self._prediction, None
        if prediction is None:
            return
        with self.stopwatch.switched(False):
            for slot in prediction.slots:
                name = f"rows of '{slot.name}'" if slot.table else f"'{slot.name}'"
                weight, expected = slot.read(), prediction.expected[slot.name, None]
                self._checks += check_update(name, weight, expected, slot.source.dtype, self._tolerances.update)
                for key, state in slot.read_state(optimizer).items():
                    if (slot.name, key) in prediction.expected:
                        self._checks += check_update(
                            f"'{key}' of {name}",
                            state,
                            prediction.expected[slot.name, key],
                            state.dtype,
                            self._tolerances.update,
                        )
                if self._recording:
                    self._changes[slot.name] = _change(slot, weight, expected)

    def finish(self, recorded: record.Entry | None) -> tuple[StepResult, record.Entry]:
        """The same on every rank."""
        reference = self._reference
        own = [Check(BATCH, self._lost_batches, 0), *self._checks], self._losses, reference.draws_alike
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
        )
        return result, entry


def _loss(outputs: Mapping[str, list[Tensor]]) -> float:
    return next((float(loss) for loss in outputs.get("loss", ())), math.nan)


def _change(slot: Slot, weight: Tensor, expected: Expected) -> record.Change:
    change = weight.double() - expected.before
    slack = torch.where(change != 0, expected.high - expected.low + allowance(expected, slot.source.dtype), 0.0)
    return record.Change(record.sketch(change, slot.ids), float(slack.nan_to_num(0.0, 0.0, 0.0).norm()))
