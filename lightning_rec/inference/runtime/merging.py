"""Joins requests into the inputs of one call.

Each input's tensors are first laid end to end. Checking and reordering their values is a graph.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from lightning_rec.inference.format.graph import DTYPES
from lightning_rec.inference.format.manifest import Input
from lightning_rec.inference.format.structure import follow
from lightning_rec.inference.runtime import checks
from lightning_rec.inference.runtime.builder import GraphBuilder, Value
from lightning_rec.inference.runtime.pieces import Extents, by_feature, join

Request = Sequence[Any]
fbgemm = torch.ops.fbgemm


@dataclass(frozen=True)
class Merged:
    tensors: dict[str, Tensor]
    samples: list[int]
    """Each request's number of samples."""
    ids: dict[str, list[int]]
    """For each run of bags, each request's number of ids."""


class Merger:
    """Raises if any request is malformed. The error is exact when there is just one request."""

    def __init__(self, arguments: list[str], inputs: list[Input], same_samples: bool, device: torch.device):
        self._arguments = arguments
        self._inputs = inputs
        self._same_samples = same_samples
        builder = GraphBuilder()
        merged: dict[str, Value] = {}
        for item in inputs:
            merged |= _join(builder, item)
        self.graph = builder.finish({k: v if device.type == "cpu" else v.to(device) for k, v in merged.items()})

    def __call__(self, requests: Sequence[Request]) -> Merged:
        self._check_arity(requests)
        tensors: dict[str, Tensor] = {}
        samples: dict[str, Extents] = {}
        ids: dict[str, Extents] = {}
        for item in self._inputs:
            values = _column(requests, item)
            if item.role == "constant":
                _check_constant(item, values)
            elif item.role == "features":
                samples[item.name], ids[item.name] = _collect_features(item, values, tensors)
            elif item.role == "whole":
                tensors[item.name] = _checked_shape(item, values[0])
            else:
                # One is enough, since tensors whose other sizes differ cannot be joined.
                _checked_shape(item, values[0])
                checks.require_type(values, Tensor, item.name)
                tensors[item.name] = join(values, DTYPES[item.dtypes[item.name]], item.name)
                sizes = Extents.of([value.shape[0] for value in values])
                if item.role != "entries":
                    samples[item.name] = Extents.of([n - 1 for n in sizes.each]) if item.include_last_offset else sizes
                elif ids.setdefault(item.run or "", sizes).each != sizes.each:
                    raise ValueError(f"'{item.name}' must have as many entries as '{item.run}'.")

        first = next((sizes.each for sizes in samples.values()), [1] * len(requests))
        for name, (counts, _) in samples.items():
            if min(counts) < 1:
                raise ValueError(f"'{name}' holds no sample. A request needs at least one.")
            if self._same_samples and counts != first:
                found = ", ".join(f"{sum(sizes.each)} in '{name}'" for name, sizes in samples.items())
                raise ValueError(f"The inputs must hold the same number of samples, but there are {found}.")

        arguments: list[Tensor] = []
        for item in self._inputs:
            arguments += [tensors[name] for name in item.dtypes]
            if item.role in ("features", "offsets", "lengths"):
                arguments += [samples[item.name].starts, ids[item.run or item.name].starts]
        return Merged(self.graph.forward(*arguments), first, {run: sizes.each for run, sizes in ids.items()})

    def measure(self, request: Request) -> tuple[int, int]:
        """A request's number of samples and of ids, without reading its values."""
        self._check_arity([request])
        samples, ids = [], 0
        for item in self._inputs:
            (value,) = _column([request], item)
            if item.role == "features":
                checks.require_type([value], KeyedJaggedTensor, item.name)
                samples.append(value.stride())
                ids += value.values().numel()
            elif item.role != "constant":
                _checked_shape(item, value)
                if item.role in ("samples", "offsets", "lengths"):
                    samples.append(len(value) - item.include_last_offset)
                if item.role not in ("offsets", "lengths") and not value.is_floating_point():
                    ids += value.numel()
        return max(samples, default=1), ids

    def kind(self, request: Request) -> Hashable:
        """Equal for requests whose tensors can be joined, as their sizes past the first are the same."""
        try:
            joined = (item for item in self._inputs if item.role in ("samples", "entries"))
            return tuple(_column([request], item)[0].shape[1:] for item in joined)
        except (AttributeError, TypeError):
            return None

    def _check_arity(self, requests: Sequence[Request]) -> None:
        if wrong := set(map(len, requests)) - {len(self._arguments)}:
            names = ", ".join(self._arguments)
            raise TypeError(f"The model takes the arguments ({names}), but a request has {wrong.pop()}.")


def _column(requests: Sequence[Request], item: Input) -> list[Any]:
    try:
        return follow(list(requests), item.path)
    except (AttributeError, LookupError, TypeError):
        raise TypeError(f"The request has no '{item.name}' ({item.describe()}).") from None


def _check_constant(item: Input, values: Sequence[Any]) -> None:
    for value in values:
        if isinstance(value, Tensor) or value != item.value:
            raise ValueError(f"'{item.name}' was fixed as {item.value!r} at export, but is {value!r}.")


