"""The ids of one lookup, in the one form that kernels and exchanges take, and their checks."""

from collections.abc import Container, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_rec.strategies.tables.table import ShardedTable
from lightning_rec.tbe.faults import bad_id_message, bad_lengths_message

_RUN = 32
"""Ids that have no bags of their own are put in runs of this many, because GPU ops share out work by the bag."""


class FeatureSpec(NamedTuple):
    """One feature of a lookup, and the table that it reads."""

    name: str
    table: ShardedTable
    mean: bool = False
    padding: int | None = None
    """A row that takes no gradient from this feature."""


class JaggedIds:
    """int64 ids, ordered by feature and then by sample, with the offset of every bag and of the end."""

    def __init__(
        self,
        ids: Tensor,
        features: int,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
        bounds: list[int] | None = None,
    ) -> None:
        self.ids, self.features, self.weights = ids, features, weights
        self._offsets, self._bounds = offsets, bounds

    @classmethod
    def empty(cls, features: int, weighted: bool, device: torch.device) -> "JaggedIds":
        """One sample with nothing in it, for a rank that has no batch of its own."""
        offsets = torch.zeros(features + 1, dtype=torch.int64, device=device)
        weights = torch.zeros(0, device=device) if weighted else None
        return cls(offsets[:0], features, offsets, weights, [0] * (features + 1))

    @classmethod
    def join(cls, parts: Sequence["JaggedIds"], pooled: bool) -> "JaggedIds":
        """The features of several lookups as one. Pooled ones must share a batch size."""
        if len(parts) == 1:
            return parts[0]
        ids = torch.cat([part.ids for part in parts])
        bounds = list(accumulate((count for part in parts for count in part.counts), initial=0))
        if not pooled:
            return cls(ids, len(bounds) - 1, bounds=bounds)
        offsets = offsets_of(torch.cat([part.offsets.diff() for part in parts]))
        weights = [part.weights for part in parts if part.weights is not None]
        return cls(ids, len(bounds) - 1, offsets, torch.cat(weights) if weights else None, bounds)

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
        counts = torch.tensor(self.counts, device=self.ids.device)
        return offsets_of(torch.minimum(ends, counts[:, None]).diff().flatten())

    def select(self, positions: list[int]) -> "JaggedIds":
        """The features at these positions, in this order."""
        if positions == list(range(self.features)):
            return self
        spans = [slice(self.bounds[position], self.bounds[position + 1]) for position in positions]
        lengths = self.lengths().unbind()
        return JaggedIds(
            torch.cat([self.ids[span] for span in spans]),
            len(positions),
            offsets_of(torch.cat([lengths[position] for position in positions])),
            None if self.weights is None else torch.cat([self.weights[span] for span in spans]),
            list(accumulate((span.stop - span.start for span in spans), initial=0)),
        )

    def only(self, positions: Container[int]) -> "JaggedIds":
        """The same features and bags, with no ids in any but those at these positions."""
        kept = torch.tensor([position in positions for position in range(self.features)], device=self.ids.device)
        mask = kept.repeat_interleave(kept.new_tensor(self.counts, dtype=torch.int64), output_size=len(self.ids))
        offsets = offsets_of((self.lengths() * kept[:, None]).flatten())
        return JaggedIds(self.ids[mask], self.features, offsets, None if self.weights is None else self.weights[mask])

    def copy(self) -> "JaggedIds":
        offsets, weights = (None if tensor is None else tensor.clone() for tensor in (self._offsets, self.weights))
        return JaggedIds(self.ids.clone(), self.features, offsets, weights, self._bounds)

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.ids, self._offsets, self.weights) if tensor is not None]

    def check_lengths(self, names: Sequence[str]) -> None:
        offsets = self._offsets
        if offsets is None:
            return
        lengths = offsets.diff()
        shortest = lengths.min() if len(lengths) else offsets[0]
        first, last, least = torch.stack([offsets[0], offsets[-1], shortest]).tolist()
        if least < 0:
            raise ValueError(bad_lengths_message(names[int(lengths.argmin()) // self.batch]))
        if (first, last) != (0, len(self.ids)):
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


def as_ids(values: Any, names: Sequence[str]) -> Tensor:
    if values.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"The ids of {listed(names)} are {values.dtype}. Give them as torch.int64 or torch.int32.")
    ids: Tensor = values.reshape(-1).long().contiguous()
    return ids


def offsets_of(lengths: Tensor) -> Tensor:
    offsets = lengths.new_zeros(len(lengths) + 1)
    torch.cumsum(lengths, 0, out=offsets[1:])
    return offsets


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:4])
    return f"feature {shown}" if len(names) == 1 else f"features {shown}{', ...' if len(names) > 4 else ''}"
