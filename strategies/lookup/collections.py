"""TorchRec's ``EmbeddingBagCollection`` and ``EmbeddingCollection``, sharded. Imported only for a model with one."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from lightning_rec._common.tables import members
from lightning_rec._compat.lightning import is_profiler_hook
from lightning_rec.strategies.lookup.adapters import Call, ModuleAdapter, as_weights, refuse_weighted_mean
from lightning_rec.strategies.lookup.columns import split_columns
from lightning_rec.strategies.lookup.modules import SHARDED_CLASSES, ShardedModule
from lightning_rec.strategies.lookup.plan import LookupSpec
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec, JaggedIds, as_ids, offsets_of
from lightning_rec.strategies.tables.table import ShardedTable


class CollectionAdapter(ModuleAdapter):
    """Its lookup has the fused tables. The others are looked up by their own modules, at each call."""

    def __init__(
        self, name: str, collection: Any, tables: Sequence[ShardedTable], unfused: Collection[ShardedTable]
    ) -> None:
        configs = [config for config, _ in members(collection)]
        self.name, self._pooled = name, isinstance(collection, EmbeddingBagCollection)
        self._features = [
            FeatureSpec(feature, table, getattr(table.module, "mode", None) == "mean", table.padding_row)
            for config, table in zip(configs, tables, strict=True)
            for feature in config.feature_names
        ]
        self._unfused = {position: f for position, f in enumerate(self._features) if f.table in unfused}
        fused = tuple(feature for feature in self._features if feature.table not in unfused)
        self.spec = LookupSpec(fused, self._pooled, self._pooled and collection.is_weighted())
        if self.spec.weighted:
            refuse_weighted_mean(self._features)
        self.concatenated = self._pooled and not self._unfused
        self._names = tuple(feature.name for feature in fused)
        self._modules = (collection.embedding_bags if self._pooled else collection.embeddings)._modules
        self._members = [(t, t.module, _options(t.module)) for t in tables if t not in unfused]
        self._widths = [feature.table.width for feature in self._features]
        self._outputs = [output for outputs in get_embedding_names_by_table(configs) for output in outputs]
        self._with_ids = not self._pooled and collection.need_indices()

    def needs_its_members(self) -> bool:
        """Whether some fused table's module has to be called, because the user has hooked into it or changed it."""
        for table, module, options in self._members:
            if self._modules.get(table.name) is not module:
                return True
            hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
            if (hooked and _has_users_hooks(module)) or _options(module) != options or not table.fits_kernels():
                return True
        return False

    def unpack(self, features: KeyedJaggedTensor) -> Call:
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
        # Asking for what it lacks would leave that in the caller's object, to go stale if the batch is changed.
        lengths = features.lengths_or_none()
        offsets = features.offsets() if lengths is None else None
        weights = features.weights_or_none() if self.spec.weighted else None
        return Call(tuple(features.keys()), (features.values(), lengths, offsets, weights))

    def read(self, call: Call) -> JaggedIds:
        return self._read(call, self._names)

    def _read(self, call: Call, names: tuple[str, ...]) -> JaggedIds:
        keys, (values, lengths, offsets, weights) = call
        assert values is not None
        positions = None if keys == names else self._positions(keys, names)
        if self.spec.weighted and weights is None:
            raise ValueError(
                f"'{self.name}' is weighted, but the batch has no weights. Give the KeyedJaggedTensor weights, or "
                "build the collection with is_weighted=False."
            )
        offsets = offsets if lengths is None else offsets_of(lengths.reshape(-1).long())
        assert offsets is not None
        weights = None if weights is None else as_weights(weights, values, self.name)
        bags = JaggedIds(as_ids(values, keys), len(keys), offsets.long().contiguous(), weights)
        if (len(offsets) - 1) % len(keys):
            raise ValueError(
                f"'{self.name}' got {len(offsets) - 1} lengths for {len(keys)} features. Give every feature one "
                "length for each sample."
            )
        if positions is None:
            return bags
        bags.check_lengths(keys)
        return bags.select(positions)

    def _positions(self, keys: tuple[str, ...], names: tuple[str, ...]) -> list[int]:
        position_of = {key: position for position, key in enumerate(keys)}
        for name in names:
            if name not in position_of:
                raise ValueError(
                    f"The batch has no feature '{name}', which '{self.name}' looks up. It has {list(keys)}. Add the "
                    "feature, with empty bags where it has no ids."
                )
        return [position_of[name] for name in names]

    def output(self, embeddings: Sequence[Tensor], call: Call, features: KeyedJaggedTensor) -> Any:
        if self._unfused:
            embeddings = self._with_unfused(embeddings, call)
        if self._pooled:
            values = embeddings[0] if self.concatenated else torch.cat(list(embeddings), dim=1)
            return keyed_tensor(self._outputs, self._widths, values)
        keys, (_, given, offsets, _) = call
        every = offsets.diff() if given is None and offsets is not None else given
        assert every is not None
        lengths = dict(zip(keys, every.view(len(keys), every.numel() // len(keys)), strict=True))
        return {
            output: JaggedTensor(values, features[name].values() if self._with_ids else None, lengths[name])
            for output, (name, *_), values in zip(self._outputs, self._features, embeddings, strict=True)
        }

    def _with_unfused(self, fused: Sequence[Tensor], call: Call) -> list[Tensor]:
        features = list(self._unfused.values())
        bags = self._read(call, tuple(feature.name for feature in features))
        bags.check_ids(features)
        embeddings = list(fused)
        for index, (position, feature) in enumerate(self._unfused.items()):
            own, module = bags.select([index]), feature.table.module
            values = module(own.ids, own.offsets, own.weights) if self._pooled else module(own.ids)
            embeddings.insert(position, values.float())
        return embeddings


def _options(module: nn.Module) -> tuple[Any, ...]:
    return vars(module).get("mode"), module.padding_idx


def _has_users_hooks(module: nn.Module) -> bool:
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values(), *module._backward_hooks.values()
    return not all(map(is_profiler_hook, hooks))


def keyed_tensor(keys: list[str], widths: list[int], values: Tensor) -> KeyedTensor:
    """Many models, TorchRec's DLRM among them, take ``to_dict()`` and concatenate the features again."""
    result = KeyedTensor(keys, widths, values)
    if values.requires_grad:
        # Not in a subclass, which torch's pytrees would take for a leaf.
        result.to_dict = partial(_to_dict, keys, widths, values)
    return result


def _to_dict(keys: list[str], widths: list[int], values: Tensor) -> dict[str, Tensor]:
    return dict(zip(keys, split_columns(values, widths), strict=True))


class ShardedEmbeddingBagCollection(EmbeddingBagCollection, ShardedModule):  # type: ignore[misc]
    def forward(self, features: KeyedJaggedTensor) -> Any:
        return _forward(self, EmbeddingBagCollection, features)


class ShardedEmbeddingCollection(EmbeddingCollection, ShardedModule):  # type: ignore[misc]
    def forward(self, features: KeyedJaggedTensor) -> Any:
        return _forward(self, EmbeddingCollection, features)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward(module: Any, plain: Any, features: KeyedJaggedTensor) -> Any:
    attachment = module._rec
    if attachment.adapter.needs_its_members():
        return plain.forward(module, features)
    return attachment.dispatcher.call(attachment.adapter, features)


SHARDED_CLASSES[EmbeddingBagCollection] = ShardedEmbeddingBagCollection
SHARDED_CLASSES[EmbeddingCollection] = ShardedEmbeddingCollection
