"""Prepares batch i+1 while step i computes.

    at the start of step i      i+1 is fetched, copied to the device and checked; the ranks start a vote on it
    after step i's lookup       the vote is in; the ranks exchange how many ids they will send
    before step i's backward    the ids are sent, and travel while backward and the optimizer run
    at the start of step i+1    the ids have arrived

On a GPU all of that runs on a stream of its own. Rows are read only in the step itself, so they are never stale.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.profiler import record_function

from lightning_rec.strategies.lookup.dispatcher import OUT_OF_STEP, Dispatcher
from lightning_rec.strategies.pipeline.batch_parts import Leaf, Path, leaves
from lightning_rec.strategies.pipeline.prefetch import LookupTrace, LookupTracer, Prefetch

_NEXT_BATCH = -1


class Fetched(NamedTuple):
    """A batch, on the device."""

    batch: Any
    last: bool
    loader_state: Any = None
    """The loaders' state when this was the newest batch that they had given."""


class BatchStatus(NamedTuple):
    """What holds on any rank."""

    failed: bool
    exhausted: bool
    elsewhere: bool
    """Always true here. It sits where a lookup's vote expects it, to tell a rank that is out of step."""
    last: bool
    reshaped: bool
    interrupted: bool
    goes_on: bool


class InFlightBatch:
    """One batch on its way to its step. An error is kept until that step, where it would have come unpipelined."""

    def __init__(
        self, dispatcher: Dispatcher, trace: LookupTrace, fetch: Callable[[], Fetched], interrupted: bool
    ) -> None:
        self.fetched: Fetched | None = None
        self.error: Exception | None = None
        self.prefetch: Prefetch | None = None
        self.leaves: dict[Path, Leaf] = {}
        try:
            self.fetched = fetch()
            self.leaves = dict(leaves(self.fetched.batch))
            self.prefetch = Prefetch(dispatcher, trace, self.leaves)
        except StopIteration:
            pass
        except Exception as error:
            self.error = error
        fetched, complete = self.fetched, self.prefetch is not None and self.prefetch.complete
        last = fetched is not None and fetched.last
        own = BatchStatus(
            self.error is not None, fetched is None, True, last, not complete, interrupted, bool(fetched) and not last
        )
        self._all_reduce = dispatcher.ranks.vote(_NEXT_BATCH, *own)
        self.moves = self._exchange()

    def _exchange(self) -> Iterator[None]:
        if not self._all_reduce.unanimous():
            raise RuntimeError(OUT_OF_STEP)
        self.status = BatchStatus(*self._all_reduce.flags())
        if self.prefetch is None or self.status.reshaped or self.status.failed:
            self.prefetch = None
            return
        with record_function("rec_sharded: exchange sizes"):
            for request in self.prefetch.requests:
                request.start()
        yield
        with record_function("rec_sharded: exchange ids"):
            for request in self.prefetch.requests:
                request.send()


class Pipeline:
    """Hands a fit its batches. Without ``look_ahead`` it does the same work at the start of each batch's own step."""

    def __init__(self, dispatcher: Dispatcher, look_ahead: bool) -> None:
        self._dispatcher, self._ranks, self._look_ahead = dispatcher, dispatcher.ranks, look_ahead
        device = dispatcher.ranks.device
        self._stream = torch.cuda.Stream(device, priority=-1) if look_ahead and device.type == "cuda" else None
        self._trace: LookupTrace | None = None
        self._tracer: LookupTracer | None = None
        self._step_draws = False
        self._current: InFlightBatch | None = None
        self._upcoming: InFlightBatch | None = None
        self._warned = False

    def next(
        self, fetch: Callable[[], Fetched], interrupted: bool, more_steps: bool
    ) -> tuple[Fetched | None, BatchStatus]:
        """The batch of the step that starts now, or None if some rank has run out."""
        current, self._upcoming = self._upcoming or self._prepare_now(fetch, interrupted), None
        self._hand_over(current)
        status = current.status
        if status.failed:
            self._ranks.raise_together(current.error)
        if status.exhausted or status.last:
            if not self._warned and (status.goes_on or (status.exhausted and status.last)):
                self._warned = True
                warn_uneven()
        elif self._look_ahead and more_steps and self._trace is not None and not status.interrupted:
            with self._aside(), record_function("rec_sharded: fetch and check"):
                self._upcoming = InFlightBatch(self._dispatcher, self._trace, fetch, interrupted)
        self._current = current
        return None if status.exhausted else current.fetched, status

    @contextmanager
    def step(self) -> Iterator[None]:
        """Within this, the model's lookups use what was prepared for the current batch. The first step is watched."""
        current, self._current = self._current, None
        learning = current is not None and self._trace is None
        if current is not None and learning:
            self._dispatcher.prefetched = self._tracer = LookupTracer(self._dispatcher, current.leaves)
            random_state = torch.get_rng_state()
        elif current is not None and current.prefetch is not None:
            self._dispatcher.prefetched, current.prefetch.after_lookup = (current.prefetch, self._exchange_sizes)
        try:
            yield
        finally:
            self._dispatcher.prefetched = None
        if learning:
            self._step_draws = not torch.equal(random_state, torch.get_rng_state())
        self.send_ids()

    def send_ids(self) -> None:
        if self._upcoming is not None:
            with self._aside():
                for _ in self._upcoming.moves:
                    pass

    def end_epoch(self) -> None:
        """Drop the batch that was fetched ahead, if the epoch was cut short."""
        self._current = self._upcoming = None

    def _exchange_sizes(self) -> None:
        if self._upcoming is not None and not hasattr(self._upcoming, "status"):
            with self._aside():
                next(self._upcoming.moves, None)

    def _prepare_now(self, fetch: Callable[[], Fetched], interrupted: bool) -> InFlightBatch:
        tracer, self._tracer = self._tracer, None
        if tracer is not None:
            self._trace = tracer.trace()
        if self._stream is not None:
            # Transfer hooks may read what earlier work, such as loading a checkpoint, is still writing.
            self._stream.wait_stream(torch.cuda.current_stream())
        with self._aside(), record_function("rec_sharded: fetch and check"):
            random_state = torch.get_rng_state()
            upcoming = InFlightBatch(self._dispatcher, self._trace or [], fetch, interrupted)
        if tracer is None or not self._look_ahead:
            return upcoming
        if any(self._ranks.gather(self._step_draws and not torch.equal(random_state, torch.get_rng_state()))):
            self._look_ahead = False
            rank_zero_info(
                "The pipeline is off: the training loader and the step both draw from torch's global generator, so "
                "fetching ahead would change the random numbers. Load in worker processes, or give the dataset its own "
                "torch.Generator."
            )
        return upcoming

    def _hand_over(self, current: InFlightBatch) -> None:
        with self._aside():
            for _ in current.moves:
                pass
            requests = current.prefetch.requests if current.prefetch else []
            holders = [holder for request in requests for holder in request.receive()]
        if self._stream is not None:
            main = torch.cuda.current_stream()
            main.wait_stream(self._stream)
            on_device = [leaf for leaf in current.leaves.values() if _device(leaf).type == "cuda"]
            for holder in (*holders, *on_device):
                holder.record_stream(main)

    def _aside(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)


def warn_uneven() -> None:
    rank_zero_warn(
        "The ranks have different numbers of training batches. All of them end the epoch when the first runs out, "
        "and the others' remaining batches are left out. Give every rank the same number to use them all."
    )


def _device(leaf: Leaf) -> torch.device:
    device: torch.device = leaf.device if isinstance(leaf, torch.Tensor) else leaf.device()
    return device
