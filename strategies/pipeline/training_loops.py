"""Lightning's training loops, extended to take batches from the pipeline and to end all ranks' epochs together."""

from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, Self, cast

from lightning.pytorch import Trainer
from lightning.pytorch.core.hooks import DataHooks
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher, _PrefetchDataFetcher
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden
from typing_extensions import override

from lightning_rec._compat.namespaces import as_for
from lightning_rec.strategies.pipeline.pipeline import Fetched, Pipeline, warn_uneven
from lightning_rec.strategies.pipeline.signals import Signals, gather
from lightning_rec.strategies.planner.report import report_occupancy


class Transferred:
    """A batch that has been through the transfer hooks already, sealed so that nothing converts it again."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch


class _PipelinedFetcher:
    """What Lightning's own ``advance`` takes its batches from."""

    def __init__(self, loop: "EpochLoop", source: _PrefetchDataFetcher, pipeline: Pipeline) -> None:
        self._loop, self._source, self._pipeline = loop, source, pipeline
        self.done = False
        # A hook of the user's may reuse pinned memory between its own copies.
        self._unblocks = not _overridden_hook(loop.trainer, "transfer_batch_to_device")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Transferred, int, int]:
        loop, trainer = self._loop, self._loop.trainer
        more_steps = loop.max_steps == -1 or loop.global_step + 1 < loop.max_steps
        signals = cast(Signals, trainer._signal_connector)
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
        to_device = partial(call._call_strategy_hook, trainer, "batch_to_device", batch, dataloader_idx=0)
        return Fetched(self._pipeline.transfer(to_device, self._unblocks), source.done, state)


class EpochLoop(_TrainingEpochLoop):
    """Lightning's epoch loop, fed from the pipeline."""

    loader_state: list[dict[str, Any]] | None = None
    """Mid-epoch, the loaders' state as of the batch that was last trained on."""
    _fetcher: _PipelinedFetcher | None = None

    @override
    def run(self, data_fetcher: _DataFetcher) -> None:
        pipeline: Pipeline = vars(self.trainer.strategy)["_batches"]
        # A step that takes `dataloader_iter` fetches for itself.
        ours = isinstance(data_fetcher, as_for(_PrefetchDataFetcher, self.trainer))
        if hook := _overridden_hook(self.trainer, "on_before_batch_transfer", "on_after_batch_transfer"):
            pipeline.stop_looking_ahead(
                f"`{hook}` may depend on what the step before it changes. If it does not, move its work to the "
                "dataset, to `transfer_batch_to_device` or to the step"
            )
        self._fetcher = _PipelinedFetcher(self, cast(_PrefetchDataFetcher, data_fetcher), pipeline) if ours else None
        self.loader_state = None
        try:
            super().run(data_fetcher)
            pipeline.faults.wait()
            report_occupancy(self.trainer)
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
        if vars(self.trainer)["_val_check_time_interval"] is None:
            return due
        return any(gather(self.trainer, "the clock of val_check_interval", due))

    @override
    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        try:
            super().on_advance_end(data_fetcher)
        except as_for(SIGTERMException, self.trainer):
            # Ranks get the signal at different moments. Their next meeting stops them all at the same step.
            if self._fetcher is None or self.trainer.world_size == 1 or self.trainer.validating:
                raise


def _overridden_hook(trainer: Trainer, *hooks: str) -> str | None:
    owners = [owner for owner in (trainer.lightning_module, vars(trainer)["datamodule"]) if owner is not None]
    return next((hook for hook in hooks for o in owners if is_overridden(hook, o, as_for(DataHooks, trainer))), None)


class EvenFitLoop(_FitLoop):
    """Gives every rank the epoch of the rank with the fewest batches."""

    @override
    def setup_data(self) -> None:
        before = self._data_fetcher
        super().setup_data()
        trainer = self.trainer
        if self._data_fetcher is before:
            return
        own = self.max_batches, getattr(trainer, "val_check_batch", None)
        sizes = gather(trainer, "the start of the training data", own)
        self.max_batches, val_check_batch = min(sizes, key=lambda size: size[0])
        if self.max_batches:
            trainer.val_check_batch = val_check_batch
        elif any(batches for batches, _ in sizes):
            warn_uneven()

    @override
    def on_advance_end(self) -> None:
        with suppress(as_for(SIGTERMException, self.trainer)):
            super().on_advance_end()
        cast(Signals, self.trainer._signal_connector).act_together()

    @override
    def on_save_checkpoint(self) -> dict[str, Any]:
        state = super().on_save_checkpoint()
        loader_state = cast(EpochLoop, self.epoch_loop).loader_state
        return {**state, "combined_loader": loader_state} if loader_state else state


def is_new_training_batch(trainer: Trainer, batch: Any) -> bool:
    """Whether this call of ``batch_to_device`` is the training loop's, with a batch that is fresh from the loader."""
    by_the_loop = trainer.lightning_module._current_fx_name == "batch_to_device"
    return trainer.training and by_the_loop and batch is not None and not isinstance(batch, Transferred)
