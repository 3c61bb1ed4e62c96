"""Translates each kind of module's arguments into bags, and the embeddings back into that module's output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from lightning_rec.strategies.lookup.keyed_tensor import keyed_tensor
from lightning_rec.strategies.lookup.plan import LookupSpec
from lightning_rec.strategies.tables.discovery import TableCollection, members
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec, JaggedIds, as_ids
from lightning_rec.strategies.tables.table import ShardedTable


class ModuleAdapter:
    """A module that looks ids up."""

    name: str
    spec: LookupSpec
    """That of a usual call."""
    concatenated = False
    """Whether `output` takes one tensor for all features, or one for each."""
    joinable = False
    """Whether calls gain from being joined with those of other modules."""

    def read(self, *args: Any) -> tuple[LookupSpec, JaggedIds]:
        raise NotImplementedError

    def output(self, embeddings: Any, *args: Any) -> Any:
        raise NotImplementedError


class CollectionAdapter(ModuleAdapter):
    """An ``EmbeddingBagCollection`` or an ``EmbeddingCollection``."""

    def __init__(self, name: str, collection: TableCollection, tables: Sequence[ShardedTable]) -> None:
        configs = [config for config, _ in members(collection)]
        self.name = name
        self.concatenated = isinstance(collection, EmbeddingBagCollection)
        sources = tuple(
            FeatureSpec(feature, table, getattr(table.module, "mode", None) == "mean")
            for config, table in zip(configs, tables, strict=True)
            for feature in config.feature_names
        )
        self.spec = LookupSpec(sources, self.concatenated, self.concatenated and collection.is_weighted())
        if self.spec.weighted:
            _refuse_weighted_mean(sources)
        self._features = [source.name for source in sources]
        self._widths = [source.table.width for source in sources]
        self._outputs = [output for outputs in get_embedding_names_by_table(configs) for output in outputs]
        self._with_ids = not self.concatenated and collection.need_indices()

    def read(self, features: KeyedJaggedTensor) -> tuple[LookupSpec, JaggedIds]:
        if not isinstance(features, KeyedJaggedTensor):
            raise TypeError(
                f"'{self.name}' got a {type(features).__name__}. Give it a KeyedJaggedTensor, such as "
                "lightning_rec.data.collate builds."
            )
        if features.variable_stride_per_key():
            raise ValueError(
                f"'{self.name}' got features with different batch sizes (stride_per_key_per_rank), which rec_sharded "
                "does not support. Give every feature one bag for each sample."
            )
        keys = features.keys()
        positions = None if keys == self._features else self._positions(keys)
        bags = JaggedIds(as_ids(features.values(), keys), len(keys), features.offsets().long(), self._weights(features))
        if (len(bags.offsets) - 1) % len(keys):
            raise ValueError(
                f"'{self.name}' got {len(bags.offsets) - 1} lengths for {len(keys)} features. Give every feature one "
                "length for each sample."
            )
        if positions is not None:
            bags.check_lengths(keys)
            bags = bags.select(positions)
        return self.spec, bags

    def _positions(self, keys: list[str]) -> list[int]:
        position_of = {key: position for position, key in enumerate(keys)}
        for feature in self._features:
            if feature not in position_of:
                raise ValueError(
                    f"The batch has no feature '{feature}', which '{self.name}' looks up. It has {keys}. Add the "
                    "feature, with empty bags where it has no ids."
                )
        return [position_of[feature] for feature in self._features]

    def _weights(self, features: KeyedJaggedTensor) -> Tensor | None:
        if not self.spec.weighted:
            return None
        weights = features.weights_or_none()
        if weights is None:
            raise ValueError(
                f"'{self.name}' is weighted, but the batch has no weights. Give the KeyedJaggedTensor weights, or "
                "build the collection with is_weighted=False."
            )
        return _as_weights(weights, features.values(), self.name)

    def output(self, embeddings: Any, features: KeyedJaggedTensor) -> KeyedTensor | dict[str, JaggedTensor]:
        if self.concatenated:
            return keyed_tensor(self._outputs, self._widths, embeddings)
        keys = features.keys()
        lengths = dict(zip(keys, features.lengths().view(len(keys), -1), strict=True))
        return {
            output: JaggedTensor(values, features[feature].values() if self._with_ids else None, lengths[feature])
            for output, feature, values in zip(self._outputs, self._features, embeddings, strict=True)
        }


class EmbeddingAdapter(ModuleAdapter):
    """An ``nn.Embedding``."""

    joinable = True

    def __init__(self, table: ShardedTable) -> None:
        self.name, self._table = table.name, table
        self.spec = LookupSpec((FeatureSpec(table.name, table),), pooled=False)

    def read(self, input: Tensor) -> tuple[LookupSpec, JaggedIds]:
        return self.spec, JaggedIds(as_ids(input, [self.name]), 1, bounds=[0, input.numel()])

    def output(self, embeddings: list[Tensor], input: Tensor) -> Tensor:
        rows = embeddings[0] if input.dim() == 1 else embeddings[0].view(*input.shape, self._table.width)
        return rows.to(self._table.dtype)


class EmbeddingBagAdapter(ModuleAdapter):
    """An ``nn.EmbeddingBag``."""

    joinable = True

    def __init__(self, table: ShardedTable, module: nn.EmbeddingBag) -> None:
        self.name, self._table, self._module = table.name, table, module
        self.spec = LookupSpec((FeatureSpec(table.name, table, module.mode == "mean"),), pooled=True)

    def read(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> tuple[LookupSpec, JaggedIds]:
        ids, spec = as_ids(input, [self.name]), self.spec
        if weights is not None:
            _refuse_weighted_mean(spec.sources)
            spec, weights = spec._replace(weighted=True), _as_weights(weights, input, self.name)
        bags = JaggedIds(ids, 1, self._all_offsets(input, offsets), weights, [0, len(ids)])
        if self._module.padding_idx is None:
            return spec, bags
        bags.check_lengths([self.name])
        kept = ids != self._module.padding_idx
        kept_before = nn.functional.pad(kept.cumsum(0), (1, 0))
        ids = ids[kept]
        return spec, JaggedIds(
            ids, 1, kept_before[bags.offsets], None if weights is None else weights[kept], [0, len(ids)]
        )

    def _all_offsets(self, input: Tensor, offsets: Tensor | None) -> Tensor:
        if input.dim() == 2 and offsets is None:
            return torch.arange(len(input) + 1, device=input.device) * input.shape[1]
        if input.dim() != 1 or offsets is None or offsets.dim() != 1:
            raise ValueError(
                f"'{self.name}' got ids of shape {tuple(input.shape)} {'without' if offsets is None else 'with'} "
                "offsets. Give it 2-D ids alone, or 1-D ids with 1-D offsets."
            )
        offsets = offsets.long().contiguous()
        return offsets if self._module.include_last_offset else nn.functional.pad(offsets, (0, 1), value=len(input))

    def output(self, embeddings: list[Tensor], *args: Any) -> Tensor:
        return embeddings[0].to(self._table.dtype)


def _as_weights(weights: Tensor, ids: Tensor, name: str) -> Tensor:
    if weights.shape != ids.shape:
        raise ValueError(
            f"'{name}' got weights of shape {tuple(weights.shape)} for ids of shape {tuple(ids.shape)}. "
            "Give one weight for each id."
        )
    return weights.reshape(-1).float().contiguous()


def _refuse_weighted_mean(sources: Sequence[FeatureSpec]) -> None:
    for source in sources:
        if source.mean:
            raise ValueError(
                f"Table '{source.table.name}' pools by mean and is given weights, which PyTorch does not define. "
                "Pool by sum, and divide the weights by the bag's length."
            )
