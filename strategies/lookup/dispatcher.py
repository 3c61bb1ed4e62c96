"""Carries out the lookups that a model asks for, in step with the other ranks."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_rec._common.rendezvous import Rendezvous, Request
from lightning_rec.strategies.fused_optim.gradients import Gradients
from lightning_rec.strategies.lookup.adapters import Call, EmbeddingAdapter, ModuleAdapter
from lightning_rec.strategies.lookup.backward import Backlog
from lightning_rec.strategies.lookup.plan import ALL, ComputedLookup, LookupPlan, LookupSpec, PendingLookup
from lightning_rec.strategies.lookup.scoring import Scorer
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec, JaggedIds
from lightning_rec.strategies.tables.kernels import Kernels
from lightning_rec.strategies.tables.table import ShardedTable, unguarded
from lightning_rec.tbe.storage import Disk


class Prefetched(Protocol):
    def take(self, adapter: ModuleAdapter, args: tuple[Any, ...], call: Call) -> Sequence[Tensor] | None:
        """The embeddings for this call, if it was foreseen."""


class Dispatcher:
    """Every call of a sharded module comes here. It also serves this rank's rows to lookups that only others make."""

    def __init__(self, tables: Sequence[ShardedTable], kernels: Kernels, gradients: Gradients) -> None:
        self.ranks, self.kernels, self.gradients = kernels.ranks, kernels, gradients
        self.rendezvous = Rendezvous.of(self.ranks)
        self.backlog = gradients.backlog = Backlog(gradients, self.ranks, self._plan_of)
        self.scorer = Scorer(tables, self.ranks)
        self.prefetched: Prefetched | None = None
        """Set for the length of a training step."""
        self._tables = {table.path: table for table in tables}
        self.on_disk = any(isinstance(table.local.storage, Disk) for table in tables)
        self._sharded = [table for table in tables if not table.replicated]
        self._plans: dict[LookupSpec, LookupPlan] = {}
        self._server, self._exchanges = self.rendezvous.register(self), 0

    def plan(self, spec: LookupSpec) -> LookupPlan:
        plan = self._plans.get(spec)
        if plan is None:
            with torch.inference_mode(False):
                plan = self._plans[spec] = LookupPlan(spec, self.kernels, self.gradients)
        return plan

    def call(self, adapter: ModuleAdapter, *args: Any) -> Any:
        try:
            call = adapter.unpack(*args)
        except Exception as error:
            self._announce(adapter, error)
            raise
        embeddings = None if self.prefetched is None else self.prefetched.take(adapter, args, call)
        return adapter.output(self.look_up(adapter, call) if embeddings is None else embeddings, call, *args)

    def rows(self, table: ShardedTable, ids: Tensor, padding: int | None) -> Tensor:
        """``weight[ids]``."""
        adapter, call = EmbeddingAdapter(table), Call((padding,), (ids,))
        return adapter.output(self.look_up(adapter, call), call, ids)

    def look_up(
        self, adapter: ModuleAdapter, call: Call, ahead: tuple[int, Callable[[], Sequence[Tensor]]] | None = None
    ) -> Sequence[Tensor]:
        """``ahead`` is the tag of ids that were sent ahead, and what uses them if every rank is at a call of those."""
        if ahead is None:
            plan, run = self._prepare(adapter, call)
            if not plan.exchanges:
                return run()
            return self.rendezvous.ask(
                Request(self._server, plan.portable, _what(adapter), plan.tag + self.state()), run
            )
        request = Request(
            self._server, self.plan(adapter.spec_of(call)).portable, _what(adapter), ahead[0] + self.state()
        )
        return self.rendezvous.ask(request, lambda: self._prepare(adapter, call)[1](), ahead[1])

    def _prepare(self, adapter: ModuleAdapter, call: Call) -> tuple[LookupPlan, Callable[[], Sequence[Tensor]]]:
        try:
            spec, bags = adapter.spec_of(call), adapter.read(call)
            plan = self.plan(spec)
            training = torch.is_grad_enabled() and _trains(plan)
            weights = bags.weights if bags.weights is not None and bags.weights.requires_grad else None
            if weights is not None and torch.is_grad_enabled():
                bags.check_lengths(plan.names)
                bags = bags.trimmed()
                pooled = bags.without(plan.padding, with_room=False) if plan.padding else bags
                plan = self.plan(LookupSpec(spec.features, pooled=False))
                bags = JaggedIds(pooled.ids, pooled.features, pooled.offsets)
            else:
                pooled = None
            # The ids are read again at the update, by when the caller may have overwritten them.
            pending = PendingLookup(plan, bags.copy() if training else bags)
        except Exception as error:
            self._announce(adapter, error)
            raise

        def run() -> Sequence[Tensor]:
            lookup = self.numbered(pending.run(training))
            if pooled is None:
                return self.embeddings(lookup, adapter.concatenated)
            sums = _weighted_sums(self.embeddings(lookup, concatenated=False), pooled)
            return [torch.cat(sums, dim=1)] if adapter.concatenated else sums

        return plan, run

    def embeddings(self, lookup: ComputedLookup, concatenated: bool) -> Sequence[Tensor]:
        values = [lookup.concatenated()] if concatenated else lookup.per_feature()
        if not torch.is_grad_enabled():
            return values
        return self.backlog.attach(lookup, [ALL] if concatenated else range(len(values)), values)

    def numbered(self, lookup: ComputedLookup) -> ComputedLookup:
        if lookup.plan.exchanges:
            lookup.number = self._exchanges = self._exchanges + 1
        return lookup

    def _announce(self, adapter: ModuleAdapter, error: Exception) -> None:
        # Under a Trainer the step may catch it. If it does not, the watchdog tells the other ranks.
        if not self.rendezvous.under_trainer and not all(f.table.replicated for f in adapter.spec.features):
            self.rendezvous.announce(error, again=True)

    def serve(self, job: Any) -> None:
        plan = self._plan_of(job)
        bags = JaggedIds.empty(len(plan.names), plan.spec.weighted, self.ranks.device)
        self.numbered(PendingLookup(plan, bags).run(training=False))

    def state(self) -> int:
        return sum(table.edits for table in self._sharded) % 2**56

    def _plan_of(self, portable: Any) -> LookupPlan:
        features, pooled, weighted = portable
        features = tuple(FeatureSpec(name, self._tables[path], *rest) for name, path, *rest in features)
        return self.plan(LookupSpec(features, pooled, weighted))


def _trains(plan: LookupPlan) -> bool:
    with unguarded():
        return any(table.parameter.requires_grad for table in plan.tables)


def _what(adapter: ModuleAdapter) -> str:
    return f"a lookup in '{adapter.name}'"


def _weighted_sums(rows: Sequence[Tensor], bags: JaggedIds) -> list[Tensor]:
    """Pooling in torch ops, so that autograd finds the weights' gradient."""
    assert bags.weights is not None
    samples = torch.arange(bags.batch, device=bags.ids.device)
    return [
        values.new_zeros(bags.batch, values.shape[1]).index_add(
            0, samples.repeat_interleave(lengths, output_size=len(values)), values * weights[:, None]
        )
        for values, lengths, weights in zip(rows, bags.lengths(), bags.weights.split(bags.counts), strict=True)
    ]
