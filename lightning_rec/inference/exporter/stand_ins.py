"""What the model meets, while it is traced, in place of library code that traces badly.

TorchRec reads id counts into Python for every key. Its stand-ins leave one node per collection instead, of an
operator that exists only during the trace and has shapes but no kernel.
"""

import builtins
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torchrec import EmbeddingBagCollection, EmbeddingCollection, PoolingType
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from lightning_rec.inference.exporter.views import substituted

_BAGS = "Tensor lengths, Tensor ids, Tensor? weights, str[] keys, int[] features"
torch.library.define("lightning_rec_trace::select", f"({_BAGS}) -> Tensor[]")
torch.library.define("lightning_rec_trace::pooled", f"({_BAGS}, Tensor[] tables, bool[] means) -> Tensor")
torch.library.define("lightning_rec_trace::sequence", f"({_BAGS}, Tensor[] tables, SymInt[] counts) -> Tensor[]")
ops = torch.ops.lightning_rec_trace


def _select(lengths: Tensor, ids: Tensor, weights: Tensor | None, keys: Any, features: list[int]) -> list[Tensor]:
    count = torch.library.get_ctx().new_dynamic_size()
    per_id = [tensor.new_empty(count) for tensor in (ids, weights) if tensor is not None]
    return [lengths.new_empty(len(features), lengths.shape[1]), *per_id]


def _pooled(lengths: Tensor, ids: Any, weights: Any, keys: Any, features: Any, tables: Any, means: Any) -> Tensor:
    return lengths.new_empty(lengths.shape[1], sum(table.shape[1] for table in tables), dtype=torch.float32)


def _sequence(
    lengths: Tensor, ids: Any, weights: Any, keys: Any, features: Any, tables: Any, counts: Any
) -> list[Tensor]:
    return [lengths.new_empty(count, tables[0].shape[1], dtype=torch.float32) for count in counts]


torch.library.register_fake("lightning_rec_trace::select", _select)
torch.library.register_fake("lightning_rec_trace::pooled", _pooled)
torch.library.register_fake("lightning_rec_trace::sequence", _sequence)


class _FeatureTensors:
    """The tensors of a ``KeyedJaggedTensor`` as it reached the model, or as the model made it."""

    def __init__(self, keys: list[str], lengths: Tensor, ids: Tensor, weights: Tensor | None) -> None:
        self.keys, self.lengths, self.ids, self.weights = keys, lengths, ids, weights
        self._selected: dict[tuple[int, ...], list[Tensor]] = {}

    def select(self, features: Sequence[int]) -> tuple[Tensor, Tensor, Tensor | None]:
        # Asked once, so that the trace knows all tensors of one feature to have the same number of rows.
        if tuple(features) not in self._selected:
            self._selected[tuple(features)] = ops.select(self.lengths, self.ids, self.weights, self.keys, features)
        lengths, ids, *weights = self._selected[tuple(features)]
        return lengths, ids, weights[0] if weights else None


