"""The strategy's hooks for a run that fails on some ranks, or on all."""

import sys
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache
from typing import Any, cast

import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from typing_extensions import override

from lightning_rec._common.ranks import Ranks
from lightning_rec._compat import lightning as _lightning
from lightning_rec.strategies.failures.restarts import fresh_store
from lightning_rec.strategies.failures.watchdog import Watchdog


@lru_cache(maxsize=1)
def _side_group(world: object, timeout: timedelta | None) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))


class WatchedStrategy(DDPStrategy):
    """Watches the other ranks during each Trainer call, and keeps ``on_exception`` hooks from hanging."""

    _ranks: Ranks
    _side: Ranks
    """The same ranks on a group that no step uses, so an exception never leaves half of an exchange on it."""
    _watchdog: Watchdog | None = None
    _exception_handled = False

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @override
    def setup_distributed(self) -> None:
        assert self.cluster_environment is not None
        timeout = _lightning.process_group_timeout(self) or dist.default_pg_timeout
        store = None if dist.is_initialized() else fresh_store(self.cluster_environment, timeout)
        super().setup_distributed()
        # From here on, the process group keeps the store's server alive.
        del store

    @override
    def setup_environment(self) -> None:
        self._leave_watchdog()
        self._watchdog, self._exception_handled = None, False
        super().setup_environment()
        if self.world_size > 1:
            trainer = self._module.trainer
            group = _side_group(dist.group.WORLD, _lightning.process_group_timeout(self))
            self._side = replace(self._ranks, control=group)
            self._watchdog = Watchdog(self._side, lambda: trainer.interrupted)

    @property
    def _in_exception_hooks(self) -> bool:
        return self._watchdog is not None and not self._exception_handled and self._module.trainer.interrupted

    def _all_ranks_are_here(self) -> bool:
        if self._watchdog is None:
            return True
        if self._in_exception_hooks:
            return self._watchdog.all_raised(sys.exception())
        return self._watchdog.status.failure is None

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self._in_exception_hooks:
            super().barrier(*args, **kwargs)
        elif self._all_ranks_are_here():
            self._side.gather(None)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if not self._in_exception_hooks:
            return super().reduce_boolean_decision(decision, all)
        decisions = self._side.gather(decision) if self._all_ranks_are_here() else [decision]
        return min(decisions) if all else max(decisions)

    @override
    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self._exception_handled = True
        if self._watchdog is not None and not self._watchdog.all_raised(exception):
            failure = self._watchdog.status.failure
            if failure and not failure.startswith(f"Rank {self.global_rank} "):
                exception.add_note(failure)

    @override
    def teardown(self) -> None:
        try:
            super().teardown()
        finally:
            self._leave_watchdog()

    def _leave_watchdog(self) -> None:
        if self._watchdog is not None:
            self._watchdog.leave()
