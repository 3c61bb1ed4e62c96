"""TorchRec's ``EmbeddingBagCollection`` and ``EmbeddingCollection``, sharded. Imported only for a model with one."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import repeat
from operator import is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from lightning_rec._common.tables import members
from lightning_rec._compat.lightning import is_profiler_hook
from lightning_rec._compat.torch import in_transform
from lightning_rec.strategies.lookup.adapters import Call, ModuleAdapter, as_weights, refuse_weighted_mean
from lightning_rec.strategies.lookup.columns import split_columns
from lightning_rec.strategies.lookup.modules import SHARDED_CLASSES, ShardedModule
from lightning_rec.strategies.lookup.plan import LookupSpec
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec, JaggedIds, as_ids, count_of, offsets_of
from lightning_rec.strategies.tables.table import ShardedTable, are_in_place

_HOOKS = itemgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")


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
        self._members = _Members(self._modules, [table for table in tables if table not in unfused])
        self._widths = [feature.table.width for feature in self._features]
        self._outputs = [output for outputs in get_embedding_names_by_table(configs) for output in outputs]
        self._with_ids = not self._pooled and collection.need_indices()

    def needs_its_members(self) -> bool:
        """Whether some fused table's module has to be called, because the user has hooked into it or changed it."""
        return not self._members.are_untouched() and self._members.need_calls()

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
        return self._read(call, self._names, with_room=self.defers_checks and self._pooled)

    def paddable(self, *args: Any) -> tuple[list[Tensor], list[Tensor | None]]:
        if not self.concatenated:
            return super().paddable(*args)
        values, lengths, offsets, weights = self.unpack(*args).tensors
        return [tensor for tensor in (values, weights) if tensor is not None], [lengths, offsets]

    def _read(self, call: Call, names: tuple[str, ...], with_room: bool = False) -> JaggedIds:
        keys, (values, lengths, offsets, weights) = call
        assert values is not None
        positions = None if keys == names else self._positions(keys, names)
        if self.spec.weighted and weights is None:
            raise ValueError(
                f"'{self.name}' is weighted, but the batch has no weights. Give the KeyedJaggedTensor weights, or "
                "build the collection with is_weighted=False."
            )
        sizes = offsets if lengths is None else lengths
        assert sizes is not None
        offsets = sizes if lengths is None else offsets_of(lengths.reshape(-1).long())
        weights = None if weights is None else as_weights(weights, values, self.name)
        bags = JaggedIds(as_ids(values, keys), len(keys), offsets.long().contiguous(), weights, count=count_of(values))
        if (len(offsets) - 1) % len(keys):
            raise ValueError(
                f"'{self.name}' got {len(offsets) - 1} lengths for {len(keys)} features. Give every feature one "
                "length for each sample."
            )
        if self.defers_checks and (positions is not None or not self._pooled):
            bags.take_bounds(sizes)
        if positions is None:
            return bags
        if with_room:
            return bags.gathered(positions)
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
        names = tuple([feature.name for feature in self._features])
        ids: Sequence[Tensor | None] = [None] * len(names)
        if self._with_ids:
            ids = self._read(call, names).ids.to(features.values().dtype).split(list(map(len, embeddings)))
        return {
            output: JaggedTensor(values, own, lengths[name])
            for output, name, values, own in zip(self._outputs, names, embeddings, ids, strict=True)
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


class _Members:
    """The fused tables of a collection, and their modules as they were at set-up."""

    def __init__(self, modules: dict[str, nn.Module], tables: list[ShardedTable]) -> None:
        self._modules, self._tables, self._names = modules, tables, [table.name for table in tables]
        self._own = [table.module for table in tables]
        self._attributes = list(map(vars, self._own))
        mode = ["mode"] if isinstance(self._own[0], nn.EmbeddingBag) else []
        self._options_of = itemgetter("padding_idx", "max_norm", "scale_grad_by_freq", *mode)
        self._options = list(map(self._options_of, self._attributes))

    def _are_as_built(self) -> bool:
        options = list(map(self._options_of, self._attributes))
        return list(map(self._modules.get, self._names)) == self._own and options == self._options

    def are_untouched(self) -> bool:
        """The usual case, told with no call for each table."""
        if not self._are_as_built() or in_transform() or any(map(any, map(_HOOKS, self._attributes))):
            return False
        weights = map(dict.get, [attributes["_parameters"] for attributes in self._attributes], repeat("weight"))
        kept = [None if table.is_released else table.parameter for table in self._tables]
        return all(map(is_, weights, kept)) and are_in_place(self._tables)

    def need_calls(self) -> bool:
        fit = all(table.fits_kernels() and not _has_users_hooks(table.module) for table in self._tables)
        return not (fit and self._are_as_built())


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