class TracedFeatures(KeyedJaggedTensor):  # type: ignore[misc]
    """Some features of a source. LookupBuilder read the source itself, so a permute before them is free."""

    def __init__(self, source: _FeatureTensors, features: list[int] | None = None) -> None:
        lengths, ids, weights = (
            (source.lengths, source.ids, source.weights) if features is None else source.select(features)
        )
        self.source = source
        self.features = list(range(len(source.keys))) if features is None else features
        keys = [source.keys[feature] for feature in self.features]
        super().__init__(keys, ids, weights, lengths.reshape(-1), stride=lengths.shape[1])

    @classmethod
    def from_tensors(cls, keys: list[str], lengths: Tensor, ids: Tensor, weights: Tensor | None = None) -> Any:
        return cls(_FeatureTensors(list(keys), lengths, ids, weights))

    def place_of(self, key: str) -> int:
        return dict(zip(self.keys(), self.features, strict=True))[key]

    def __getitem__(self, key: str) -> JaggedTensor:
        lengths, ids, weights = self.source.select([self.place_of(key)])
        return JaggedTensor(ids, weights, lengths[0])

    def to_dict(self, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
        return {key: self[key] for key in self.keys()}

    def permute(self, indices: list[int], indices_tensor: Tensor | None = None) -> "TracedFeatures":
        return TracedFeatures(self.source, [self.features[index] for index in indices])

    def split(self, segments: list[int]) -> list["TracedFeatures"]:
        edges = pairwise(accumulate(segments, initial=0))
        return [TracedFeatures(self.source, self.features[start:end]) for start, end in edges]

    def to(self, *args: Any, **kwargs: Any) -> "TracedFeatures":
        return self


def _traced(features: KeyedJaggedTensor) -> TracedFeatures:
    if isinstance(features, TracedFeatures):
        return features
    lengths = features.lengths().view(len(features.keys()), -1)
    traced: TracedFeatures = TracedFeatures.from_tensors(
        features.keys(), lengths, features.values(), features.weights_or_none()
    )
    return traced


def _lookups(configs: Sequence[Any]) -> tuple[list[str], list[Any], list[str]]:
    """For each output of a collection: its feature, its table's config and its name."""
    features = [feature for config in configs for feature in config.feature_names]
    owners = [config for config in configs for _ in config.feature_names]
    return features, owners, [name for names in get_embedding_names_by_table(configs) for name in names]


class _Pooled(EmbeddingBagCollection):  # type: ignore[misc]
    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        keys, configs, names = _lookups(self.embedding_bag_configs())
        traced = _traced(features)
        source = traced.source
        values = ops.pooled(
            source.lengths,
            source.ids,
            source.weights if self.is_weighted() else None,
            source.keys,
            [traced.place_of(key) for key in keys],
            [self.embedding_bags[config.name].weight for config in configs],
            [config.pooling == PoolingType.MEAN for config in configs],
        )
        return KeyedTensor(names, [config.embedding_dim for config in configs], values)


class _Sequence(EmbeddingCollection):  # type: ignore[misc]
    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        keys, configs, names = _lookups(self.embedding_configs())
        traced = _traced(features)
        source, bags = traced.source, [traced[key] for key in keys]
        rows = ops.sequence(
            source.lengths,
            source.ids,
            None,
            source.keys,
            [traced.place_of(key) for key in keys],
            [self.embeddings[config.name].weight for config in configs],
            [bag.values().shape[0] for bag in bags],
        )
        return {
            name: JaggedTensor(values, bag.values() if self.need_indices() else None, bag.lengths())
            for name, values, bag in zip(names, rows, bags, strict=True)
        }


class FlatBags(TorchFunctionMode):
    """Flattens two-dimensional bags, since PyTorch's way hides from a trace that there is one per row."""

    def __torch_function__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding_bag and args[0].dim() == 2:
            ids, table = args
            weights = kwargs["per_sample_weights"]
            args = (ids.reshape(-1), table)
            kwargs = kwargs | {
                "offsets": torch.arange(ids.shape[0], dtype=ids.dtype, device=ids.device) * ids.shape[1],
                "per_sample_weights": None if weights is None else weights.reshape(-1),
                "include_last_offset": False,
            }
        return func(*args, **(kwargs or {}))


def stand_ins(model: nn.Module) -> AbstractContextManager[None]:
    return substituted(model, {EmbeddingBagCollection: _Pooled, EmbeddingCollection: _Sequence})


@contextmanager
def dynamic_len() -> Iterator[None]:
    """Python makes ``len(tensor)`` a fixed number. No hook can prevent that, so the builtin is replaced.

    ``torch.export`` does the same to ``min`` and ``max``. Other threads get what they did, but for fake tensors.
    """
    own = builtins.len

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, FakeTensor) and value.dim() else own(value)

    builtins.len = length
    try:
        yield
    finally:
        builtins.len = own
