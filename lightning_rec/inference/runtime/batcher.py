"""Collects the requests of concurrent callers into batches, on one thread."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from lightning_rec.inference.runtime import forks
from lightning_rec.inference.runtime.merging import Load

Run = Callable[[Sequence[Any]], list[Any]]
Finish = Callable[[Any], Any]
CLOSED = "The predictor is closed and accepts no more requests."
_NOTHING = Load(0, 0, 0)


class _Waiting(NamedTuple):
    request: Any
    load: Load
    finish: Finish | None
    deadline: float
    future: Future[Any]


class Batcher:
    """A batch starts when it is full, or when its oldest request has waited ``max_wait`` seconds."""

    def __init__(self, run: Run, limit: Load, max_wait: float, max_queue: int) -> None:
        self._run: Run | None = run
        self.limit, self._max_wait, self._max_queue = limit, max_wait, max_queue
        self.restart()
        forks.restartable.add(self)

    def restart(self) -> None:
        self._waiting: deque[_Waiting] = deque()
        self._load = _NOTHING
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def submit(self, request: Any, load: Load, finish: Finish | None = None) -> Future[Any]:
        """``load`` must be within the limit. ``finish`` turns the request's result into the future's."""
        waiting = _Waiting(request, load, finish, time.monotonic() + self._max_wait, Future())
        with self._changed:
            if self._run is None:
                raise RuntimeError(CLOSED)
            if len(self._waiting) >= self._max_queue:
                raise queue.Full(
                    f"{self._max_queue} requests are already waiting. Try again later, or raise max_queue."
                )
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(
                    target=self._serve, args=(self._run,), name="lightning-rec batcher", daemon=True
                )
                self._thread.start()
            self._waiting.append(waiting)
            self._load = self._load.plus(load)
            # Any other arrival changes nothing for the thread, and waking it costs the callers the GIL.
            if len(self._waiting) == 1 or self._is_full():
                self._changed.notify_all()
        return waiting.future

    def close(self) -> None:
        """Accept nothing more, and return once all that was accepted is done. Then nothing here holds the model."""
        with self._changed:
            self._run = None
            self._changed.notify_all()
        # A future's callback runs on the thread itself.
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _is_full(self) -> bool:
        return len(self._waiting) >= self._max_queue or not self._load.plus(Load(1, 0, 1)).within(self.limit)

    def _serve(self, run: Run) -> None:
        while batch := self._next_batch():
            wanted = [waiting for waiting in batch if waiting.future.set_running_or_notify_cancel()]
            with forks.between_forks:
                results = run([waiting.request for waiting in wanted])
            for waiting, result in zip(wanted, results, strict=True):
                if isinstance(result, Exception):
                    waiting.future.set_exception(result)
                else:
                    waiting.future.set_result(waiting.finish(result) if waiting.finish else result)

    def _next_batch(self) -> list[_Waiting]:
        """Empty once the batcher is closed and drained."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._run is None)
            if self._waiting:
                patience = self._waiting[0].deadline - time.monotonic()
                self._changed.wait_for(lambda: self._is_full() or self._run is None, patience)
            batch, taken = [], _NOTHING
            while self._waiting and (more := taken.plus(self._waiting[0].load)).within(self.limit):
                batch.append(self._waiting.popleft())
                taken = more
            self._load = Load(*(waiting - gone for waiting, gone in zip(self._load, taken, strict=True)))
            return batch
