"""Puts a lookup's embeddings into the user's autograd graph, and takes their gradients to the shards.

Backward itself exchanges nothing, since the ranks' graphs may differ and DDP's all-reduce runs in it. It leaves the
gradients in a backlog. When it has ended, the ranks agree on which lookups any of them reached, and exchange those.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, repeat
from operator import is_
from typing import Any
from weakref import finalize

import torch
from torch import Tensor

from lightning_rec._common.ranks import Ranks
from lightning_rec._compat import torch as _torch
from lightning_rec.strategies.fused_optim.gradients import Gradients
from lightning_rec.strategies.lookup.plan import ALL, ComputedLookup, LookupPlan, PendingLookup
from lightning_rec.strategies.tables.jagged_ids import JaggedIds
from lightning_rec.strategies.tables.table import unguarded
from lightning_rec.tbe.rows import sum_per_row
from lightning_rec.tbe.spec import Feature, Gradient, Layout, Lookup, Table

Summary = dict[int, tuple[list[int], bool]]
"""By the number of each lookup that a rank reached: the features that took a gradient, and whether it is spent."""


@dataclass
class _Arrived:
    """The gradients of one lookup's outputs, on the rank that asked for it."""

    grads: dict[int, Tensor] = field(default_factory=dict)
    targets: dict[int, object] = field(default_factory=dict)
    """The features that take them. For an exchange, each has the token that its table's gradient had then."""


class Backlog:
    """The gradients that backward has delivered, and that have not been recorded on the shards yet."""

    def __init__(self, gradients: Gradients, ranks: Ranks, plan_of: Callable[[Any], LookupPlan]) -> None:
        self._gradients, self._ranks, self._plan_of = gradients, ranks, plan_of
        self._arrived: dict[ComputedLookup, _Arrived] = {}
        self._backward_pass = -1
        self.anchor: Tensor | None = None
        """A parameter that DDP knows, and that every lookup reaches."""

    def __bool__(self) -> bool:
        return bool(self._arrived)

    def attach(self, lookup: ComputedLookup, positions: Sequence[int], values: Sequence[Tensor]) -> Sequence[Tensor]:
        """``values`` with a gradient function. They are the embeddings of these features, or of `ALL`."""
        features = lookup.plan.spec.features
        covered = range(len(features)) if positions[0] == ALL else positions
        with unguarded():
            trainable = [p for p in covered if features[p].table.parameter.requires_grad]
        if not trainable:
            return values
        parameters = [features[position].table.parameter for position in trainable]
        outputs: Sequence[Tensor] = _Lookup.apply(
            (self, lookup, positions, trainable, values), *parameters, self.anchor
        )
        return outputs

    def receive(self, lookup: ComputedLookup, grads: dict[int, Tensor], used: Sequence[int]) -> None:
        """Called in backward, with the gradients of outputs and the features that are to take them."""
        if (backward_pass := _torch.backward_pass()) != self._backward_pass:
            self._backward_pass = backward_pass
            end = partial(self._after_backward)
            _torch.after_backward(end)
            # A pass that fails drops its callbacks. As in torch, what it found is then in `grad`, to be zeroed.
            finalize(end, self._after_backward).atexit = False
        features = lookup.plan.spec.features
        arrived = self._arrived.setdefault(lookup, _Arrived())
        exchanges = lookup.plan.exchanges
        targets = {p: self._gradients.open(features[p].table).token if exchanges else None for p in used}
        if arrived.targets.keys() & targets.keys() or ALL in arrived.grads:
            self._drop_zeroed(lookup, arrived)
            earlier = lookup.columns(arrived.grads[ALL]) if ALL in arrived.grads else arrived.grads
            later = lookup.columns(grads[ALL]) if ALL in grads else grads
            arrived.grads = {position: earlier[position] for position in arrived.targets}
            grads = {p: later[p] + arrived.grads[p] if p in arrived.grads else later[p] for p in used}
        arrived.grads |= {position: grad.data for position, grad in grads.items()}
        arrived.targets |= targets

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_backward(self) -> None:
        self._own_gradients()
        for lookup in [lookup for lookup in self._arrived if not lookup.plan.exchanges]:
            arrived = self._arrived.pop(lookup)
            with unguarded(), torch.no_grad():
                lookup.backward(arrived.grads, sorted(arrived.targets))

    def _own_gradients(self) -> None:
        """Copy a gradient that someone else has too, as the argument of ``backward`` or as a dense layer's ``grad``."""
        storages = [
            (arrived.grads, position, grad.untyped_storage())
            for arrived in self._arrived.values()
            for position, grad in arrived.grads.items()
        ]
        ours = Counter(id(storage) for _, _, storage in storages)
        shared = [(grads, position) for grads, position, s in storages if _torch.tensors_on(s) > ours[id(s)]]
        for grads, position in shared:
            grads[position] = grads[position].clone()

    def _drop_zeroed(self, lookup: ComputedLookup, arrived: _Arrived) -> None:
        features, current = lookup.plan.spec.features, self._gradients.current
        with unguarded():
            arrived.targets = {
                position: token
                for position, token in arrived.targets.items()
                if token is None or token is getattr(current(features[position].table), "token", None)
            }

    def summary(self) -> Summary:
        self._after_backward()
        for lookup, arrived in self._arrived.items():
            self._drop_zeroed(lookup, arrived)
        reached = [(lookup, a.targets) for lookup, a in self._arrived.items() if a.targets]
        return dict(sorted((lookup.number, (sorted(targets), lookup.spent)) for lookup, targets in reached))

    def exchange(self, summaries: Sequence[Summary]) -> None:
        """Send every gradient to its shards, given each rank's summary. Collective."""
        own = {lookup.number: (lookup, arrived) for lookup, arrived in self._arrived.items()}
        self._arrived = {}
        for number in sorted(set().union(*summaries)):
            first, *others = entries = [summary.get(number) for summary in summaries]
            if first is not None and not first[1] and all(other == first for other in others):
                lookup, arrived = own[number]
                lookup.backward(arrived.grads, first[0])
            else:
                used = sorted({position for entry in entries if entry is not None for position in entry[0]})
                self._exchange_anew(own.get(number), used)

    def _exchange_anew(self, own: tuple[ComputedLookup, _Arrived] | None, used: list[int]) -> None:
        """The ranks reached different parts of a lookup, so make it again with just the ids that take a gradient."""
        plan = self._plan_of(next(filter(None, self._ranks.gather(own and own[0].plan.portable))))
        bags, grads = JaggedIds.empty(len(plan.names), plan.spec.weighted, self._ranks.device), {}
        if own is not None:
            lookup, arrived = own
            given = lookup.columns(arrived.grads[ALL]) if ALL in arrived.grads else arrived.grads
            bags, grads = lookup.bags.only(arrived.targets), {position: given[position] for position in arrived.targets}
        PendingLookup(plan, bags).run(training=True).backward(grads, used)


