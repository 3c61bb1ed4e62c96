"""Prepares batch i+1 while step i computes.

    at the start of step i      i+1 is fetched, moved to the device, copied and checked; the ranks meet, and start to
                                exchange how many ids they will send
    after step i's lookup       the ids are sent, and travel while the dense layers and the optimizer run
    before step i's backward    tables on disk wait for their ids, and ask for the rows
    at the start of step i+1    the ids have arrived

On a GPU all of that runs on a stream of its own. Rows are read only in the step itself, so they are never stale.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from lightning_rec._common import devices
from lightning_rec._common.profiling import span
from lightning_rec._common.random_state import RandomState
from lightning_rec.strategies.lookup.dispatcher import Dispatcher
from lightning_rec.strategies.lookup.plan import PendingLookup
from lightning_rec.strategies.pipeline.batch_copy import copy_batch
from lightning_rec.strategies.pipeline.batch_parts import leaves
from lightning_rec.strategies.pipeline.guesses import Matcher
from lightning_rec.strategies.pipeline.prefetch import LookupTrace, LookupTracer, Prefetch
from lightning_rec.strategies.pipeline.transfer import Bounds, Transfer

_DRAWS = (
    "the training loader draws from a global random generator, so fetching ahead would change the random numbers. "
    "Load in worker processes, or give the dataset a generator of its own"
)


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
    last: bool
    goes_on: bool
    interrupted: bool


class InFlightBatch:
    """One batch on its way to its step. An error is kept until that step, where it would have come unpipelined."""

    status: BatchStatus

    def __init__(self) -> None:
        self.fetched: Fetched | None = None
        self.error: Exception | None = None
        self.tensors: list[Tensor] = []
        self.prefetch: Prefetch | None = None
        self.sent = False
        self.unread: list[PendingLookup] = []
        """Lookups whose rows the disk can be asked for, once their ids have been exchanged."""


class Pipeline:
    """Hands a fit its batches. Without ``look_ahead`` it does the same work at the start of each batch's own step."""

    def __init__(self, dispatcher: Dispatcher, look_ahead: bool) -> None:
        self._dispatcher, self._rendezvous, self._device = dispatcher, dispatcher.rendezvous, dispatcher.ranks.device
        self._runs_ahead = devices.runs_ahead(self._device)
        # One process on a CPU has no transfer and no exchange to overlap, only reading from a disk.
        self._look_ahead = look_ahead and (self._runs_ahead or dispatcher.ranks.size > 1 or dispatcher.on_disk)
        has_stream = self._look_ahead and self._device.type == "cuda"
        self._stream = torch.cuda.Stream(self._device, priority=-1) if has_stream else None
        self.faults = dispatcher.kernels.native.faults
        self._transfer, self._matcher = Transfer(), Matcher(self.faults)
        self._bounds: Bounds = {}
        self.prefetches = True
        """Joining lookups saves launches, which a replayed graph does not pay for."""
        self._transferred: torch.cuda.Event | None = None
        self._trace: LookupTrace | None = None
        self._tracer: LookupTracer | None = None
        self._current: InFlightBatch | None = None
        self._upcoming: InFlightBatch | None = None
        self._epoch_has_begun = self._warned = False

    def stop_looking_ahead(self, reason: str) -> None:
        if self._look_ahead:
            self._look_ahead = False
            rank_zero_info(f"The pipeline is off: {reason}.")

    def next(
        self, fetch: Callable[[], Fetched], interrupted: bool, more_steps: bool
    ) -> tuple[Fetched | None, BatchStatus]:
        """The batch of the step that starts now, or None if some rank has run out."""
        if self._tracer is not None:
            self._trace, self._tracer = self._tracer.trace(), None
        current, self._upcoming = self._upcoming, None
        if current is None:
            if self._stream is not None:
                # Transfer hooks may read what earlier work, such as loading a checkpoint, is still writing.
                self._stream.wait_stream(torch.cuda.current_stream())
            current = self._prepare(fetch, interrupted, ahead=False)
            self._send(current)
        elif current.prefetch is not None and not current.sent:
            self._rendezvous.meet("the start of a training step")
            self._send(current)
        self._hand_over(current)
        status = current.status
        if current.error is not None:
            raise current.error
        if status.failed:
            self._rendezvous.meet("a batch that another rank failed to load")
        if status.exhausted or status.last:
            if not self._warned and (status.goes_on or (status.exhausted and status.last)):
                self._warned = True
                warn_uneven()
        elif self._look_ahead and more_steps and self._trace is not None and not status.interrupted:
            self._upcoming = self._prepare(fetch, interrupted, ahead=True)
        self._current = current
        return None if status.exhausted else current.fetched, status

    @contextmanager
    def step(self) -> Iterator[None]:
        """Within this, the model's lookups use what was prepared for the current batch. The first step is traced."""
        current, self._current = self._current, None
        prefetch = None if current is None else current.prefetch
        prefetch = prefetch if prefetch is not None and prefetch.passed_its_checks() else None
        self._dispatcher.prefetched = prefetch
        if current is not None and current.fetched is not None and self._trace is None:
            self._dispatcher.prefetched = self._tracer = LookupTracer(
                self._dispatcher, dict(leaves(current.fetched.batch))
            )
        try:
            yield
        finally:
            self._dispatcher.prefetched = None
            if prefetch is not None:
                prefetch.close()

    def transfer(self, to_device: Callable[[], Any], unblocks: bool) -> Any:
        """For ``fetch`` to move its batch by. ``unblocks`` lets no copy wait."""
        if not self._runs_ahead:
            return to_device()
        batch, self._bounds = self._transfer.run(to_device, unblocks)
        return batch

    def send_ids(self) -> None:
        """Call right after the ranks have met, so that all start the exchange at one point."""
        if self._upcoming is not None:
            self._send(self._upcoming)

    def read_ahead(self) -> None:
        while self._upcoming is not None and self._upcoming.sent and self._upcoming.unread:
            self._upcoming.unread.pop(0).read_ahead()

    def end_epoch(self) -> None:
        """Drop the batch that was fetched ahead, if the epoch was cut short."""
        self._current = self._upcoming = None
        self._epoch_has_begun = False

    def _prepare(self, fetch: Callable[[], Fetched], interrupted: bool, ahead: bool) -> InFlightBatch:
        new = InFlightBatch()
        with self._aside(), span("fetch and check"):
            obstacle = self._fetch(new, fetch, ahead)
            fetched = new.fetched
            if fetched is not None:
                self._transfer.note(fetched.batch, self._bounds)
            if fetched is not None and self._trace and self.prefetches:
                with suppress(Exception):
                    batch = dict(leaves(fetched.batch))
                    new.prefetch = Prefetch(self._dispatcher, self._trace, batch, self._matcher, self.send_ids)
        last, failed = fetched is not None and fetched.last, new.error is not None
        own = BatchStatus(failed, fetched is None and not failed, last, fetched is not None and not last, interrupted)
        tag = None if new.prefetch is None else new.prefetch.tag
        everyones = self._rendezvous.gather("the start of a training step", lambda: (own, tag, obstacle))
        new.status = BatchStatus(*map(any, zip(*(status for status, _, _ in everyones), strict=True)))
        for _, other_tag, obstacle in everyones:
            if other_tag != tag:
                new.prefetch = None
            if obstacle is not None:
                self.stop_looking_ahead(obstacle)
        if new.prefetch is not None:
            with self._aside():
                for lookup in new.prefetch.lookups:
                    lookup.start()
                    if ahead and lookup.plan.on_disk and lookup.plan.exchanges:
                        new.unread.append(lookup)
                    elif ahead and lookup.plan.on_disk:
                        lookup.read_ahead()
        return new

    def _fetch(self, new: InFlightBatch, fetch: Callable[[], Fetched], ahead: bool) -> str | None:
        """Returns why no further batch may be fetched before this one's step, if there is a reason."""
        if self._transferred is not None and not self._transferred.query():
            # The loader may be about to refill the pinned memory that this reads.
            self._transferred.synchronize()
        # A sampler draws its seed for an epoch's first batch, which is never fetched ahead.
        before = RandomState(self._device) if self._look_ahead and self._epoch_has_begun else None
        self._epoch_has_begun = True
        try:
            new.fetched = fetch()
        except StopIteration:
            pass
        except Exception as error:
            new.error = error
        if self._runs_ahead:
            self._transferred = devices.mark(self._device)
        if before is not None and not before.matches(RandomState(self._device)):
            return f"{_DRAWS}. It first did so for a batch that had been fetched ahead" if ahead else _DRAWS
        if self._look_ahead and new.fetched is not None:
            try:
                batch, new.tensors = copy_batch(new.fetched.batch)
            except TypeError as error:
                return f"a batch must be copied before the next is fetched, and {error}"
            new.fetched = new.fetched._replace(batch=batch)
        return None

    def _send(self, batch: InFlightBatch) -> None:
        if batch.prefetch is not None and not batch.sent:
            batch.sent = True
            with torch.inference_mode(False), self._aside():
                for lookup in batch.prefetch.lookups:
                    lookup.send()

    def _hand_over(self, current: InFlightBatch) -> None:
        with self._aside():
            lookups = [] if current.prefetch is None else current.prefetch.lookups
            holders = [holder for lookup in lookups for holder in lookup.receive()]
        if self._stream is None:
            return
        main = torch.cuda.current_stream()
        main.wait_stream(self._stream)
        if not self._look_ahead:
            # Nothing is allocated on that stream again, so none of its memory is reused too early.
            self._stream = None
            return
        guesses = [] if current.prefetch is None else current.prefetch.tensors()
        for holder in (*holders, *guesses, *(tensor for tensor in current.tensors if tensor.is_cuda)):
            holder.record_stream(main)
        if current.fetched is not None and hasattr(type(current.fetched.batch), "record_stream"):
            current.fetched.batch.record_stream(main)

    def _aside(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)


def warn_uneven() -> None:
    rank_zero_warn(
        "The ranks have different numbers of training batches. All of them end the epoch when the first runs out, "
        "and the others' remaining batches are left out. Give every rank the same number to use them all."
    )
