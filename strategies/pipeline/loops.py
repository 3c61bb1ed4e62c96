"""Lightning's loops, extended to take batches from the pipeline and to keep uneven ranks in step."""

import math
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache
from typing import Any, Protocol, Self, TypeVar, cast

from lightning.pytorch import Trainer
from lightning.pytorch.core.hooks import DataHooks
from lightning.pytorch.loops import _EvaluationLoop, _FitLoop, _PredictionLoop, _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher, _PrefetchDataFetcher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden
from typing_extensions import override

from lightning_rec._common.rendezvous import Rendezvous
from lightning_rec._compat.namespaces import as_for, rebased
from lightning_rec.strategies.pipeline.pipeline import Fetched, Pipeline, warn_uneven

T = TypeVar("T")


class _Strategy(Protocol):
    _batches: Pipeline
    _rendezvous: Rendezvous


def _strategy(trainer: Trainer) -> _Strategy:
    return cast(_Strategy, trainer.strategy)


def _gather(trainer: Trainer, place: str, value: T) -> list[T]:
    return _strategy(trainer)._rendezvous.gather(place, lambda: value)


class Transferred:
    """A batch that has been through the transfer hooks already, sealed so that nothing converts it again."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch


class _PipelinedFetcher:
    """What Lightning's own ``advance`` takes its batches from."""

    def __init__(self, loop: "_EpochLoop", source: _PrefetchDataFetcher, pipeline: Pipeline) -> None:
        self._loop, self._source, self._pipeline = loop, source, pipeline
        self.done = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Transferred, int, int]:
        loop, trainer = self._loop, self._loop.trainer
        more_steps = loop.max_steps == -1 or loop.global_step + 1 < loop.max_steps
        signals = cast(_Signals, trainer._signal_connector)
        fetched, status = self._pipeline.next(self._fetch, signals.pending, more_steps)
        if status.interrupted:
            signals.act_together()
        self.done = fetched is None or status.last
        loop.loader_state = None if fetched is None or self.done else fetched.loader_state
        if fetched is None:
            raise StopIteration
        attributes = vars(trainer.lightning_module)

        def skip_once(batch: Transferred, dataloader_idx: int) -> Transferred:
            del attributes["_on_before_batch_transfer"]
            return batch

        attributes["_on_before_batch_transfer"] = skip_once
        return Transferred(fetched.batch), 0, 0

    def _fetch(self) -> Fetched:
        source, trainer = self._source, self._loop.trainer
        # For a loader with no length, Lightning keeps one batch in hand. That is the one that we are about to get.
        state = deepcopy(source.combined_loader._state_dicts()) if source.batches else None
        batch, _, _ = next(source)
        state = deepcopy(source.combined_loader._state_dicts()) if state is None else state
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)
        return Fetched(batch, source.done, state)


class _EpochLoop(_TrainingEpochLoop):
    """Lightning's epoch loop, fed from the pipeline."""

    loader_state: list[dict[str, Any]] | None = None
    """Mid-epoch, the loaders' state as of the batch that was last trained on."""
    _fetcher: _PipelinedFetcher | None = None

    @override
    def run(self, data_fetcher: _DataFetcher) -> None:
        pipeline = _strategy(self.trainer)._batches
        # A step that takes `dataloader_iter` fetches for itself.
        ours = isinstance(data_fetcher, as_for(_PrefetchDataFetcher, self.trainer))
        if hook := _stateful_transfer_hook(self.trainer):
            pipeline.stop_looking_ahead(
                f"`{hook}` may depend on what the step before it changes. If it does not, move its work to the "
                "dataset, to `transfer_batch_to_device` or to the step"
            )
        self._fetcher = _PipelinedFetcher(self, cast(_PrefetchDataFetcher, data_fetcher), pipeline) if ours else None
        self.loader_state = None
        try:
            super().run(data_fetcher)
        finally:
            pipeline.end_epoch()
            self._fetcher = None

    @override
    def advance(self, data_fetcher: _DataFetcher) -> None:
        super().advance(cast(_DataFetcher, self._fetcher or data_fetcher))

    @override
    def _broadcast_sigterm_tensor(self) -> None:
        """The ranks' meeting on each batch carries the signal, which spares a collective and a GPU sync."""
        if self._fetcher is None:
            super()._broadcast_sigterm_tensor()

    @override
    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        due = super()._should_check_val_fx(data_fetcher)
        if self.trainer._val_check_time_interval is None:
            return due
        return any(_gather(self.trainer, "the clock of val_check_interval", due))

    @override
    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        try:
            super().on_advance_end(data_fetcher)
        except as_for(SIGTERMException, self.trainer):
            # Ranks get the signal at different moments. Their next meeting stops them all at the same step.
            if self._fetcher is None or self.trainer.world_size == 1 or self.trainer.validating:
                raise


