"""Lets all ranks act on a signal at one point, between steps."""

from typing import Any, TypeVar, cast

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from lightning_rec._common.rendezvous import Rendezvous
from lightning_rec._compat.namespaces import as_for

T = TypeVar("T")


def gather(trainer: Trainer, place: str, value: T) -> list[T]:
    rendezvous: Rendezvous = vars(trainer.strategy)["_rendezvous"]
    return rendezvous.gather(place, lambda: value)


class Signals(_SignalConnector):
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
        noted = gather(self.trainer, "the end of an epoch", (self._requeue_signal, self.received_sigterm))
        requeue = next((signum for signum, _ in noted if signum is not None), None)
        if requeue is not None:
            super()._slurm_sigusr_handler_fn(requeue, cast(Any, None))
            self._requeue_signal = None
        if any(terminated for _, terminated in noted):
            rank_zero_info("Received SIGTERM. All ranks stop here.")
            self.received_sigterm = True
            raise as_for(SIGTERMException, self.trainer)
