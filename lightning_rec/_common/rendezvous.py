"""Where the ranks tell each other what they are about to do, before any of them starts a collective.

In a round, every rank sends every other one small status over gloo, so no round waits for a GPU. A rank either
*meets* the others at a place that all must reach, or *asks* for work that needs them, such as a lookup. Ranks that wait
serve those that ask, which lets ranks make different lookups. Ranks that wait at different places raise.
"""

import builtins
import struct
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple, Protocol, TypeVar, cast
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist

from lightning_rec._common.ranks import Ranks, digest
from lightning_rec._compat.torch import backward_pass, collectives_started

T = TypeVar("T")

_MEETS, _ASKS, _FAILED = range(3)
_STATUS = struct.Struct("qq1008s")
_POLL = timedelta(seconds=0.25)


class Server(Protocol):
    def serve(self, job: Any) -> None:
        """Take part, with no input of this rank's own, in a job that another rank asked for."""

    def state(self) -> Hashable:
        """What must be the same on all ranks for one to serve another."""


class Request(NamedTuple):
    server: int
    job: Hashable
    """In terms that another rank understands."""
    what: str
    """For people, such as "a lookup in 'users'"."""
    tag: int
    """Equal for equal jobs."""


class Position(NamedTuple):
    """How far a rank has come. The watchdog tells a deadlock from these."""

    rounds: int
    waiting_at: str | None
    collectives: int
    """Started on the default group since the last round: DDP's, Lightning's and the user's."""


class _Status(NamedTuple):
    kind: int
    tag: int
    text: bytes


