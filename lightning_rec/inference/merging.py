"""Joins requests into the inputs of one call.

Python only collects each input's tensors and sizes, a column at a time. All work on their values is a graph.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from lightning_rec.inference import checks
from lightning_rec.inference.builder import DTYPES, Builder, Value
from lightning_rec.inference.manifest import Input
from lightning_rec.inference.structure import follow

Request = Sequence[Any]
fbgemm = torch.ops.fbgemm


@dataclass(frozen=True)
class Merged:
    tensors: dict[str, Tensor]
    samples: list[int]
    """Each request's number of samples."""
    ids: dict[str, list[int]]
    """For each run of bags, each request's number of ids."""


def starts(counts: list[int]) -> Tensor:
    """Where each of some pieces starts, and where the last ends."""
    return torch.from_numpy(np.fromiter(accumulate(counts, initial=0), np.int64, len(counts) + 1))


class Merger:
    """Raises if any request is malformed. The error is exact when there is just one request."""

    def __init__(self, arguments: list[str], inputs: list[Input], same_samples: bool, device: torch.device):
        self._arguments = arguments
        self._inputs = inputs
        self._same_samples = same_samples
        builder = Builder()
        merged: dict[str, Value] = {}
        for item in inputs:
            merged |= _join(builder, item)
        self.graph = builder.finish({k: v if device.type == "cpu" else v.to(device) for k, v in merged.items()})

    def __call__(self, requests: Sequence[Request]) -> Merged:
        self._check_arity(requests)
        columns: dict[str, Sequence[Tensor]] = {}
        samples: dict[str, list[int]] = {}
        ids: dict[str, list[int]] = {}
        for item in self._inputs:
            values = _column(requests, item)
            if item.role == "constant":
                _check_constant(item, values)
            elif item.role == "features":
                samples[item.name], ids[item.name] = _collect_features(item, values, columns)
            else:
                columns[item.name] = values
                sizes = _first_sizes(item, values)
                if item.role == "entries" and ids.setdefault(item.run or "", sizes) != sizes:
                    raise ValueError(f"'{item.name}' must have as many entries as '{item.run}'.")
                if item.role in ("samples", "offsets", "lengths"):
                    samples[item.name] = [size - 1 for size in sizes] if item.include_last_offset else sizes

        first = next(iter(samples.values()), [1] * len(requests))
        for name, counts in samples.items():
            if min(counts) < 1:
                raise ValueError(f"'{name}' holds no sample. A request needs at least one.")
            if self._same_samples and counts != first:
                found = ", ".join(f"{sum(counts)} in '{name}'" for name, counts in samples.items())
                raise ValueError(f"The inputs must hold the same number of samples, but there are {found}.")

        arguments: list[Any] = []
        for item in self._inputs:
            arguments += [columns[name] for name in item.dtypes]
            if item.role in ("features", "offsets", "lengths"):
                arguments += [starts(samples[item.name]), starts(ids[item.run or item.name])]
        return Merged(self.graph.forward(*arguments), first, ids)

    def measure(self, request: Request) -> tuple[int, int]:
        """A request's number of samples and of ids, without reading its values."""
        self._check_arity([request])
        samples, ids = [], 0
        for item in self._inputs:
            (value,) = _column([request], item)
            if item.role == "features":
                _check_type(item, [value], KeyedJaggedTensor)
                samples.append(value.stride())
                ids += value.values().numel()
            elif item.role != "constant":
                (size,) = _first_sizes(item, [value])
                if item.role in ("samples", "offsets", "lengths"):
                    samples.append(size - item.include_last_offset)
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


def _column(requests: Sequence[Request], item: Input) -> Sequence[Any]:
    try:
        return follow(requests, item.path)
    except (AttributeError, LookupError, TypeError):
        raise TypeError(f"The request has no '{item.name}' ({item.describe()}).") from None


def _check_constant(item: Input, values: Sequence[Any]) -> None:
    for value in values:
        if isinstance(value, Tensor) or value != item.value:
            raise ValueError(f"'{item.name}' was fixed as {item.value!r} at export, but is {value!r}.")


def _check_type(item: Input, values: Sequence[Any], expected: type) -> None:
    for found in set(map(type, values)):
        if not issubclass(found, expected):
            raise TypeError(f"'{item.name}' is a {found.__name__}, but must be a {expected.__name__}.")