def _stateful_transfer_hook(trainer: Trainer) -> str | None:
    owners = [owner for owner in (trainer.lightning_module, trainer.datamodule) if owner is not None]
    hooks = "on_before_batch_transfer", "on_after_batch_transfer"
    return next((hook for hook in hooks for o in owners if is_overridden(hook, o, as_for(DataHooks, trainer))), None)


class _EvenFitLoop(_FitLoop):
    """Gives every rank the epoch of the rank with the fewest batches."""

    @override
    def setup_data(self) -> None:
        before = self._data_fetcher
        super().setup_data()
        trainer = self.trainer
        if self._data_fetcher is before:
            return
        own = self.max_batches, getattr(trainer, "val_check_batch", None)
        sizes = _gather(trainer, "the start of the training data", own)
        self.max_batches, val_check_batch = min(sizes, key=lambda size: size[0])
        if self.max_batches:
            trainer.val_check_batch = val_check_batch
        elif any(batches for batches, _ in sizes):
            warn_uneven()

    @override
    def on_advance_end(self) -> None:
        with suppress(as_for(SIGTERMException, self.trainer)):
            super().on_advance_end()
        cast(_Signals, self.trainer._signal_connector).act_together()

    @override
    def on_save_checkpoint(self) -> dict[str, Any]:
        state = super().on_save_checkpoint()
        loader_state = cast(_EpochLoop, self.epoch_loop).loader_state
        return {**state, "combined_loader": loader_state} if loader_state else state


class _Serving:
    """Keeps a rank in an evaluation until all have finished, since the others need its rows."""

    trainer: Trainer
    _nothing_to_do = False

    def setup_data(self) -> None:
        super().setup_data()  # type: ignore[misc]
        self._nothing_to_do = all(_gather(self.trainer, "the start of an evaluation", super().skip))  # type: ignore[misc]

    @property
    def skip(self) -> bool:
        return self._nothing_to_do

    def _serve(self, loader: float = math.inf, terminated: bool = False) -> float:
        """Say that this rank has ended that loader, and wait until each has ended one. Returns the earliest."""
        everyones = _gather(self.trainer, "the end of an evaluation", (loader, terminated))
        if any(terminated for _, terminated in everyones):
            raise as_for(SIGTERMException, self.trainer)
        return min(loader for loader, _ in everyones)


class _ServingEvaluationLoop(_Serving, _EvaluationLoop):
    _loader = 0

    @override
    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, *args: Any) -> None:
        self._loader = dataloader_idx
        try:
            super()._evaluation_step(batch, batch_idx, dataloader_idx, *args)
        except as_for(SIGTERMException, self.trainer):
            self._serve(terminated=True)

    @override
    def _store_dataloader_outputs(self) -> None:
        """Lightning reduces the logged metrics here, at the end of each loader that gave this rank a batch."""
        self._reduce_up_to(self._loader)
        self._loader = 0

    @override
    def on_run_end(self) -> Any:
        self._reduce_up_to(math.inf)
        return super().on_run_end()

    def _reduce_up_to(self, own: float) -> None:
        while (earliest := self._serve(own)) < math.inf:
            if self.trainer.world_size > 1:
                self._results.dataloader_idx = (
                    int(earliest) if self.num_dataloaders > 1 and self._is_sequential else None
                )
                _share_logged_names(self.trainer)
            super()._store_dataloader_outputs()
            if earliest == own:
                return


