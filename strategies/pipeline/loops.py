"""Puts our loops in the place of a Trainer's."""

from functools import cache

from lightning.pytorch import Trainer

from lightning_rec._compat.namespaces import rebased
from lightning_rec.strategies.pipeline.evaluation_loops import ServingEvaluationLoop, ServingPredictionLoop
from lightning_rec.strategies.pipeline.signals import Signals
from lightning_rec.strategies.pipeline.training_loops import EpochLoop, EvenFitLoop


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
        (fit_loop, EvenFitLoop),
        (fit_loop.epoch_loop, EpochLoop),
        (trainer._signal_connector, Signals),
        (trainer.predict_loop, ServingPredictionLoop),
        *((loop, ServingEvaluationLoop) for loop in evaluations),
    ):
        theirs: type = type(loop)
        extension: type = rebased(ours, trainer)
        loop.__class__ = _extended(theirs, extension)
    if trainer.world_size == 1:
        # A distributed sampler would shuffle in another order than the user's loader does on one device.
        trainer._accelerator_connector.use_distributed_sampler = False
