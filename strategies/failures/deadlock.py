"""Finds ranks that wait for each other in different collectives."""

import atexit
import json
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import torch
import torch.distributed as dist

from lightning_rec._common.ranks import Ranks
from lightning_rec._common.rendezvous import Position, Rendezvous, out_of_step

_TO_BE_SURE = 5.0
_TORCH = str(Path(torch.__file__).parent)


def call_into_torch(thread: int, device: torch.device) -> str | None:
    """The user's or Lightning's line that has that thread in torch, where it may be blocked in a collective."""
    top = frame = sys._current_frames().get(thread)
    while frame is not None and frame.f_code.co_filename.startswith(_TORCH):
        frame = frame.f_back
    # Under NCCL a thread blocks later, in whatever first reads a tensor.
    if frame is None or (frame is top and device.type == "cpu"):
        return None
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class DeadlockDetector:
    """One rank waits in a round. Another stands in a collective that the first has not begun."""

    def __init__(self) -> None:
        self._suspected: tuple[object, float] = None, 0.0

    def find(self, ranks: Sequence[tuple[Position, str | None]]) -> str | None:
        waiting = max((position for position, _ in ranks if position.waiting_at), default=None)
        blocked = [
            (rank, position, call)
            for rank, (position, call) in enumerate(ranks)
            if waiting and call and position.rounds < waiting.rounds and position.collectives > waiting.collectives
        ]
        if blocked != self._suspected[0]:
            self._suspected = blocked, time.monotonic()
        if not blocked or time.monotonic() - self._suspected[1] < _TO_BE_SURE:
            return None
        places = [position.waiting_at or (f"a collective under {call}" if call else "work") for position, call in ranks]
        return (
            f"{out_of_step(places)} A sharded table can be read by some ranks alone, but not while the others are in a "
            "collective of DDP's or the user's. If a layer is unused on some ranks, set find_unused_parameters=True."
        )


class Lookout:
    """Does the same between Trainer calls, when a model is still sharded but ranks may end as they like.

    A thread leaves a note in the job's store whenever its rank seems blocked, and a rank that waits reads the notes.
    """

    def __init__(self, rendezvous: Rendezvous, ranks: Ranks) -> None:
        assert dist.group.WORLD is not None
        self._rendezvous, self._ranks, self._detector = rendezvous, ranks, DeadlockDetector()
        self._store = dist.PrefixStore("lightning_rec lookout", dist.group.WORLD.get_group_store())
        self._watched, self._ended = threading.get_ident(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="rec_sharded lookout", daemon=True)
        self._thread.start()
        atexit.register(self._end)

    def _end(self) -> None:
        """A rank that ends first goes on serving, since a script may leave it to rank 0 to save or read the tables."""
        if dist.is_initialized() and not hasattr(sys, "last_value"):
            with suppress(Exception):
                self._rendezvous.meet("the end of the program")
        self._ended.set()
        self._thread.join()

    @staticmethod
    @lru_cache(maxsize=1)
    def of(rendezvous: Rendezvous, ranks: Ranks) -> "Lookout":
        return Lookout(rendezvous, ranks)

    def find(self) -> str | None:
        notes: list[tuple[Position, str | None]] = [(Position(0, None, 0), None)] * self._ranks.size
        for rank in range(self._ranks.size):
            if self._store.check([str(rank)]):
                position, call = json.loads(self._store.get(str(rank)))
                notes[rank] = Position(*position), call
        notes[self._ranks.rank] = self._rendezvous.position(), None
        return self._detector.find(notes)

    def _run(self) -> None:
        before = noted = None
        # The store ends with rank 0.
        with suppress(RuntimeError):
            while not self._ended.wait(1.0) and dist.is_initialized():
                position = self._rendezvous.position()
                now = position, call_into_torch(self._watched, self._ranks.device)
                blocked = now == before and now[1] and position.collectives and not self._rendezvous.under_trainer
                if (note := now if blocked else None) != noted:
                    self._store.set(str(self._ranks.rank), json.dumps(note or (position, None)))
                before, noted = now, note
