"""Runs the lookups that land on this rank's shards, and records their gradients."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lightning_rec._common.profiling import span
from lightning_rec.strategies.fused_optim.gradients import Gradients
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec, JaggedIds
from lightning_rec.strategies.tables.kernels import Kernels, pools_by_mean
from lightning_rec.tbe.read_ahead import ReadAhead
from lightning_rec.tbe.rows import per_id
from lightning_rec.tbe.spec import Feature, Layout, Lookup
from lightning_rec.tbe.storage import Disk

Used = Collection[int]
"""The positions of the features that take a gradient."""
Record = Callable[[Tensor, Used], None]


class ShardLookup:
    """One kernel call for those of some features whose tables this rank has a shard of."""

    def __init__(self, features: Sequence[FeatureSpec], pooled: bool, kernels: Kernels, gradients: Gradients) -> None:
        rank, self._device = kernels.ranks.rank, kernels.ranks.device
        self._features, self._pooled, self._gradients = features, pooled, gradients
        self._held = {
            position: feature
            for position, feature in enumerate(features)
            if any(shard.rank == rank for shard in feature.table.placement.shards)
        }
        held = self._held.values()
        self._layout = Layout([Feature(f.name, f.table.local, pools_by_mean(f)) for f in held], pooled)
        self._padding = [-1 if f.padding is None else f.padding - f.table.local.first_row for f in held]
        self._has_padding = any(row >= 0 for row in self._padding)
        self._tables = list(dict.fromkeys(feature.table for feature in features))
        held_tables = list(dict.fromkeys(feature.table for feature in held))
        self._kernel = kernels.build(self._layout, held_tables) if held_tables else None
        on_disk = any(isinstance(table.local.storage, Disk) for table in held_tables)
        self._pages = ReadAhead(self._layout) if on_disk else None

    @property
    def checks_its_input(self) -> bool:
        return self._kernel is not None and self._kernel.checks_its_input

    def read_ahead(self, ids: Tensor, offsets: Tensor) -> None:
        """Have the disk fetch what a later training step will look up here."""
        if self._pages is not None:
            self._pages.early(ids, offsets)

    def __call__(self, bags: JaggedIds | int, training: bool) -> tuple[Tensor, Record]:
        """The embeddings, and what records their gradient. ``bags`` is the batch size on a rank that holds no shard."""
        if isinstance(bags, int):
            shape = (bags, 0) if self._pooled else (0, self._features[0].table.local.weight.shape[1])
            return torch.zeros(shape, device=self._device), partial(self._record, None)
        assert self._kernel is not None
        lookup = Lookup(self._layout, bags.ids, bags.offsets, bags.weights, count=bags.count)
        with span("lookup"):
            if self._pages is not None:
                self._pages.now(bags.ids, bags.offsets, training)
            # With padding the update gets other ids, and could use nothing that was done ahead for these.
            values = self._kernel.forward(lookup, training and not self._has_padding)
        return values, partial(self._record, lookup)

    def _record(self, lookup: Lookup | None, grad: Tensor, used: Used) -> None:
        is_all = len(used) == len(self._features)
        tables = self._tables if is_all else list(dict.fromkeys([self._features[p].table for p in used]))
        self._gradients.add(tables, lookup and self._with_gradient(lookup, grad, used))

    def _with_gradient(self, lookup: Lookup, grad: Tensor, used: Used) -> Lookup:
        """Ids that take no gradient are left out, so that the lazy rule does not move their rows."""
        # Our host kernels read a strip of a wider matrix where it is, unless that would keep much more memory alive.
        reads_strips = self._kernel is not None and self._kernel.reads_strips
        is_strip = grad.stride(1) == 1 and grad.shape[1] <= grad.stride(0) <= 2 * grad.shape[1]
        lookup = replace(lookup, grad=grad if reads_strips and is_strip else grad.contiguous())
        if self._has_padding:
            rows = per_id(lookup.ids, lookup.offsets, self._padding)
            lookup = replace(lookup, ids=lookup.ids.where(lookup.ids != rows, -1), prepared=None)
        if len(used) < len(self._features) and not set(used).issuperset(self._held):
            kept = per_id(lookup.ids, lookup.offsets, [int(position in used) for position in self._held])
            lookup = replace(lookup, ids=(lookup.ids + 1) * kept - 1, prepared=None)
        return lookup
