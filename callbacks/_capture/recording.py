"""Captures the batches of one optimizer step, a graph for each, and replays them.

Capturing runs the step's Python and none of its kernels. It leaves no trace: counts, gradients and logs are put back.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_rec._common import devices
from lightning_rec.callbacks._capture import graphs, postponed
from lightning_rec.callbacks._capture.buffers import Buffers, FlatBatch
from lightning_rec.callbacks._capture.gradients import GradientState
from lightning_rec.callbacks._capture.graphs import Uncapturable
from lightning_rec.callbacks._patching import replaced
from lightning_rec.strategies.fused_optim.updates import PreparedStep
from lightning_rec.strategies.planner.sharded_model import ShardedModel
from lightning_rec.tbe import scalars as step_scalars
from lightning_rec.tbe.scalars import Skip

Run = Callable[[Any, int], dict[str, Any]]
"""Lightning's own work for a batch and its index: the step, backward, and the optimizer's step if that is due."""


class Phase(NamedTuple):
    """The graph of the first batch of an optimizer step, or of the second, and so on."""

    replay: Callable[[], None]
    output: dict[str, Any]
    calls: postponed.Postponed
    gradients: GradientState
    steps: list[tuple[PreparedStep, Tensor]]
    """Each with the place of its scalars."""


class Recording:
    def __init__(self, trainer: Trainer, sharded: ShardedModel, buffers: Buffers, run: Run) -> None:
        """Call right after an optimizer step."""
        assert sharded.updates is not None
        self._model, self._updates, self._buffers = trainer.lightning_module, sharded.updates, buffers
        self._kernel, self._backlog = sharded.dispatcher.kernels.native, sharded.dispatcher.backlog
        self._loop = trainer.fit_loop
        self._progress = self._loop.epoch_loop.automatic_optimization.optim_progress
        in_groups = [p for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]]
        self.parameters = list({id(p): p for p in (*self._model.parameters(), *in_groups)}.values())
        self._arena, self._graphs = devices.Arena(self._kernel.device), graphs.Graphs(self._kernel.device)
        before, progress, hook = (
            GradientState(self.parameters),
            self._progress.state_dict(),
            self._model._current_fx_name,
        )
        self._join()
        try:
            before.show()
            with self._arena.filling():
                count = trainer.accumulate_grad_batches
                self.phases = [self._capture(run, index, index < count - 1) for index in range(count)]
        except Exception as error:
            raise (error if isinstance(error, Uncapturable) else graphs.explain(error)) from error
        finally:
            self._backlog.summary()
            self._updates.captured, self._model._current_fx_name = None, hook
            self._progress.load_state_dict(progress)
            before.show()
        first = self.phases[0].gradients
        if not before.lookups().isdisjoint(first.lookups()):
            raise Uncapturable("nothing zeroes the gradient of a table")
        self._lasting = [
            (parameter, grad)
            for parameter, grad, then in zip(self.parameters, first.grads, before.grads, strict=True)
            if grad is then is not None
        ]
        """Gradients that are zeroed in place, or never."""
        self._launches = [step.launches() for step, _ in self.phases[-1].steps]

    def _join(self) -> None:
        if self._kernel.early_sort is not None:
            self._kernel.early_sort.join()

    def _capture(self, run: Run, index: int, accumulates: bool) -> Phase:
        calls, steps = postponed.Postponed(self._model), list[tuple[PreparedStep, Tensor]]()
        swaps: list[tuple[object, str, Any]] = [(self._loop, "_should_accumulate", lambda: accumulates)]
        swaps += [(owner, name, partial(calls.add, owner, name)) for owner, name in postponed.methods_of(self._model)]

        def work() -> dict[str, Any]:
            try:
                return run(self._buffers.batch(), index)
            finally:
                self._join()

        self._updates.captured = steps
        # Compiling may wait for the GPU.
        with replaced(swaps), torch.compiler.set_stance("eager_on_recompile"):
            replay, output = self._graphs.capture(work)
        if postponed.has_results(output):
            raise Uncapturable("it returns the value of a metric")
        return Phase(replay, output, calls, GradientState(self.parameters), steps)

    def follows(self, index: int) -> bool:
        """Whether the gradients are those that this phase's graph adds to."""
        if index:
            return self.phases[index - 1].gradients.is_shown()
        return all(parameter.grad is grad for parameter, grad in self._lasting)

    def prepare(self, index: int) -> list[PreparedStep] | None:
        """The optimizers' next steps, or None if the graph does not hold their launches."""
        steps = [self._updates.prepare_again(captured) for captured, _ in self.phases[index].steps]
        ready = [step for step in steps if step is not None]
        return ready if not steps or [step.launches() for step in ready] == self._launches else None

    def launch(self, index: int, flat: FlatBatch, steps: Sequence[PreparedStep], skip: Skip = Skip.NOTHING) -> None:
        """The device's part of a step."""
        for step, (_, place) in zip(steps, self.phases[index].steps, strict=True):
            content = step_scalars.pack(step.updates, step.dense.steps if step.dense else (), skip)
            place[: len(content)].copy_(devices.staged(content, place.device), non_blocking=True)
        self._buffers.load(flat)
        self._join()
        self.phases[index].replay()
        self._kernel.faults.unreported = True

    def finish(self, index: int, steps: Sequence[PreparedStep]) -> dict[str, Any]:
        """The host's part, after `launch`. Returns the step's output."""
        phase, progress = self.phases[index], self._progress.optimizer
        self._kernel.faults.poll()
        for step in steps:
            self._updates.count(step)
        if not index:
            progress.zero_grad.increment_ready()
            progress.zero_grad.increment_started()
            progress.zero_grad.increment_completed()
        if index == len(self.phases) - 1:
            progress.step.increment_ready()
            progress.step.increment_completed()
        phase.gradients.show()
        phase.calls.run()
        output: dict[str, Any] = postponed.copied(phase.output)
        return output


def run_of(run: Callable[..., dict[str, Any]], optimizer: Any, kwargs: OrderedDict[str, Any]) -> Run:
    """``run`` is that of Lightning's loop for automatic optimization, and these are its arguments for some batch."""
    keys = list(kwargs)
    return lambda batch, index: run(optimizer, index, OrderedDict(zip(keys, (batch, index), strict=False)))