class _Lookup(torch.autograd.Function):
    """One call of an embedding module. Its inputs are the tables' parameters, so autograd knows what it trains."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *parameters: Tensor | None) -> tuple[Tensor, ...]:
        ctx.backlog, ctx.lookup, ctx.positions, ctx.trainable, values = call
        ctx.set_materialize_grads(False)
        if len(ctx.positions) > len(ctx.trainable):
            ctx.mark_non_differentiable(
                *(v for p, v in zip(ctx.positions, values, strict=True) if p not in ctx.trainable)
            )
        return tuple(values)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = {position: grad for position, grad in zip(ctx.positions, grads, strict=True) if grad is not None}
        lookup, seen = ctx.lookup, {}
        features, nodes = lookup.plan.spec.features, dict(zip(ctx.trainable, ctx.next_functions, strict=False))
        reached = [position for position in ctx.trainable if position in given or ALL in given]
        uses = _torch.uses_of_gradients([nodes[p][0] for p in reached], [features[p].table.parameter for p in reached])
        used = list(compress(reached, map(is_, uses, repeat(_torch.Use.ACCUMULATE))))
        for position in compress(reached, map(is_, uses, repeat(_torch.Use.VALUE))):
            own = given[position] if position in given else lookup.columns(given[ALL])[position]
            seen[position] = _dense_gradient(lookup, position, own)
        if used:
            with unguarded():
                ctx.backlog.receive(lookup, given, used)
        anchor = ctx.backlog.anchor
        return None, *map(seen.get, ctx.trainable), None if anchor is None else torch.zeros_like(anchor)


def _dense_gradient(lookup: ComputedLookup, position: int, grad: Tensor) -> Tensor:
    """For a hook or ``autograd.grad``: what this rank's samples give one feature's whole table, as under DDP."""
    name, table, mean, padding = lookup.plan.spec.features[position]
    if table.held is not None:
        table.held.require_room(table.rows, "A hook on the weight, or autograd.grad,")
    bags, dense = lookup.bags.select([position]), grad.new_zeros(table.rows, table.width)
    whole = Table(name, dense)
    ids = bags.ids if padding is None else bags.ids.where(bags.ids != padding, -1)
    layout = Layout([Feature(name, whole, mean)], lookup.plan.spec.pooled)
    return dense.index_add_(0, *sum_per_row(Gradient(whole, [Lookup(layout, ids, bags.offsets, bags.weights, grad)])))
