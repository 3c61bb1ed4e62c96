"""Lets every rank learn of another's failure, even while it is blocked in a collective.

Twice a second, a thread on each rank reports to one on rank 0, and is told how the run stands. They talk
over gloo, where a dead process closes its connections at once. Under NCCL the main threads would wait for the
timeout.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_rec._common.ranks import Ranks
from lightning_rec._common.rendezvous import Position, Rendezvous
from lightning_rec.strategies.failures.deadlock import DeadlockDetector, call_into_torch

_INTERVAL = 0.5
_TO_FOLLOW = 2.0
"""Seconds after the first rank's exception within which the others' count as the same one."""
_TO_NOTICE = 3.0
"""Seconds that a rank of a broken run has to raise by itself."""
_TO_CLEAN_UP = 30.0
"""Seconds that it then has for its ``on_exception`` hooks."""


class _Report(NamedTuple):
    raised: bool
    left: bool
    cause: str
    position: Position
    call: str | None


class JobStatus(NamedTuple):
    all_raised: bool = False
    all_left: bool = False
    failure: str | None = None


class Heartbeat:
    """Lasts for one Trainer call. If some ranks fail and others do not, it ends the others' processes."""

    def __init__(self, ranks: Ranks, has_raised: Callable[[], bool], rendezvous: Rendezvous) -> None:
        self._rendezvous, self._deadlocks = rendezvous, DeadlockDetector()
        self._watched = threading.get_ident()
        self._ranks, self._has_raised = ranks, has_raised
        self._cause = "an exception, and is still in its on_exception hooks"
        self._first_failure: tuple[float, int] | None = None
        self._left, self._decided = threading.Event(), threading.Event()
        self.status = JobStatus()
        self._thread = threading.Thread(target=self._run, name="rec_sharded heartbeat", daemon=True)
        self._thread.start()
        # A thread that is still inside gloo when the interpreter ends aborts the process.
        atexit.register(self.leave)

    def all_raised(self, error: BaseException | None) -> bool:
        """Give this rank's exception, and wait to hear whether every other rank has one too."""
        if error is not None:
            self._cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            self._rendezvous.announce(error)
        self._decided.wait()
        return self.status.all_raised and self.status.failure is None

    def leave(self) -> None:
        """Returns when every rank has left, or the run is broken."""
        self._left.set()
        self._thread.join()
        atexit.unregister(self.leave)

    def _run(self) -> None:
        try:
            while not (self.status.all_left or self.status.failure):
                self._left.wait(_INTERVAL)
                where = self._rendezvous.position(), call_into_torch(self._watched, self._ranks.device)
                report = _Report(self._has_raised(), self._left.is_set(), self._cause, *where)
                self.status = self._collect(report) if self._ranks.rank == 0 else self._ask(report)
                if self.status.all_raised:
                    self._decided.set()
        finally:
            self._decided.set()
        if self.status.failure:
            print(f"[rank {self._ranks.rank}] The run is ending. {self.status.failure}", file=sys.stderr, flush=True)
            if not self._left.wait(_TO_NOTICE) and not (self._has_raised() and self._left.wait(_TO_CLEAN_UP)):
                # No exception can reach a thread that is blocked in a collective.
                os._exit(1)

    def _ask(self, report: _Report) -> JobStatus:
        self._send(report, 0)
        return self._receive(0) or JobStatus(failure=_lost(0))

    def _collect(self, own: _Report) -> JobStatus:
        others = range(1, self._ranks.size)
        status = self._judge([own, *map(self._receive, others)])
        for rank in others:
            self._send(status, rank)
        return status

    def _judge(self, reports: list[Any]) -> JobStatus:
        if None in reports:
            return JobStatus(failure=_lost(reports.index(None)))
        raised, all_left = [report.raised for report in reports], all(report.left for report in reports)
        if any(raised) and not all(raised):
            since, rank = self._first_failure = self._first_failure or (time.monotonic(), raised.index(True))
            if time.monotonic() - since > _TO_FOLLOW:
                return JobStatus(failure=f"Rank {rank} raised {reports[rank].cause}")
        deadlock = None if any(raised) else self._deadlocks.find([(r.position, r.call) for r in reports])
        return JobStatus(all(raised), all_left, deadlock)

    def _send(self, message: object, rank: int) -> None:
        # The next `_receive` from that rank reports it.
        with suppress(RuntimeError):
            dist.send_object_list([message], rank, self._ranks.control, torch.device("cpu"))

    def _receive(self, rank: int) -> Any:
        box = [None]
        with suppress(RuntimeError):
            dist.recv_object_list(box, rank, self._ranks.control, torch.device("cpu"))
        return box[0]


def _lost(rank: int) -> str:
    return (
        f"Rank {rank} is gone without an exception: it was killed, crashed or lost its connection. "
        "If it showed no cause, look in its host's log for the out-of-memory killer."
    )