class Rendezvous:
    """Every method but `announce` and `position` is collective, and costs nothing on one rank."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.failure: Callable[[], str | None] = lambda: None
        """Asked while this rank waits: why it would wait in vain."""
        self.under_trainer = False
        self._servers = WeakValueDictionary[int, Server]()
        self._server_numbers = count()
        self._rounds = self._collectives = 0
        self._waiting_at: str | None = None
        self._error_is_known = False

    @staticmethod
    def of(ranks: Ranks) -> "Rendezvous":
        """The one that all models on these ranks share, since a step may call a model from an earlier run."""
        return Rendezvous(ranks) if ranks.size == 1 else _shared(ranks)

    def register(self, server: Server) -> int:
        number = next(self._server_numbers)
        self._servers[number] = server
        return number

    def meet(self, place: str) -> None:
        """Wait for all ranks at this place."""
        if self._ranks.size > 1:
            self._arrive(place, lambda: 0)

    def gather(self, place: str, value: Callable[[], T]) -> list[T]:
        """Meet, and return each rank's value, as of when all were there. Equal ones take no second message."""
        if self._ranks.size == 1:
            return [value()]
        values: list[T] = []

        def tag() -> int:
            values[:] = [value()]
            return digest(values[0])

        tags = {status.tag for status in self._arrive(place, tag)}
        return values * self._ranks.size if len(tags) == 1 else self._ranks.gather(values[0])

    def ask(self, request: Request, run: Callable[[], T], if_all_ask: Callable[[], T] | None = None) -> T:
        """Call ``run`` while every other rank runs the same job, as its own or to serve this one."""
        if self._ranks.size == 1:
            return (if_all_ask or run)()
        statuses = self._round(_ASKS, request.tag, request.what)
        if all(status[:2] == (_ASKS, request.tag) for status in statuses):
            return (if_all_ask or run)()
        (result,) = self._take_turns(request, run)
        return result

    def announce(self, error: BaseException, again: bool = False) -> None:
        """Make the others raise this error at their next round. Does not wait, since they may never get there."""
        if self._ranks.size > 1 and (again or not self._error_is_known):
            self._error_is_known = True
            # An error's own class may not exist on another rank, or take a message as its one argument.
            kind = next(c for c in type(error).__mro__ if c.__module__ == "builtins" and "Unicode" not in c.__name__)
            self._send(_FAILED, 0, f"{kind.__name__} {type(error).__name__}: {error}")

    def position(self) -> Position:
        return Position(self._rounds, self._waiting_at, _collectives() - self._collectives)

    def _arrive(self, place: str, tag: Callable[[], int]) -> list[_Status]:
        statuses = self._round(_MEETS, tag(), place)
        while any(status.kind == _ASKS for status in statuses):
            self._take_turns(None, lambda: None)
            statuses = self._round(_MEETS, tag(), place)
        if len({status.text for status in statuses}) > 1:
            self._error_is_known = True
            raise RuntimeError(out_of_step([_text(status) for status in statuses]))
        return statuses

    def _take_turns(self, own: Request | None, run: Callable[[], T]) -> list[T]:
        everyones = self._ranks.gather((own, {number: server.state() for number, server in self._servers.items()}))
        requests = {(request.server, request.job): request for request, _ in everyones if request is not None}
        for request in requests.values():
            if len({states.get(request.server) for _, states in everyones}) > 1:
                self._error_is_known = True
                raise RuntimeError(
                    f"The ranks are out of step: some asked for {request.what}, whose weights they have changed in "
                    "different ways. Make the same calls and the same changes on every rank."
                )
        results = []
        for server, job in requests:
            if own is not None and (server, job) == own[:2]:
                results.append(run())
            else:
                self._servers[server].serve(job)
        return results

    def _send(self, kind: int, tag: int, text: str) -> tuple[dist.Work, bytearray]:
        leaving = bytearray(_STATUS.pack(kind, tag, text.encode(errors="replace"))) * self._ranks.size
        arriving = bytearray(len(leaving))
        # One hop, where an all-reduce over gloo goes twice round the ring.
        output, input = (torch.frombuffer(buffer, dtype=torch.uint8) for buffer in (arriving, leaving))
        self._rounds += 1
        return cast(
            dist.Work, dist.all_to_all_single(output, input, group=self._ranks.control, async_op=True)
        ), arriving

    def _round(self, kind: int, tag: int, text: str) -> list[_Status]:
        self._error_is_known = False
        work, arriving = self._send(kind, tag, text)
        self._waiting_at, self._error_is_known = text, True
        try:
            self._wait(work, text)
        finally:
            self._waiting_at = None
        # Within backward, DDP's buckets may still be on their way.
        if backward_pass() < 0:
            self._collectives = _collectives()
        statuses = list(map(_Status._make, _STATUS.iter_unpack(arriving)))
        for rank, status in enumerate(statuses):
            if status.kind == _FAILED:
                name, _, cause = _text(status).partition(" ")
                error = getattr(builtins, name)
                plain = issubclass(error, Exception) and not issubclass(error, StopIteration | BaseExceptionGroup)
                raise (error if plain else RuntimeError)(f"Rank {rank} raised {cause}")
        self._error_is_known = False
        return statuses

    def _wait(self, work: dist.Work, place: str) -> None:
        while True:
            try:
                # The time limit only interrupts the wait, and leaves the round running.
                work.wait(_POLL)
                return
            except RuntimeError as error:
                if failure := self.failure():
                    raise RuntimeError(failure) from None
                if work.is_completed() and not _has_succeeded(work):
                    raise RuntimeError(
                        f"This rank waited at {place}, which needs every rank, but one is gone."
                    ) from error


def _has_succeeded(work: dist.Work) -> bool:
    try:
        return bool(work.wait())
    except RuntimeError:
        return False


@lru_cache(maxsize=1)
def _shared(ranks: Ranks) -> Rendezvous:
    return Rendezvous(ranks)


def _collectives() -> int:
    return collectives_started(dist.group.WORLD) if dist.is_initialized() else 0


def _text(status: _Status) -> str:
    return status.text.rstrip(b"\0").decode(errors="ignore")


def out_of_step(places: Sequence[str]) -> str:
    """The error for ranks that are at these places."""
    first_at = {place: places.index(place) for place in places}
    differences = ", but ".join(f"rank {rank} is at {place}" for place, rank in first_at.items())
    return (
        f"The ranks are out of step: {differences}. "
        "Every rank must take the same training steps, backward passes, optimizer steps and collectives, in one order."
    )
