"""Carries out the lookups that a model asks for, in step with the other ranks."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_rec.strategies.fused_optim.gradients import Gradients
from lightning_rec.strategies.lookup.adapters import ModuleAdapter
from lightning_rec.strategies.lookup.plan import LookupPlan, LookupSpec, PendingLookup
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec, JaggedIds
from lightning_rec.strategies.tables.kernels import Kernels
from lightning_rec.strategies.tables.table import ShardedTable

_IDLE = 0

OUT_OF_STEP = (
    "The ranks are out of step: they did not look up the same tables, in the same order, with ids from the same part "
    "of the batch. A sharded lookup involves every rank, so in training it cannot depend on the rank or on the data."
)


class Prefetched(Protocol):
    def take(self, adapter: ModuleAdapter, args: tuple[Any, ...]) -> Tensor | list[Tensor] | None:
        """The embeddings for this call, if its ids were sent ahead."""


class Dispatcher:
    """Every call of a sharded module comes here.

    Before a lookup that was not sent ahead, the ranks vote on which one it is. That lets a rank with a bad batch
    stop the others, and a rank that has run out of batches go on serving its rows.
    """

    def __init__(self, tables: Sequence[ShardedTable], kernels: Kernels, gradients: Gradients) -> None:
        self.ranks, self.kernels, self.gradients = kernels.ranks, kernels, gradients
        self.prefetched: Prefetched | None = None
        """Set for the length of a training step."""
        self._tables = {table.path: table for table in tables}
        self._lookups: dict[LookupSpec, LookupPlan] = {}

    def lookups(self, spec: LookupSpec) -> LookupPlan:
        lookups = self._lookups.get(spec)
        if lookups is None:
            with torch.inference_mode(False):
                lookups = self._lookups[spec] = LookupPlan(spec, self.kernels, self.gradients)
        return lookups

    def call(self, adapter: ModuleAdapter, *args: Any) -> Any:
        embeddings = None if self.prefetched is None else self.prefetched.take(adapter, args)
        return adapter.output(self._look_up(adapter, args) if embeddings is None else embeddings, *args)

    def serve_until_all_finish(self) -> None:
        """Answer the lookups of ranks that still have batches to evaluate."""
        while self._take_turns(None) is not None:
            pass

    def _look_up(self, adapter: ModuleAdapter, args: tuple[Any, ...]) -> Tensor | list[Tensor]:
        exchanges = self.lookups(adapter.spec).exchanges
        try:
            spec, bags = adapter.read(*args)
            learned_weights = bags.weights is not None and bags.weights.requires_grad and torch.is_grad_enabled()
            if learned_weights:
                bags.check_lengths([source.name for source in spec.sources])
                request = PendingLookup(
                    self.lookups(LookupSpec(spec.sources, False)), JaggedIds(bags.ids, bags.features, bags.offsets)
                )
            else:
                request = PendingLookup(self.lookups(spec), bags)
        except Exception as error:
            if exchanges:
                self._take_turns(error)
            raise
        later = self._take_turns(request) if exchanges else None
        embeddings = _run(request, adapter.concatenated and not learned_weights)
        for other in later or ():
            self._serve(other)
        if not learned_weights:
            return embeddings
        pooled = _pool(embeddings, bags)
        return torch.cat(pooled, dim=1) if adapter.concatenated else pooled

    def _take_turns(self, own: PendingLookup | Exception | None) -> list[LookupSpec] | None:
        """Serve the lookups of other ranks that go before this rank's. Returns those after it; None if all are idle."""
        tag = own.lookups.tag if isinstance(own, PendingLookup) else _IDLE
        status = self.ranks.vote(tag, isinstance(own, Exception), own is not None and torch.is_grad_enabled(), False)
        failed, training, elsewhere = status.flags()
        if elsewhere:
            raise RuntimeError(OUT_OF_STEP) from (own if isinstance(own, Exception) else None)
        if failed:
            self.ranks.raise_together(own if isinstance(own, Exception) else None)
        if status.unanimous():
            return None if tag == _IDLE else []
        if training:
            raise RuntimeError(OUT_OF_STEP)
        mine = own.lookups.spec.portable() if isinstance(own, PendingLookup) else None
        wanted = list(dict.fromkeys(spec for spec in self.ranks.gather(mine) if spec is not None))
        specs = [self._spec(*portable) for portable in wanted]
        turn = len(wanted) if mine is None else wanted.index(mine)
        for spec in specs[:turn]:
            self._serve(spec)
        return specs[turn + 1 :]

    def announce_elsewhere(self, tag: int) -> None:
        """Vote, without waiting, so that a rank which expects a vote here gets an error and not a hang."""
        self.ranks.vote(tag, False, True, True)

    def _spec(self, sources: tuple[tuple[str, str, bool], ...], pooled: bool, weighted: bool) -> LookupSpec:
        return LookupSpec(
            tuple(FeatureSpec(name, self._tables[path], mean) for name, path, mean in sources), pooled, weighted
        )

    def _serve(self, spec: LookupSpec) -> None:
        bags = JaggedIds.empty(len(spec.sources), spec.weighted, self.ranks.device)
        _run(PendingLookup(self.lookups(spec), bags), concatenated=False)


def _run(request: PendingLookup, concatenated: bool) -> Tensor | list[Tensor]:
    request.start()
    request.send()
    request.receive()
    return request.concatenated() if concatenated else request.per_feature()


def _pool(rows: Tensor | list[Tensor], bags: JaggedIds) -> list[Tensor]:
    """Weighted sums in torch ops, so that autograd finds the weights' gradient."""
    assert bags.weights is not None
    samples = torch.arange(bags.batch, device=bags.ids.device)
    return [
        values.new_zeros(bags.batch, values.shape[1]).index_add(
            0, samples.repeat_interleave(lengths, output_size=len(values)), values * weights[:, None]
        )
        for values, lengths, weights in zip(rows, bags.lengths(), bags.weights.split(bags.counts), strict=True)
    ]
