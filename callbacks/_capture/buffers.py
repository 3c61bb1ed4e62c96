"""Gives every batch the same addresses."""

import copy
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_rec._common import trees
from lightning_rec._compat.torchrec import is_a
from lightning_rec.callbacks._capture.graphs import Uncapturable
from lightning_rec.strategies.pipeline.batch_parts import attributes
from lightning_rec.strategies.tables.jagged_ids import note_count

_PLAIN = (str, bytes, int, float, complex, np.generic, type(None), Enum, type, torch.dtype, torch.device)
_MOST_PARTS = 2**14


class FlatBatch(NamedTuple):
    batch: Any
    structure: list[object]
    """All but the tensors' shapes and values."""
    tensors: list[Tensor]
    jagged: list[Any]


def flatten(batch: Any) -> FlatBatch:
    flat, waiting, places = FlatBatch(batch, [], [], []), [batch], dict[int, int]()
    while waiting:
        value = waiting.pop()
        if isinstance(value, _PLAIN):
            flat.structure.append(value)
        elif type(value) is Tensor and value.layout == torch.strided and not value.requires_grad:
            flat.structure.append((places.setdefault(id(value), len(places)), value.dtype, value.device, value.dim()))
            flat.tensors.extend([value] * (len(places) - len(flat.tensors)))
        elif is_a(value, "KeyedJaggedTensor") and not value.variable_stride_per_key():
            # What it has worked out on the host and kept is of this batch alone.
            flat.structure.append(list(value.keys()))
            flat.jagged.append(value)
            waiting += _parts_of(value).values()
        else:
            parts = trees.children(value) if isinstance(value, Mapping | tuple | list) else attributes(value)
            if parts is None or isinstance(value, Tensor | np.ndarray | set) or len(flat.structure) > _MOST_PARTS:
                raise Uncapturable(f"the batch holds a {type(value).__name__} that cannot be given a fixed address")
            flat.structure.append((type(value), list(parts)))
            waiting += parts.values()
    return flat


def _parts_of(features: Any) -> dict[str, Tensor | None]:
    lengths = features.lengths_or_none()
    offsets = features.offsets() if lengths is None else None
    return {"values": features.values(), "weights": features.weights_or_none(), "lengths": lengths, "offsets": offsets}


class Buffers:
    """For batches like this one. ``capacities`` are, by their place, those of tensors that may be of any length."""

    def __init__(self, example: FlatBatch, capacities: Mapping[int, int]) -> None:
        self._example = example
        self._shapes = [None if place in capacities else t.shape for place, t in enumerate(example.tensors)]
        self._buffers = [
            tensor.new_zeros(capacities[place]) if place in capacities else torch.empty_like(tensor)
            for place, tensor in enumerate(example.tensors)
        ]
        self._counts = {place: self._buffers[place].new_zeros(1, dtype=torch.int64) for place in capacities}
        for place, count in self._counts.items():
            note_count(self._buffers[place], count)

    def fit(self, flat: FlatBatch) -> bool:
        return flat.structure == self._example.structure and all(
            len(tensor) <= len(buffer) if shape is None else tensor.shape == shape
            for tensor, buffer, shape in zip(flat.tensors, self._buffers, self._shapes, strict=True)
        )

    def load(self, flat: FlatBatch) -> None:
        targets = list(self._buffers)
        for place, count in self._counts.items():
            targets[place] = targets[place][: len(flat.tensors[place])]
            count.fill_(len(targets[place]))
        if targets:
            torch._foreach_copy_(targets, flat.tensors)

    def batch(self) -> Any:
        """A new object each time, since a step may keep things on it."""
        made: dict[int, Any] = dict(zip(map(id, self._example.tensors), self._buffers, strict=True))
        for features in self._example.jagged:
            parts = {name: made.get(id(tensor)) for name, tensor in _parts_of(features).items()}
            made[id(features)] = type(features)(list(features.keys()), **parts)
        return copy.deepcopy(self._example.batch, made)


class Lengths:
    """The shortest and the longest that each 1-D tensor of the batches has been."""

    def __init__(self) -> None:
        self._ranges: dict[int, tuple[int, int]] = {}

    def note(self, flat: FlatBatch) -> None:
        for place, tensor in enumerate(flat.tensors):
            if tensor.dim() == 1:
                least, most = self._ranges.get(place, (len(tensor), len(tensor)))
                self._ranges[place] = min(least, len(tensor)), max(most, len(tensor))

    def capacities(self, paddable: Collection[int]) -> dict[int, int]:
        """Room to spare is sorted with the ids, so there is only as much as the batches suggest."""
        ranges = {place: self._ranges[place] for place in paddable}
        return {
            p: most + min(max(2 * (most - least), most // 16), most)
            for p, (least, most) in ranges.items()
            if least < most
        }


def paddable(flat: FlatBatch, touched: Collection[int], lookups: Sequence[Sequence[int]]) -> set[int]:
    """The places of the tensors whose length nothing but a pooled lookup has asked for."""
    free = {id(tensor) for tensor in flat.tensors if tensor.dim() == 1 and id(tensor) not in touched}
    # Ids and their weights must be of one length.
    while tied := [key for keys in lookups if not free.issuperset(keys) for key in keys if key in free]:
        free.difference_update(tied)
    return {place for place, tensor in enumerate(flat.tensors) if id(tensor) in free}
