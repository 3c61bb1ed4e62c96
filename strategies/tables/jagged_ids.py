"""The ids of one lookup, in the one form that kernels and exchanges take, and their checks."""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_rec._common import devices
from lightning_rec.strategies.tables.table import ShardedTable
from lightning_rec.tbe.faults import bad_id_message, bad_lengths_message
from lightning_rec.tbe.rows import per_id

_BOUNDS, _COUNT = "_rec_bounds", "_rec_count"
_RUN = 32
"""Ids that have no bags of their own are put in runs of this many, because GPU ops share out work by the bag."""


class FeatureSpec(NamedTuple):
    """One feature of a lookup, and the table that it reads."""

    name: str
    table: ShardedTable
    mean: bool = False
    padding: int | None = None
    """A row that takes no gradient from this feature, and that its bags leave out."""


class JaggedIds:
    """int64 ids, ordered by feature and then by sample, with the offset of every bag and of the end.

    Finding a size on a GPU means waiting for it. So there ``ids`` may be a buffer with room to spare, of which
    ``count`` says how much is in use. Offsets that are found not to fit become -1, for the kernel to report.
    """

    def __init__(
        self,
        ids: Tensor,
        features: int,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
        bounds: list[int] | None = None,
        count: Tensor | None = None,
    ) -> None:
        self.ids, self.features, self.weights, self.count = ids, features, weights, count
        self._offsets, self._bounds = offsets, bounds
        self.has_sound_bounds = offsets is None
        """Whether `bounds` is known to fit the ids."""

    @classmethod
    def empty(cls, features: int, weighted: bool, device: torch.device) -> "JaggedIds":
        """One sample with nothing in it, for a rank that has no batch of its own."""
        offsets = torch.zeros(features + 1, dtype=torch.int64, device=device)
        weights = torch.zeros(0, device=device) if weighted else None
        return cls(offsets[:0], features, offsets, weights, [0] * (features + 1))

    @classmethod
    def join(cls, parts: Sequence["JaggedIds"], pooled: bool) -> "JaggedIds":
        """Lookups of one feature each, as one. Pooled ones must share a batch size."""
        if len(parts) == 1:
            return parts[0]
        ids, counts = torch.cat([part.ids for part in parts]), list(map(Tensor.numel, [part.ids for part in parts]))
        bounds = list(accumulate(counts, initial=0))
        if not pooled:
            return cls(ids, len(parts), bounds=bounds)
        own = torch.stack([part.offsets for part in parts])
        ends_fit = (own[:, 0] == 0) & (own[:, -1] == devices.integers(counts, ids.device))
        weights = [part.weights for part in parts if part.weights is not None]
        offsets = offsets_of(own.diff().flatten()).where(ends_fit.all(), -1)
        return cls(ids, len(parts), offsets, torch.cat(weights) if weights else None, bounds)

    @property
    def offsets(self) -> Tensor:
        if self._offsets is None:
            self._offsets = self.in_runs_of(_RUN)
        return self._offsets

    @property
    def batch(self) -> int:
        return (len(self.offsets) - 1) // self.features

    @property
    def bounds(self) -> list[int]:
        """Where each feature's ids start, and the last one's end. On a GPU, finding out takes a sync."""
        if self._bounds is None:
            self._bounds = self.offsets[:: self.batch].tolist() if self.batch else [0] * (self.features + 1)
        return self._bounds

    @property
    def counts(self) -> list[int]:
        return [end - start for start, end in pairwise(self.bounds)]

    def lengths(self) -> Tensor:
        return self.offsets.diff().view(self.features, self.batch)

    def in_runs_of(self, run: int) -> Tensor:
        """Offsets that cut every feature's ids into equally many bags, the last of which may be short or empty."""
        ends = torch.arange(0, max(*self.counts, 1) + run, run, device=self.ids.device)
        if self.features == 1:
            return ends.clamp_(max=len(self.ids))
        counts = devices.integers(self.counts, self.ids.device)
        return offsets_of(torch.minimum(ends, counts[:, None]).diff().flatten())

    def select(self, positions: list[int]) -> "JaggedIds":
        """The features at these positions, in this order."""
        if positions == list(range(self.features)):
            return self
        spans = [slice(self.bounds[position], self.bounds[position + 1]) for position in positions]
        lengths = self.lengths().unbind()
        selected = JaggedIds(
            torch.cat([self.ids[span] for span in spans]),
            len(positions),
            offsets_of(torch.cat([lengths[position] for position in positions])),
            None if self.weights is None else torch.cat([self.weights[span] for span in spans]),
            list(accumulate((span.stop - span.start for span in spans), initial=0)),
        )
        selected.has_sound_bounds = self.has_sound_bounds
        return selected

    def gathered(self, positions: list[int]) -> "JaggedIds":
        """`select` for a pooled lookup on a GPU. It needs no size from there, and no check before it."""
        if self.has_sound_bounds or not self.batch or positions == list(range(self.features)):
            return self.select(positions)
        device, batch = self.ids.device, self.batch
        chosen = devices.integers(positions, device)
        offsets = offsets_of(self.lengths()[chosen].flatten())
        moves = self.offsets[::batch][chosen] - offsets[:-1:batch]
        places = torch.arange(len(self.ids) * max(Counter(positions).values()), device=device)
        features = torch.searchsorted(offsets[batch:-1:batch].contiguous(), places, right=True)
        sources = (places + moves[features]).clamp_(0, len(self.ids) - 1)
        weights = None if self.weights is None else self.weights[sources]
        checked = offsets.where(self._lengths_fit(), -1)
        return JaggedIds(self.ids[sources], len(positions), checked, weights, count=offsets[-1:])

    def without(self, rows: list[int], with_room: bool) -> "JaggedIds":
        """With each feature's row taken out of its bags. The lengths must have been checked, unless ``with_room``."""
        kept, size = self.ids != per_id(self.ids, self.offsets, rows), len(self.ids)
        if not with_room and kept.all():
            return self.trimmed()
        kept_before = offsets_of(kept.long())
        if not with_room:
            weights = None if self.weights is None else self.weights[kept]
            return JaggedIds(self.ids[kept], self.features, kept_before[self.offsets], weights)
        offsets, targets = kept_before[self.offsets.clamp(0, size)], kept_before[:-1].where(kept, size)
        ids, weights = (
            t if t is None else t.new_zeros(size + 1).scatter_(0, targets, t) for t in (self.ids, self.weights)
        )
        assert ids is not None
        return JaggedIds(ids, self.features, offsets.where(self._lengths_fit(), -1), weights, count=offsets[-1:])

    def trimmed(self) -> "JaggedIds":
        """With no room to spare."""
        if self.count is None:
            return self
        used = slice(int(self.count))
        return JaggedIds(
            self.ids[used], self.features, self.offsets, None if self.weights is None else self.weights[used]
        )

    def take_bounds(self, sizes: Tensor) -> None:
        """Use what the host knows of these lengths or offsets, if anything. The device checks that it holds."""
        version, ask = vars(sizes).get(_BOUNDS, (None, None))
        bounds = ask() if ask and version == sizes._version else None
        if bounds is not None and (len(bounds), bounds[-1]) == (self.features + 1, len(self.ids)):
            same = self.offsets[:: self.batch] == devices.integers(bounds, self.ids.device)
            self._offsets, self._bounds, self.has_sound_bounds = self.offsets.where(same.all(), -1), bounds, True

    def _lengths_fit(self) -> Tensor:
        offsets, count = self.offsets, len(self.ids) if self.count is None else self.count[0]
        return (offsets[0] == 0) & (offsets[-1] == count) & (offsets.diff() >= 0).all()

    def fit(self, features: Sequence[FeatureSpec]) -> Tensor:
        """Whether both checks below would pass, as a flag on the device."""
        rows = per_id(self.ids, self.offsets, [feature.table.rows for feature in features])
        return self._lengths_fit() & ((self.ids >= 0) & (self.ids < rows)).all()

    def only(self, positions: Container[int]) -> "JaggedIds":
        """The same features and bags, with no ids in any but those at these positions."""
        kept = torch.tensor([position in positions for position in range(self.features)], device=self.ids.device)
        mask = kept.repeat_interleave(kept.new_tensor(self.counts, dtype=torch.int64), output_size=len(self.ids))
        offsets = offsets_of((self.lengths() * kept[:, None]).flatten())
        return JaggedIds(self.ids[mask], self.features, offsets, None if self.weights is None else self.weights[mask])

    def copy(self) -> "JaggedIds":
        offsets, weights = (None if tensor is None else tensor.clone() for tensor in (self._offsets, self.weights))
        copy = JaggedIds(self.ids.clone(), self.features, offsets, weights, self._bounds, self.count)
        copy.has_sound_bounds = self.has_sound_bounds
        return copy

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.ids, self._offsets, self.weights, self.count) if tensor is not None]

    def check_lengths(self, names: Sequence[str]) -> None:
        offsets = self._offsets
        if offsets is None or self.has_sound_bounds:
            return
        lengths = offsets.diff()
        shortest = lengths.min() if len(lengths) else offsets[0]
        first, last, least = torch.stack([offsets[0], offsets[-1], shortest]).tolist()
        if least < 0:
            raise ValueError(bad_lengths_message(names[int(lengths.argmin()) // self.batch]))
        if first == last == -1:
            raise ValueError(bad_lengths_message(names[0]))
        if (first, last) != (0, len(self.ids) if self.count is None else int(self.count)):
            raise ValueError(
                f"The lengths of {listed(names)} add up to {last - first} ids, starting from id number {first}, but "
                f"the batch has {len(self.ids)} ids. Check how the batch is collated."
            )

    def check_ids(self, features: Sequence[FeatureSpec]) -> None:
        if not len(self.ids):
            return
        lowest, highest = torch.stack(torch.aminmax(self.ids)).tolist()
        suspects = [
            (feature, ids)
            for feature, ids in zip(features, self.ids.split(self.counts), strict=True)
            if len(ids) and (lowest < 0 or highest >= feature.table.rows)
        ]
        if not suspects:
            return
        extremes = torch.stack([ids.min() if lowest < 0 else ids.max() for _, ids in suspects]).tolist()
        for ((name, table, *_), _), extreme in zip(suspects, extremes, strict=True):
            if not 0 <= extreme < table.rows:
                raise IndexError(bad_id_message(name, extreme, table.name, table.rows))


def note_bounds(sizes: Tensor, ask: Callable[[], list[int] | None]) -> None:
    """Leave with a batch's lengths or offsets the way to their `JaggedIds.bounds`."""
    vars(sizes)[_BOUNDS] = sizes._version, ask


def note_count(ids: Tensor, count: Tensor) -> None:
    """Say that a batch's ids are a buffer with room to spare."""
    vars(ids)[_COUNT] = count


def count_of(ids: Tensor) -> Tensor | None:
    return vars(ids).get(_COUNT)


def as_ids(values: Any, names: Sequence[str]) -> Tensor:
    if values.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"The ids of {listed(names)} are {values.dtype}. Give them as torch.int64 or torch.int32.")
    ids: Tensor = values.reshape(-1).long().contiguous()
    return ids


def offsets_of(lengths: Tensor) -> Tensor:
    offsets = lengths.new_zeros(lengths.numel() + 1)
    torch.cumsum(lengths, 0, out=offsets[1:])
    return offsets


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:4])
    return f"feature {shown}" if len(names) == 1 else f"features {shown}{', ...' if len(names) > 4 else ''}"
