"""Runs the lookups that land on this rank's shards, and records their gradients."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_rec.strategies.fused_optim.gradients import Gradients
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec, JaggedIds
from lightning_rec.strategies.tables.kernels import Kernels, pools_by_mean
from lightning_rec.strategies.tables.table import unguarded
from lightning_rec.tbe.rows import per_id
from lightning_rec.tbe.spec import Feature, Layout, Lookup

Used = set[FeatureSpec] | None
"""The features whose output got a gradient, filled in during backward. None stands for all."""


class _Recording(torch.autograd.Function):
    """A lookup whose backward hands the output's gradient to ``record``, and does nothing else."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, look_up: Callable[[], Tensor], record: Callable[[Tensor], None]) -> Tensor:
        ctx.record = record
        return look_up()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.record(grad)
        return None, None, None


class ShardLookup:
    """One kernel call for those of some features whose tables this rank has a block of."""

    def __init__(self, sources: Sequence[FeatureSpec], pooled: bool, kernels: Kernels, gradients: Gradients) -> None:
        rank, self._device = kernels.ranks.rank, kernels.ranks.device
        self._sources, self._pooled, self._gradients = sources, pooled, gradients
        self._tables = list(dict.fromkeys(source.table for source in sources))
        self._held = [s for s in sources if any(shard.rank == rank for shard in s.table.placement.shards)]
        self._layout = Layout([Feature(s.name, s.table.local, pools_by_mean(s)) for s in self._held], pooled)
        held_tables = list(dict.fromkeys(source.table for source in self._held))
        self._kernel = kernels.build(self._layout, held_tables) if held_tables else None
        self._padding = [source.table.local_padding_row for source in self._held]
        self._anchor = torch.zeros(0, device=self._device, requires_grad=True)

    @property
    def checks_its_input(self) -> bool:
        return self._kernel is not None and self._kernel.checks_its_input

    def __call__(self, bags: JaggedIds | int, used: Used) -> Tensor:
        """``bags`` is just the batch size on a rank that holds none of the tables."""
        for table in self._tables:
            table.follow_parameter()
        with unguarded():
            trainable = [t for t in self._tables if t.parameter.requires_grad] if torch.is_grad_enabled() else []
        lookup = None if isinstance(bags, int) else Lookup(self._layout, bags.ids, bags.offsets, bags.weights)

        def look_up() -> Tensor:
            if lookup is not None and self._kernel is not None:
                return self._kernel.forward(lookup, training=bool(trainable))
            assert isinstance(bags, int)
            shape = (bags, 0) if self._pooled else (0, self._tables[0].local.weight.shape[1])
            return torch.zeros(shape, device=self._device)

        def record(grad: Tensor) -> None:
            reached = None if used is None else {source.table for source in used}
            tables = [table for table in trainable if reached is None or table in reached]
            with unguarded():
                self._gradients.record(tables, lookup and self._with_gradient(lookup, grad, used))

        # A rank with nothing to record still joins the graph, because its backward takes part in the exchange.
        output: Tensor = _Recording.apply(self._anchor, look_up, record) if trainable else look_up()
        return output

    def _with_gradient(self, lookup: Lookup, grad: Tensor, used: Used) -> Lookup:
        """Ids that take no gradient are left out, so that Adam and weight decay do not move their rows."""
        # Our host kernels read a strip of a wider matrix where it is, unless that would keep much more memory alive.
        reads_strips = self._kernel is not None and self._kernel.reads_strips
        is_strip = grad.stride(1) == 1 and grad.shape[1] <= grad.stride(0) <= 2 * grad.shape[1]
        lookup = replace(lookup, grad=grad if reads_strips and is_strip else grad.contiguous())
        if any(row is not None for row in self._padding):
            padding = per_id(lookup, [-1 if row is None else row for row in self._padding])
            lookup = replace(lookup, ids=lookup.ids.where(lookup.ids != padding, -1), prepared=None)
        if used is not None and not used.issuperset(self._held):
            kept = per_id(lookup, [int(source in used) for source in self._held])
            lookup = replace(lookup, ids=lookup.ids.where(kept > 0, -1), prepared=None)
        return lookup