def _checked_shape(item: Input, tensor: Tensor) -> Tensor:
    checks.require_type([tensor], Tensor, item.name)
    shape = tensor.shape
    if len(shape) != len(item.shape) or any(
        isinstance(expected, int) and size != expected for size, expected in zip(shape, item.shape, strict=True)
    ):
        raise ValueError(f"'{item.name}' has shape {list(shape)}, but the model takes {item.describe()}.")
    return tensor


def _collect_features(
    item: Input, features: Sequence[KeyedJaggedTensor], tensors: dict[str, Tensor]
) -> tuple[Extents, Extents]:
    """Add the joined tensors to ``tensors``, and return the requests' numbers of samples and of ids."""
    checks.require_type(features, KeyedJaggedTensor, item.name)
    if any(map(KeyedJaggedTensor.variable_stride_per_key, features)):
        raise ValueError(f"'{item.name}' has a batch size per key. Give every key one bag per sample.")
    keys = list(map(KeyedJaggedTensor.keys, features))
    # Requests tend to share their strings, and a string is found equal to itself without being read.
    if keys[0] != item.keys or keys.count(keys[0]) != len(keys):
        features = [one if one.keys() == item.keys else _in_key_order(item, one) for one in features]

    lengths = list(map(KeyedJaggedTensor.lengths, features))
    values = list(map(KeyedJaggedTensor.values, features))
    # One is enough, since tensors of different ranks cannot be joined.
    if lengths[0].dim() != 1 or values[0].dim() != 1:
        raise ValueError(f"The values and lengths of '{item.name}' must each have one dimension.")
    parts = [lengths, values, [_weights(item, one) for one in features] if item.weighted else []]
    for (name, dtype), part in zip(item.dtypes.items(), parts, strict=False):
        tensors[name] = join(part, DTYPES[dtype], name)
    bags, ids = list(map(Tensor.numel, lengths)), Extents.of(list(map(Tensor.numel, values)))
    count = len(item.keys)
    for number in set(bags):
        _check_bags_per_key(item, number, count)
    return Extents.of([number // count for number in bags]), ids


def _check_bags_per_key(item: Input, bags: int, keys: int) -> None:
    if bags % keys:
        raise ValueError(f"'{item.name}' has {bags} lengths for {keys} keys. Give every key one per sample.")


def _weights(item: Input, features: KeyedJaggedTensor) -> Tensor:
    weights = features.weights_or_none()
    if weights is None:
        raise ValueError(f"'{item.name}' has no weights, but the model takes one per id.")
    return checks.checked_weights(weights, features.values(), item.name)


def _in_key_order(item: Input, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    keys = list(features.keys())
    if missing := [key for key in item.keys if key not in keys]:
        raise KeyError(f"'{item.name}' lacks the features {missing}. It has {keys}.")
    _check_bags_per_key(item, features.lengths().numel(), len(keys))
    lengths = checks.checked_lengths(features.lengths(), features.values(), item.name)
    weights = _weights(item, features) if item.weighted else None
    order = torch.tensor([keys.index(key) for key in item.keys], dtype=torch.int32, device=lengths.device)
    lengths, values, weights = fbgemm.permute_2D_sparse_data(
        order, lengths.reshape(len(keys), -1), features.values(), weights
    )
    return KeyedJaggedTensor(item.keys, values, weights, lengths.flatten())


def _join(builder: GraphBuilder, item: Input) -> dict[str, Value]:
    """Add the nodes that join one input, and return its tensors by name."""
    joined = {
        name: builder.call(checks.converted, builder.input(name), DTYPES[dtype], name)
        for name, dtype in item.dtypes.items()
    }
    if item.role not in ("features", "offsets", "lengths"):
        return joined

    sample_starts = builder.input(f"{item.name} sample starts")
    id_starts = builder.input(f"{item.name} id starts")
    if item.role == "features":
        parts = builder.call(by_feature, item.name, len(item.keys), sample_starts, id_starts, *joined.values())
        return {name: parts[index] for index, name in enumerate(joined)}
    if item.role == "offsets":
        return {item.name: _join_offsets(builder, item, joined[item.name], sample_starts, id_starts)}
    builder.call(checks.checked_offsets, joined[item.name], sample_starts, id_starts, item.name)
    return joined


def _join_offsets(builder: GraphBuilder, item: Input, local: Value, sample_starts: Value, id_starts: Value) -> Value:
    """Shift each request's offsets by the ids before it."""
    # A last offset is first checked as the start of one more bag, which must then turn out empty.
    bag_starts = sample_starts
    if item.include_last_offset:
        bag_starts = sample_starts + builder.call(torch.arange, sample_starts.numel())
    shifted = local + id_starts[:-1].repeat_interleave(bag_starts.diff())
    lengths = shifted.diff(append=id_starts[-1:])
    offsets = builder.call(checks.checked_offsets, lengths, bag_starts, id_starts, item.name)
    if item.include_last_offset:
        real = torch.ones_like(lengths, dtype=torch.bool).index_fill(0, bag_starts[1:] - 1, False)
        offsets = builder.call(checks.checked_offsets, lengths[real], sample_starts, id_starts, item.name)
    else:
        offsets = offsets[:-1]
    return offsets.to(DTYPES[item.dtypes[item.name]])
