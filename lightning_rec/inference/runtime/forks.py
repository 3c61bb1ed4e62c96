"""Makes it safe to fork a process that is serving, as servers do to start their workers."""

import ctypes
import os
import threading
import weakref
from typing import Protocol

import torch

# A fork goes ahead after this many seconds, as it may come from within a call.
_PATIENCE = 5.0
_OMP_PAUSE_SOFT = 1


class Restartable(Protocol):
    def restart(self) -> None:
        """Forget the locks, threads and work of the parent process."""


restartable: weakref.WeakSet[Restartable] = weakref.WeakSet()


class _Gate:
    """A fork waits for the calls inside this to end. A lock that a kernel held would stay locked in the child."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._changed = threading.Condition()
        self._calls: set[int] = set()
        self._forks = 0

    def __enter__(self) -> None:
        with self._changed:
            while self._forks:
                self._changed.wait()
            self._calls.add(threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._calls.discard(threading.get_ident())
            if self._forks:
                self._changed.notify_all()

    def shut(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: not self._calls, _PATIENCE)

    def reopen(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


def _prepare() -> None:
    between_forks.shut()
    # The child would wait for ever on this thread's OpenMP workers, which it does not inherit. They restart on demand.
    if restartable and _pause_openmp:
        _pause_openmp(_OMP_PAUSE_SOFT)


def _restart_all() -> None:
    for part in [between_forks, *restartable]:
        part.restart()


between_forks = _Gate()
_pause_openmp = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
os.register_at_fork(before=_prepare, after_in_parent=between_forks.reopen, after_in_child=_restart_all)
