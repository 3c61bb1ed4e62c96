"""What the strategy does about a run that fails on some ranks, or on all."""

import sys
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache
from typing import cast

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_rec._common.ranks import Ranks
from lightning_rec._common.rendezvous import Rendezvous
from lightning_rec.strategies.failures.deadlock import Lookout
from lightning_rec.strategies.failures.heartbeat import Heartbeat


@lru_cache(maxsize=1)
def _side_group(world: object, timeout: timedelta | None) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))


class Watchdog:
    """Watches the other ranks during each Trainer call, and keeps ``on_exception`` hooks from hanging."""

    _trainer: Trainer
    _rendezvous: Rendezvous

    def __init__(self) -> None:
        self.ranks = Ranks(torch.device("cpu"))
        """On a group that no step uses, so an exception never leaves half of an exchange on it."""
        self._heartbeat: Heartbeat | None = None
        self._exception_handled = False

    def start(self, trainer: Trainer, ranks: Ranks, timeout: timedelta | None) -> None:
        self._trainer, self.ranks = trainer, ranks
        if ranks.size > 1:
            self.ranks = replace(ranks, control=_side_group(dist.group.WORLD, timeout))
            self._rendezvous = Rendezvous.of(ranks)
            heartbeat = self._heartbeat = Heartbeat(self.ranks, lambda: trainer.interrupted, self._rendezvous)
            self._rendezvous.failure, self._rendezvous.under_trainer = lambda: heartbeat.status.failure, True

    def stop(self) -> None:
        """Returns when every rank has stopped, or the run has failed. What is known of a failure is kept."""
        if self._heartbeat is not None:
            self._heartbeat.leave()
            self._rendezvous.under_trainer = False
            if self._heartbeat.status.failure is None:
                self._rendezvous.failure = Lookout.of(self._rendezvous, self.ranks).find

    def reset(self) -> None:
        self.stop()
        self._heartbeat, self._exception_handled = None, False

    @property
    def in_exception_hooks(self) -> bool:
        return self._heartbeat is not None and not self._exception_handled and self._trainer.interrupted

    def all_ranks_are_here(self) -> bool:
        if self._heartbeat is None:
            return True
        if self.in_exception_hooks:
            return self._heartbeat.all_raised(sys.exception())
        return self._heartbeat.status.failure is None

    def gather_if_all_here(self, flag: bool) -> list[bool]:
        """A collective for ``on_exception`` hooks, which other ranks may never reach. Then a rank hears itself."""
        return self.ranks.gather(flag) if self.all_ranks_are_here() else [flag]

    def on_exception(self, exception: BaseException) -> None:
        """If another rank failed first, say so in this one's exception."""
        self._exception_handled = True
        if self._heartbeat is not None and not self._heartbeat.all_raised(exception):
            failure = self._heartbeat.status.failure
            if failure and failure not in str(exception) and not failure.startswith(f"Rank {self.ranks.rank} "):
                exception.add_note(failure)
