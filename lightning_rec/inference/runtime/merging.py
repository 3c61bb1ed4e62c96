"""Joins requests into the inputs of one call.

Each input's tensors are first laid end to end. Checking and reordering their values is a graph.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_rec.inference.format.conditions import Place
from lightning_rec.inference.format.graph import DTYPES
from lightning_rec.inference.format.manifest import Input
from lightning_rec.inference.format.structure import follow
from lightning_rec.inference.runtime import checks
from lightning_rec.inference.runtime.builder import GraphBuilder, Value
from lightning_rec.inference.runtime.pieces import by_feature, join, starts_of

Request = Sequence[Any]
SAMPLE_STARTS = "sample starts"
fbgemm = torch.ops.fbgemm


class Load(NamedTuple):
    """How much a request or a call holds. Bytes are counted in the types that the model takes."""

    samples: float
    ids: float
    bytes: float

    def plus(self, other: "Load") -> "Load":
        return Load(self.samples + other.samples, self.ids + other.ids, self.bytes + other.bytes)

    def within(self, limit: "Load") -> bool:
        return self.samples <= limit.samples and self.ids <= limit.ids and self.bytes <= limit.bytes


@dataclass(frozen=True)
class Merged:
    tensors: dict[str, Tensor]
    samples: list[int]
    """Each request's number of samples."""
    shares: dict[Place, list[int]]
    """For the dimension along which a tensor was joined, its size in each request."""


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

    def __call__(self, requests: Sequence[Request], limit: Load | None = None) -> Merged:
        columns = self._columns(requests)
        if limit and len(requests) > 1 and not self._load(columns, samples=0).within(limit):
            raise MemoryError("The requests are too large to share a call.")
        shares: dict[Place, list[int]] = {}
        samples: dict[str, list[int]] = {}
        ids: dict[str, list[int]] = {}
        for item in self._inputs:
            if item.role == "features":
                lengths, *per_id = item.dtypes
                bags = list(map(Tensor.numel, columns[lengths]))
                for number in set(bags):
                    _check_bags_per_key(item, number, len(item.keys))
                shares[lengths, 1] = samples[item.name] = [number // len(item.keys) for number in bags]
                ids[item.name] = list(map(Tensor.numel, columns[per_id[0]]))
                shares |= {(name, 0): ids[item.name] for name in per_id}
            elif item.role not in ("constant", "whole"):
                shares[item.name, 0] = sizes = [tensor.shape[0] for tensor in columns[item.name]]
                if item.role != "entries":
                    samples[item.name] = [size - 1 for size in sizes] if item.include_last_offset else sizes
                elif ids.setdefault(item.run or "", sizes) != sizes:
                    raise ValueError(f"'{item.name}' must have as many entries as '{item.run}'.")

        first = next(iter(samples.values()), [1] * len(requests))
        for name, counts in samples.items():
            if min(counts) < 1:
                raise ValueError(f"'{name}' holds no sample. A request needs at least one.")
            if self._same_samples and counts != first:
                found = ", ".join(f"{sum(counts)} in '{name}'" for name, counts in samples.items())
                raise ValueError(f"The inputs must hold the same number of samples, but there are {found}.")

        sample_starts, arguments = starts_of(first), []
        for item in self._inputs:
            for name, dtype in item.dtypes.items():
                # A copy even of one tensor, since a model may write into its inputs.
                whole = item.role == "whole"
                arguments.append(columns[name][0].clone() if whole else join(columns[name], DTYPES[dtype], name))
            if item.role in ("features", "offsets", "lengths"):
                own = sample_starts if self._same_samples else starts_of(samples[item.name])
                arguments += [own, starts_of(ids[item.run or item.name])]
        return Merged(self.graph.forward(*arguments) | {SAMPLE_STARTS: sample_starts}, first, shares)

    def measure(self, request: Request) -> Load:
        """How much a request holds, without reading its values."""
        columns, samples = self._columns([request], as_given=True), 1
        for item in self._inputs:
            if item.role == "features":
                samples = max(samples, _column([request], item)[0].stride())
            elif item.role in ("samples", "offsets", "lengths"):
                samples = max(samples, len(columns[item.name][0]) - item.include_last_offset)
        return self._load(columns, samples)

    def kind(self, request: Request) -> Hashable:
        """Equal for requests whose tensors can be joined, as their sizes past the first are the same."""
        try:
            joined = (item for item in self._inputs if item.role in ("samples", "entries"))
            return tuple(_column([request], item)[0].shape[1:] for item in joined)
        except (AttributeError, TypeError):
            return None

    def _columns(self, requests: Sequence[Request], as_given: bool = False) -> dict[str, list[Tensor]]:
        """For each input of the graph, the tensor of each request. ``as_given`` leaves features in their order."""
        if wrong := set(map(len, requests)) - {len(self._arguments)}:
            names = ", ".join(self._arguments)
            raise TypeError(f"The model takes the arguments ({names}), but a request has {wrong.pop()}.")
        columns: dict[str, list[Tensor]] = {}
        for item in self._inputs:
            values = _column(requests, item)
            if item.role == "constant":
                _check_constant(item, values)
            elif item.role == "features":
                columns |= _feature_columns(item, values, as_given)
            else:
                checks.require_type(values, Tensor, item.name)
                # One is enough, since tensors whose other sizes differ cannot be joined.
                _check_shape(item, values[0])
                columns[item.name] = values
        return columns

    def _load(self, columns: dict[str, list[Tensor]], samples: int) -> Load:
        ids = size = 0
        for item in self._inputs:
            for name, dtype in item.dtypes.items():
                count = sum(map(Tensor.numel, columns[name]))
                size += count * DTYPES[dtype].itemsize
                cuts = item.role in ("offsets", "lengths") or name == f"{item.name}.lengths"
                ids += 0 if cuts or DTYPES[dtype].is_floating_point else count
        return Load(samples, ids, size)


def _column(requests: Sequence[Request], item: Input) -> list[Any]:
    try:
        return follow(list(requests), item.path)
    except (AttributeError, LookupError, TypeError):
        raise TypeError(f"The request has no '{item.name}' ({item.describe()}).") from None


def _check_constant(item: Input, values: Sequence[Any]) -> None:
    for value in values:
        if isinstance(value, Tensor) or value != item.value:
            raise ValueError(f"'{item.name}' was fixed as {item.value!r} at export, but is {value!r}.")


def _check_shape(item: Input, tensor: Tensor) -> None:
    shape = tensor.shape
    if len(shape) != len(item.shape) or any(
        isinstance(expected, int) and size != expected for size, expected in zip(shape, item.shape, strict=True)
    ):
        raise ValueError(f"'{item.name}' has shape {list(shape)}, but the model takes {item.describe()}.")


def _feature_columns(item: Input, features: Sequence[Any], as_given: bool) -> dict[str, list[Tensor]]:
    # Only for a model that takes one, as TorchRec loads Dynamo.
    from torchrec import KeyedJaggedTensor

    checks.require_type(features, KeyedJaggedTensor, item.name)
    if any(map(KeyedJaggedTensor.variable_stride_per_key, features)):
        raise ValueError(f"'{item.name}' has a batch size per key. Give every key one bag per sample.")
    keys = list(map(KeyedJaggedTensor.keys, features))
    # Requests tend to share their strings, and a string is found equal to itself without being read.
    if not as_given and (keys[0] != item.keys or keys.count(keys[0]) != len(keys)):
        features = [
            one if one.keys() == item.keys else KeyedJaggedTensor(item.keys, *_in_key_order(item, one))
            for one in features
        ]
    lengths = list(map(KeyedJaggedTensor.lengths, features))
    values = list(map(KeyedJaggedTensor.values, features))
    # One is enough, since tensors of different ranks cannot be joined.
    if lengths[0].dim() != 1 or values[0].dim() != 1:
        raise ValueError(f"The values and lengths of '{item.name}' must each have one dimension.")
    weights = [[_weights(item, one) for one in features]] if item.weighted else []
    return dict(zip(item.dtypes, [lengths, values, *weights], strict=True))


def _check_bags_per_key(item: Input, bags: int, keys: int) -> None:
    if bags % keys:
        raise ValueError(f"'{item.name}' has {bags} lengths for {keys} keys. Give every key one per sample.")


def _weights(item: Input, features: Any) -> Tensor:
    weights = features.weights_or_none()
    if weights is None:
        raise ValueError(f"'{item.name}' has no weights, but the model takes one per id.")
    return checks.checked_weights(weights, features.values(), item.name)


def _in_key_order(item: Input, features: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    """The values, weights and lengths of the features that the model takes."""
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
    return values, weights, lengths.flatten()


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