def _first_sizes(item: Input, tensors: Sequence[Tensor]) -> list[int]:
    _check_type(item, tensors, Tensor)
    # One is enough, since tensors whose other sizes differ cannot be joined.
    shape = tensors[0].shape
    if len(shape) != len(item.shape) or any(
        isinstance(expected, int) and size != expected for size, expected in zip(shape, item.shape, strict=True)
    ):
        raise ValueError(f"'{item.name}' has shape {list(shape)}, but the model takes {item.describe()}.")
    # Asking a tensor for its shape takes three times as long as asking for its number of values.
    if row := shape[1:].numel():
        return [values // row for values in map(Tensor.numel, tensors)]
    return [len(tensor) for tensor in tensors]


def _collect_features(
    item: Input, features: Sequence[KeyedJaggedTensor], columns: dict[str, Sequence[Tensor]]
) -> tuple[list[int], list[int]]:
    """Add the tensors to ``columns``, and return each request's number of samples and of ids."""
    _check_type(item, features, KeyedJaggedTensor)
    if any(map(KeyedJaggedTensor.variable_stride_per_key, features)):
        raise ValueError(f"'{item.name}' has a batch size per key. Give every key one bag per sample.")
    if list(map(KeyedJaggedTensor.keys, features)).count(item.keys) != len(features):
        features = [one if one.keys() == item.keys else _in_key_order(item, one) for one in features]

    lengths = list(map(KeyedJaggedTensor.lengths, features))
    values = list(map(KeyedJaggedTensor.values, features))
    bags, ids = list(map(Tensor.numel, lengths)), list(map(Tensor.numel, values))
    keys = len(item.keys)
    for count in set(bags):
        _check_bags_per_key(item, count, keys)
    # One is enough, since tensors of different ranks cannot be joined.
    if lengths[0].dim() != 1 or values[0].dim() != 1:
        raise ValueError(f"The values and lengths of '{item.name}' must each have one dimension.")
    columns[f"{item.name}.lengths"], columns[f"{item.name}.values"] = lengths, values
    if item.weighted:
        columns[f"{item.name}.weights"] = [_weights(item, one) for one in features]
    return [count // keys for count in bags], ids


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


def _join(builder: Builder, item: Input) -> dict[str, Value]:
    """Add the nodes that join one input, and return its tensors by name."""
    joined = {}
    for name, dtype in item.dtypes.items():
        column = builder.input(name)
        tensor = column[0] if item.role == "whole" else builder.call(torch.cat, column)
        joined[name] = builder.call(checks.converted, tensor, DTYPES[dtype], name)
    if item.role not in ("features", "offsets", "lengths"):
        return joined

    sample_starts = builder.input(f"{item.name} sample starts")
    id_starts = builder.input(f"{item.name} id starts")
    if item.role == "features":
        return _join_features(builder, item, joined, sample_starts, id_starts)
    if item.role == "offsets":
        return {item.name: _join_offsets(builder, item, joined[item.name], sample_starts, id_starts)}
    builder.call(checks.checked_offsets, joined[item.name], sample_starts, id_starts, item.name)
    return joined


def _join_features(
    builder: Builder, item: Input, joined: dict[str, Value], sample_starts: Value, id_starts: Value
) -> dict[str, Value]:
    """Reorder from (request, feature, sample) to (feature, request, sample)."""
    keys = len(item.keys)
    lengths = joined.pop(f"{item.name}.lengths")
    offsets = builder.call(checks.checked_offsets, lengths, sample_starts * keys, id_starts, item.name)
    requests, samples = sample_starts.int(), lengths.numel() // keys
    lengths = fbgemm.reorder_batched_ad_lengths(lengths, requests, samples)
    new_offsets = fbgemm.asynchronous_complete_cumsum(lengths.long())
    return {f"{item.name}.lengths": lengths.view(keys, -1)} | {
        name: fbgemm.reorder_batched_ad_indices(offsets, tensor, new_offsets, requests, samples)
        for name, tensor in joined.items()
    }


def _join_offsets(builder: Builder, item: Input, local: Value, sample_starts: Value, id_starts: Value) -> Value:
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
