"""Takes a fit from eager steps to replayed ones, and back when the graph is out of date.

Each stage lasts for whole optimizer steps, and trains for real:

    warm-up     eagerly, to make the optimizer's state and to see how long the batches' ids get
    probe       eagerly, to learn what the step's code names, and what it does with the batch
    rehearsal   eagerly from the buffers, to see whether it changes any of what it names; then it is captured
    trial       replayed, taken back, run eagerly, and compared
    replay      for as long as what it names stays as it is
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_rec._common.random_state import RandomState
from lightning_rec.callbacks._capture import postponed
from lightning_rec.callbacks._capture.buffers import Buffers, FlatBatch, Lengths, flatten, paddable
from lightning_rec.callbacks._capture.graphs import Uncapturable
from lightning_rec.callbacks._capture.probe import BatchIndex, Probe
from lightning_rec.callbacks._capture.python_state import PythonState
from lightning_rec.callbacks._capture.recording import Recording, Run
from lightning_rec.callbacks._capture.trial import Trial, noting
from lightning_rec.callbacks._patching import replaced
from lightning_rec.optim.split import parts_of
from lightning_rec.optim.wrappers import is_wrapper
from lightning_rec.strategies import RecShardedStrategy
from lightning_rec.strategies.fused_optim.updates import PreparedStep

_MOST_ACCUMULATED = 64
_WORTH_A_CAPTURE, _MOST_WASTED = 20, 3
"""After this many graphs in a row that were each replayed fewer times than that, the fit stays eager."""
_MOST_MISFITS, _FORGETTING = 3.0, 0.97
"""With these, new buffers are made once a tenth of the batches do not fit, or four in a row."""

_Stage = Callable[[Run, FlatBatch, int], dict[str, Any]]


class Stages:
    def __init__(self, trainer: Trainer, warmup_steps: int, will_compile: Callable[[], bool]) -> None:
        self._trainer, self._model, self._will_compile = trainer, trainer.lightning_module, will_compile
        self._strategy = cast(RecShardedStrategy, trainer.strategy)
        self._sharded, self._pipeline = vars(self._strategy)["_sharded"], vars(self._strategy)["_batches"]
        self._warmup_left, self._lengths = warmup_steps, Lengths()
        self.replays = self._replays_before = self._wasted = 0
        self.obstacle: Uncapturable | None = None
        self._next_phase = 0
        self._start_over(self._warm_up)

    def _start_over(self, stage: _Stage) -> None:
        self._stage, self._misfits = stage, 0.0
        self._probe, self._paddable = Probe(), set[int]()
        self._recording: Recording | None = None
        self._pipeline.prefetches = True

    def close(self) -> None:
        self._start_over(self._warm_up)

    def step(self, run: Run, batch: Any, index: int) -> dict[str, Any]:
        """Train on the batch in any case. Afterwards `obstacle` may say that nothing will be replayed."""
        self._phases = self._trainer.accumulate_grad_batches
        self._phase, self._ends = index % self._phases, not self._trainer.fit_loop._should_accumulate()
        self._output: dict[str, Any] | None = None
        try:
            flat = flatten(batch)
            self._lengths.note(flat)
            # After an irregular batch, the rest of that optimizer step is eager too. An epoch's last may be short.
            is_regular = self._phase in (0, self._next_phase) and self._ends == (self._phase == self._phases - 1)
            self._next_phase = self._phase + 1 if is_regular else 0
            if is_regular:
                self._output = self._stage(partial(self._train, run), flat, index)
        except Uncapturable as obstacle:
            self.obstacle = obstacle
        return run(batch, index) if self._output is None else self._output

    def _train(self, run: Run, batch: Any, index: int) -> dict[str, Any]:
        output = run(batch, index)
        if self._output is None:
            self._output = output
        return output

    def _eagerly(self, run: Run, flat: FlatBatch, index: int) -> dict[str, Any]:
        self._next_phase = 0
        return run(flat.batch, index)

    def _warm_up(self, run: Run, flat: FlatBatch, index: int) -> dict[str, Any]:
        self._warmup_left -= self._ends
        if self._ends and self._warmup_left <= 0 and not self._will_compile():
            self._stage = self._watch
        return run(flat.batch, index)

    def _watch(self, run: Run, flat: FlatBatch, index: int) -> dict[str, Any]:
        probe, dispatcher = self._probe, self._sharded.dispatcher
        probe.touched.clear()
        lookups = replaced([(dispatcher, "call", partial(probe.look_up, dispatcher.call))])
        with self._around_logs(probe.unwatched), lookups, probe.watching():
            output = run(flat.batch, BatchIndex(index))
        self._paddable = paddable(flat, probe.touched, probe.lookups)
        self._structure = flat.structure
        if self._ends:
            probe.conclude()
            if probe.effect or self._phases > _MOST_ACCUMULATED:
                raise Uncapturable(probe.effect or f"it accumulates more than {_MOST_ACCUMULATED} batches")
            self._stage, self._pipeline.prefetches = self._rehearse, False
        return output

    def _rehearse(self, run: Run, flat: FlatBatch, index: int) -> dict[str, Any]:
        if not self._phase and flat.structure == self._structure:
            self._buffers = Buffers(flat, self._lengths.capacities(self._paddable))
        if flat.structure != self._structure or not self._buffers.fit(flat):
            self._retire("its batches differ in their shapes or in what else they hold")
            return self._eagerly(run, flat, index)
        self._buffers.load(flat)
        state, generators = self._python_state(), RandomState(torch.device("cpu"))
        output = run(self._buffers.batch(), index)
        if changed := state.change():
            raise Uncapturable(f"it changes `{changed}`, which a replay would not")
        if not generators.matches(RandomState(torch.device("cpu"))):
            raise Uncapturable("it draws random numbers on the host")
        if self._ends:
            self._recording = Recording(self._trainer, self._sharded, self._buffers, run)
            self._state, self._settings, self._stage = state, self._read_settings(), self._try
        return output

    def _try(self, run: Run, flat: FlatBatch, index: int) -> dict[str, Any]:
        if (steps := self._prepare(flat, follows=not self._phase)) is None:
            return self._eagerly(run, flat, index)
        assert self._recording is not None
        self._strategy.begin_batch(flat.batch)
        try:
            trial = Trial(self._recording, self._phase, flat, steps, self._changeable(), self._pipeline.faults)
        except torch.OutOfMemoryError as error:
            raise Uncapturable("the GPU has too little memory left to check a replay") from error
        logged: list[Tensor] = []
        with self._around_logs(partial(noting, logged)):
            output = run(flat.batch, index)
        if difference := trial.difference(output, logged):
            raise Uncapturable(f"a replay and an eager step differ in {difference}")
        if self._ends:
            self._stage = self._replay
        return output

    def _replay(self, run: Run, flat: FlatBatch, index: int) -> dict[str, Any]:
        if (steps := self._prepare(flat, follows=True)) is None:
            return self._eagerly(run, flat, index)
        assert self._recording is not None
        self._strategy.begin_batch(flat.batch)
        self._recording.launch(self._phase, flat, steps)
        self.replays += 1
        return self._recording.finish(self._phase, steps)

    def _prepare(self, flat: FlatBatch, follows: bool) -> list[PreparedStep] | None:
        """The optimizers' steps, or None if the graph does not serve this batch."""
        assert self._recording is not None
        fits = self._buffers.fit(flat)
        self._misfits = self._misfits * _FORGETTING + (not fits)
        if self._misfits > _MOST_MISFITS:
            self._retire("its batches differ in their shapes or in what else they hold")
        elif changed := self._state.change():
            self._retire(f"`{changed}` keeps changing, and the step may read it")
        elif self._settings != self._read_settings():
            self._retire("the Trainer's or the optimizer's settings keep changing, and the step reads them")
        elif fits and (not follows or self._recording.follows(self._phase)):
            steps = self._recording.prepare(self._phase)
            if steps is None:
                self._retire("the optimizer's state or rule keeps changing")
            return steps
        return None

    def _retire(self, cause: str) -> None:
        self._wasted = self._wasted + 1 if self.replays - self._replays_before < _WORTH_A_CAPTURE else 0
        self._replays_before = self.replays
        self._start_over(self._warm_up)
        if self._wasted == _MOST_WASTED:
            raise Uncapturable(cause)

    def _around_logs(self, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
        methods = postponed.methods_of(self._model)
        return replaced([(owner, name, partial(wrapper, getattr(owner, name))) for owner, name in methods])

    def _python_state(self) -> PythonState:
        roots: dict[str, object] = {"self": self._model}
        if "param_groups" in self._probe.users_names:
            roots["param_groups"] = [optimizer.param_groups for optimizer in self._trainer.optimizers]
        return PythonState(roots, self._probe, self._strategy.root_device)

    def _read_settings(self) -> object:
        trainer, optimizers = self._trainer, self._trainer.optimizers
        return (
            (trainer.gradient_clip_val, trainer.gradient_clip_algorithm, trainer.accumulate_grad_batches),
            trainer.current_epoch if "current_epoch" in self._probe.users_names else None,
            list(map(id, (*optimizers, *vars(trainer)["callbacks"]))),
            [list(map(id, group["params"])) for optimizer in optimizers for group in optimizer.param_groups],
            [
                (len(o._optimizer_step_pre_hooks), len(o._optimizer_step_post_hooks))
                for o in (*optimizers, *parts_of(optimizers))
                if not is_wrapper(o)
            ],
        )

    def _changeable(self) -> dict[str, Tensor]:
        """What a replay may write to, beside the rows that it updates."""
        looked_up = {id(table.parameter) for table in self._sharded.fused} - self._probe.used_by_user
        return {name: tensor for name, tensor in self._state.tensors.items() if id(tensor) not in looked_up}
