"""Collects the requests of concurrent callers into batches, on one thread."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Waiting:
    request: Any
    samples: int
    deadline: float
    future: Future[Any]


class Batcher:
    """A batch starts when it is full, or when its oldest request has waited ``max_wait`` seconds."""

    def __init__(
        self, run: Callable[[Sequence[Any]], list[Any]], max_samples: int, max_wait: float, max_queue: int
    ) -> None:
        self._run = run
        self._max_samples, self._max_wait, self._max_queue = max_samples, max_wait, max_queue
        self._waiting: deque[_Waiting] = deque()
        self._samples = 0
        self._changed = threading.Condition()
        self._closed = False
        self._thread: threading.Thread | None = None

    def submit(self, request: Any, samples: int) -> Future[Any]:
        waiting = _Waiting(request, samples, time.monotonic() + self._max_wait, Future())
        with self._changed:
            if self._closed:
                raise RuntimeError("The predictor is closed and accepts no more requests.")
            if len(self._waiting) >= self._max_queue:
                raise queue.Full(
                    f"{self._max_queue} requests are already waiting. Try again later, or raise max_queue."
                )
            # A forked process, such as a server's worker, inherits no running thread.
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._serve, name="lightning-rec batcher", daemon=True)
                self._thread.start()
            self._waiting.append(waiting)
            self._samples += samples
            # Any other arrival changes nothing for the thread, and waking it costs the callers the GIL.
            if len(self._waiting) == 1 or self._is_full():
                self._changed.notify_all()
        return waiting.future

    def close(self) -> None:
        """Accept nothing more, and return once all that was accepted is done."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        # A future's callback runs on the thread itself.
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _is_full(self) -> bool:
        return self._samples >= self._max_samples or len(self._waiting) >= self._max_queue

    def _serve(self) -> None:
        while batch := self._next_batch():
            wanted = [waiting for waiting in batch if waiting.future.set_running_or_notify_cancel()]
            for waiting, result in zip(wanted, self._run([waiting.request for waiting in wanted]), strict=True):
                if isinstance(result, Exception):
                    waiting.future.set_exception(result)
                else:
                    waiting.future.set_result(result)

    def _next_batch(self) -> list[_Waiting]:
        """Empty once the batcher is closed and drained."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if self._waiting:
                patience = self._waiting[0].deadline - time.monotonic()
                self._changed.wait_for(lambda: self._is_full() or self._closed, patience)
            batch: list[_Waiting] = []
            room = self._max_samples
            while self._waiting and self._waiting[0].samples <= room:
                batch.append(self._waiting.popleft())
                room -= batch[-1].samples
            self._samples -= self._max_samples - room
            return batch
