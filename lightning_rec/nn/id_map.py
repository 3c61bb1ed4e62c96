"""Gives raw ids their rows.

Every rank has the whole map, and shows it the unknown ids of all ranks. It takes them in the order of their values. So
the rows, and who gets in when the table is full, follow from the global batches alone, and the table behind the map is
an ordinary one to shard, save and export.

On a GPU no size is known to the host, so everything here keeps the length of the batch, and works with masks.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_rec.nn import stripes
from lightning_rec.tbe import host
from lightning_rec.tbe.hash_index import HashIndex

_LAST = 2**63 - 1


class _Register:
    """Ids in the order of their arrival, with an index. The last element takes the writes that are masked out."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.index = capacity, HashIndex(capacity)
        self.ids = host.empty([capacity + 1], torch.int64)
        self.used = torch.zeros((), dtype=torch.int64, device="cpu")

    def move(self, device: torch.device) -> None:
        self.index.buckets = self.index.buckets.to(device)
        vars(self).update({name: t.to(device) for name, t in vars(self).items() if isinstance(t, Tensor)})

    def append(self, ids: Tensor, wanted: Tensor) -> Tensor:
        """Each id's place, or ``capacity`` if it was not wanted or found no room. The index is left to the caller."""
        places = (wanted.cumsum(0) + (self.used - 1)).clamp_(max=self.capacity).where(wanted, self.capacity)
        self.ids.scatter_(0, places, ids)
        self.ids[-1:].zero_()
        self.used.add_(wanted.sum()).clamp_(max=self.capacity)
        return places

    def empty(self) -> None:
        self.index.buckets.zero_()
        self.used.zero_()


class _Counts(_Register):
    """How often each id that has no row has been seen. When there is no room for new ones, it starts afresh."""

    def __init__(self, capacity: int, min_count: int) -> None:
        super().__init__(capacity)
        self.counts, self._min_count = torch.zeros(capacity + 1, dtype=torch.int32, device="cpu"), min_count

    def add(self, ids: Tensor, distinct: Tensor, seen: Tensor) -> Tensor:
        """Returns whether each has now been seen often enough."""
        places = self.index.find(ids, self.capacity)
        totals = (self.counts[places] + seen).clamp_(max=self._min_count)
        waiting, is_known = distinct & (totals < self._min_count), places < self.capacity
        is_full = self.used + (waiting & ~is_known).sum() > self.capacity
        self.index.clear(is_full)
        self.used.mul_(~is_full)
        is_known &= distinct & ~is_full
        places = places.where(is_known, self._enter(ids, waiting & ~is_known))
        self.counts.scatter_(0, places, totals.int())
        self.counts[-1:].zero_()
        return totals == self._min_count

    def _enter(self, ids: Tensor, wanted: Tensor) -> Tensor:
        places = self.append(ids, wanted)
        self.index.insert(ids, places.where(places < self.capacity, -1))
        return places

    def load(self, ids: Tensor, counts: Tensor) -> None:
        self.empty()
        self.counts.scatter_(0, self._enter(ids, torch.ones_like(ids, dtype=torch.bool)), counts)
        self.counts[-1:].zero_()


class IdMap(_Register):
    """An id with no row gets row ``max_rows``."""

    def __init__(self, max_rows: int, min_count: int, max_counted: int) -> None:
        super().__init__(max_rows)
        self.counted = _Counts(max_counted, min_count) if min_count > 1 else None
        self.refused = torch.zeros((), dtype=torch.int64, device="cpu")
        """How often an id has been due for a row and found none: once for each call that had it."""

    def move(self, device: torch.device) -> None:
        if self.ids.device != device:
            with torch.inference_mode(False):
                super().move(device)
                if self.counted:
                    self.counted.move(device)

    def find(self, ids: Tensor) -> Tensor:
        return self.index.find(ids, self.capacity)

    def row_of(self, places: Tensor) -> Tensor:
        return stripes.row_of(places, self.capacity)

    def admit(self, ids: Tensor, unknown: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Count the ids, or those that ``unknown`` marks. Returns them sorted, each with its new row or -1."""
        # A real id of that value is no trouble: it is the number of unknown ids that says where they end.
        ids = (ids if unknown is None else ids.where(unknown, _LAST)).sort().values
        places, end = torch.arange(len(ids), device=ids.device), len(ids) if unknown is None else unknown.sum()
        due = ((ids != ids.roll(1)) | (places == 0)) & (places < end)
        if self.counted:
            due &= self.counted.add(ids, due, torch.searchsorted(ids, ids, right=True).clamp_(max=end) - places)
        self.refused.add_((self.used + due.sum() - self.capacity).clamp_(min=0))
        return ids, self._enter(ids, due)

    def _enter(self, ids: Tensor, wanted: Tensor) -> Tensor:
        places = self.append(ids, wanted)
        rows = self.row_of(places).where(places < self.capacity, -1)
        self.index.insert(ids, rows)
        return rows

    def state(self) -> dict[str, Tensor]:
        counted, used = self.counted, int(self.counted.used) if self.counted else 0
        return {
            "ids": self.ids[: int(self.used)].clone(),
            "counted_ids": (counted or self).ids[:used].clone(),
            "counts": counted.counts[:used].clone() if counted else self.ids[:0].int(),
        }

    def load(self, state: Mapping[str, Tensor]) -> None:
        ids, counted_ids, counts = (state[key].to(self.ids.device) for key in ("ids", "counted_ids", "counts"))
        self.empty()
        self.refused.zero_()
        for part in ids.contiguous().split(2**20):
            self._enter(part, torch.ones_like(part, dtype=torch.bool))
        if self.counted:
            self.counted.load(counted_ids.contiguous(), counts)