class _ServingPredictionLoop(_Serving, _PredictionLoop):
    @override
    def on_run_end(self) -> Any:
        self._serve()
        return super().on_run_end()


def _share_logged_names(trainer: Trainer) -> None:
    """Give a rank that had no batch an empty entry for each metric that the others are about to reduce."""
    results, strategy = trainer._results, trainer.strategy
    assert results is not None
    synced = {
        key: (replace(metric.meta, _sync=None), metric.is_tensor)
        for key, metric in results.valid_items()
        if metric.meta.on_epoch
        and (not metric.is_tensor or (metric.meta.sync.should and not metric.meta.sync.rank_zero_only))
    }
    everyones = _gather(trainer, "the reduction of logged metrics", synced)
    if all(list(other) == list(synced) for other in everyones):
        return
    merged: dict[str, tuple[_Metadata, bool]] = {key: entry for other in everyones for key, entry in other.items()}
    for key, (meta, is_tensor) in merged.items():
        # Ranks reduce their metrics in the order of the entries.
        metric = results.pop(key, None)
        if metric is None:
            meta.sync = as_for(_Sync, trainer)(strategy.reduce, _should=is_tensor)
            metric = as_for(_ResultMetric, trainer)(meta, is_tensor).to(strategy.root_device)
            if not is_tensor:
                metric.value = trainer.lightning_module.get_submodule(str(meta.metric_attribute))
        metric.has_reset, metric._computed = False, None
        results[key] = metric


class _Signals(_SignalConnector):
    """Only notes a signal. Lightning's handlers run collectives, at whatever point of a step each rank has reached."""

    _requeue_signal: int | None = None

    @property
    def pending(self) -> bool:
        return self.received_sigterm or self._requeue_signal is not None

    @override
    def _sigterm_notifier_fn(self, signum: int, _: Any) -> None:
        launcher = self.trainer.strategy.launcher
        if launcher is not None and not self.received_sigterm:
            launcher.kill(signum)
        self.received_sigterm = True

    @override
    def _slurm_sigusr_handler_fn(self, signum: int, _: Any) -> None:
        self._requeue_signal = signum

    def act_together(self) -> None:
        """Between steps, do on every rank what a signal has asked of any."""
        noted = _gather(self.trainer, "the end of an epoch", (self._requeue_signal, self.received_sigterm))
        requeue = next((signum for signum, _ in noted if signum is not None), None)
        if requeue is not None:
            super()._slurm_sigusr_handler_fn(requeue, cast(Any, None))
            self._requeue_signal = None
        if any(terminated for _, terminated in noted):
            rank_zero_info("Received SIGTERM. All ranks stop here.")
            self.received_sigterm = True
            raise as_for(SIGTERMException, self.trainer)


@cache
def _extended(theirs: type, ours: type) -> type:
    """A user's own loop keeps its overrides, whose ``super()`` calls then reach ours."""
    if issubclass(ours, theirs):
        return ours
    return theirs if issubclass(theirs, ours) else type(theirs.__name__, (theirs, ours), {})


def install_loops(trainer: Trainer) -> None:
    """Turn the Trainer's loops into ours in place, which keeps their progress and their settings."""
    fit_loop = trainer.fit_loop
    evaluations = fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
    for loop, ours in (
        (fit_loop, _EvenFitLoop),
        (fit_loop.epoch_loop, _EpochLoop),
        (trainer._signal_connector, _Signals),
        (trainer.predict_loop, _ServingPredictionLoop),
        *((loop, _ServingEvaluationLoop) for loop in evaluations),
    ):
        loop.__class__ = _extended(type(loop), rebased(ours, trainer))
    if trainer.world_size == 1:
        # A distributed sampler would shuffle in another order than the user's loader does on one device.
        trainer._accelerator_connector.use_distributed_sampler = False


def is_new_training_batch(trainer: Trainer, batch: Any) -> bool:
    """Whether this call of ``batch_to_device`` is the training loop's, with a batch that is fresh from the loader."""
    by_the_loop = trainer.lightning_module._current_fx_name == "batch_to_device"
    return trainer.training and by_the_loop and batch is not None and not isinstance(batch, Transferred)
