"""Translates a module's arguments into jagged ids, and the embeddings back into that module's output."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_rec.strategies.lookup.plan import LookupSpec
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec, JaggedIds, as_ids, count_of
from lightning_rec.strategies.tables.table import ShardedTable


class Call(NamedTuple):
    """All that a lookup's result depends on, beside the tables."""

    options: tuple[Any, ...]
    tensors: tuple[Tensor | None, ...]

    def copy(self) -> "Call":
        """One that nobody else can change."""
        copies = (t if t is None else t.clone(memory_format=torch.contiguous_format) for t in self.tensors)
        return Call(self.options, tuple(copies))

    def equals(self, other: "Call") -> bool:
        """By value, because a write through NumPy or ``.data`` leaves no other trace."""
        return self.options == other.options and all(map(_equal, self.tensors, other.tensors))


def _equal(ours: Tensor | None, theirs: Tensor | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    alike = (ours.dtype, ours.device, ours.requires_grad) == (theirs.dtype, theirs.device, theirs.requires_grad)
    return alike and ours.equal(theirs)


class ModuleAdapter:
    """A module that looks ids up."""

    name: str
    spec: LookupSpec
    """That of a usual call."""
    concatenated = False
    """Whether `output` takes one tensor for all features, or one for each."""
    joinable = False
    """Whether calls gain from being joined with those of other modules."""
    defers_checks = False
    """As `Kernels.defers_checks`."""

    def unpack(self, *args: Any) -> Call:
        raise NotImplementedError

    def spec_of(self, call: Call) -> LookupSpec:
        return self.spec

    def read(self, call: Call) -> JaggedIds:
        raise NotImplementedError

    def paddable(self, *args: Any) -> tuple[list[Tensor], list[Tensor | None]]:
        """Of a call's tensors: the ids and weights that could be buffers with room to spare, and all the others."""
        return [], list(self.unpack(*args).tensors)

    def output(self, embeddings: Sequence[Tensor], call: Call, *args: Any) -> Any:
        raise NotImplementedError


class EmbeddingAdapter(ModuleAdapter):
    """Also serves ``weight[ids]``, which has no padding."""

    joinable = True

    def __init__(self, table: ShardedTable) -> None:
        self.name, self._table = table.name, table
        self.spec = LookupSpec((FeatureSpec(table.name, table, padding=table.padding_row),), pooled=False)

    def unpack(self, input: Tensor) -> Call:
        return Call((self._table.padding_row,), (_tensor(input, self.name),))

    def spec_of(self, call: Call) -> LookupSpec:
        (feature,), (padding,) = self.spec.features, call.options
        return self.spec if padding == feature.padding else LookupSpec((feature._replace(padding=padding),), False)

    def read(self, call: Call) -> JaggedIds:
        ids = as_ids(call.tensors[0], [self.name])
        return JaggedIds(ids, 1, bounds=[0, ids.numel()])

    def output(self, embeddings: Sequence[Tensor], call: Call, input: Tensor) -> Tensor:
        # As a view, the result could not be changed in place under another grad mode, which torch's own can.
        rows = embeddings[0]
        rows = rows if input.dim() == 1 else torch.ops.aten._unsafe_view(rows, (*input.shape, self._table.width))
        return rows.to(self._table.dtype)


class EmbeddingBagAdapter(ModuleAdapter):
    joinable = True

    def __init__(self, table: ShardedTable, module: nn.EmbeddingBag) -> None:
        self.name, self._table, self._module = table.name, table, module
        self.spec = LookupSpec((FeatureSpec(table.name, table, module.mode == "mean", table.padding_row),), pooled=True)

    def unpack(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Call:
        options = self._module.mode == "mean", self._table.padding_row, self._module.include_last_offset
        return Call(options, (_tensor(input, self.name), offsets, weights))

    def spec_of(self, call: Call) -> LookupSpec:
        return LookupSpec((FeatureSpec(self.name, self._table, *call.options[:2]),), True, call.tensors[2] is not None)

    def read(self, call: Call) -> JaggedIds:
        (_, _, has_last_offset), (input, offsets, weights) = call
        assert input is not None
        ids, count = as_ids(input, [self.name]), count_of(input)
        if weights is not None:
            refuse_weighted_mean(self.spec_of(call).features)
            weights = as_weights(weights, input, self.name)
        bounds = [0, ids.numel()] if count is None else None
        return JaggedIds(ids, 1, self._all_offsets(input, offsets, has_last_offset), weights, bounds, count)

    def paddable(self, *args: Any) -> tuple[list[Tensor], list[Tensor | None]]:
        input, offsets, weights = self.unpack(*args).tensors
        return [tensor for tensor in (input, weights) if tensor is not None], [offsets]

    def _all_offsets(self, input: Tensor, offsets: Tensor | None, has_last_offset: bool) -> Tensor:
        if input.dim() == 2 and offsets is None:
            return torch.arange(len(input) + 1, device=input.device) * input.shape[1]
        if input.dim() != 1 or offsets is None or offsets.dim() != 1:
            raise ValueError(
                f"'{self.name}' got ids of shape {tuple(input.shape)} {'without' if offsets is None else 'with'} "
                "offsets. Give it 2-D ids alone, or 1-D ids with 1-D offsets."
            )
        offsets = offsets.long().contiguous()
        if not has_last_offset and (count := count_of(input)) is not None:
            return torch.cat([offsets, count])
        return offsets if has_last_offset else nn.functional.pad(offsets, (0, 1), value=len(input))

    def output(self, embeddings: Sequence[Tensor], call: Call, *args: Any) -> Tensor:
        return embeddings[0].to(self._table.dtype)


def _tensor(input: object, name: str) -> Tensor:
    if not isinstance(input, Tensor):
        raise TypeError(f"'{name}' got a {type(input).__name__}. Give it a tensor of ids.")
    return input


def as_weights(weights: Tensor, ids: Tensor, name: str) -> Tensor:
    if weights.shape != ids.shape:
        raise ValueError(
            f"'{name}' got weights of shape {tuple(weights.shape)} for ids of shape {tuple(ids.shape)}. "
            "Give one weight for each id."
        )
    return weights.reshape(-1).float().contiguous()


def refuse_weighted_mean(features: Sequence[FeatureSpec]) -> None:
    for feature in features:
        if feature.mean:
            raise ValueError(
                f"Table '{feature.table.name}' pools by mean and is given weights, which PyTorch does not define. "
                "Pool by sum, and divide the weights by the bag's length."
            )
