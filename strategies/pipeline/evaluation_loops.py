"""Lightning's loops for validation, testing and prediction, extended to ranks with different numbers of batches."""

import math
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops import _EvaluationLoop, _PredictionLoop
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from lightning_rec._compat.namespaces import as_for
from lightning_rec.strategies.pipeline.signals import gather


class _Serving:
    """Keeps a rank in an evaluation until all have finished, since the others need its rows."""

    trainer: Trainer
    _nothing_to_do = False

    def setup_data(self) -> None:
        super().setup_data()  # type: ignore[misc]
        self._nothing_to_do = all(gather(self.trainer, "the start of an evaluation", super().skip))  # type: ignore[misc]

    @property
    def skip(self) -> bool:
        return self._nothing_to_do

    def _serve(self, loader: float = math.inf, terminated: bool = False) -> float:
        """Say that this rank has ended that loader, and wait until each has ended one. Returns the earliest."""
        everyones = gather(self.trainer, "the end of an evaluation", (loader, terminated))
        if any(terminated for _, terminated in everyones):
            raise as_for(SIGTERMException, self.trainer)
        return min(loader for loader, _ in everyones)


class ServingEvaluationLoop(_Serving, _EvaluationLoop):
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


class ServingPredictionLoop(_Serving, _PredictionLoop):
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
    everyones = gather(trainer, "the reduction of logged metrics", synced)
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
