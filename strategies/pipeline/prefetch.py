"""Learns which lookups a training step makes straight from its batch, and prepares them for later batches.

What is prepared is a guess. A call gets it only if its arguments have the very values that were guessed, and its tables
cannot have changed since they were read. Any other call is looked up on the spot, and no guess ever raises.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_rec._common import devices
from lightning_rec._common.ranks import digest
from lightning_rec._common.trees import Path
from lightning_rec.strategies.lookup.adapters import Call, ModuleAdapter
from lightning_rec.strategies.lookup.dispatcher import Dispatcher
from lightning_rec.strategies.lookup.plan import ComputedLookup, PendingLookup
from lightning_rec.strategies.pipeline.batch_parts import Leaf, Part
from lightning_rec.strategies.pipeline.guesses import Guess, Matcher
from lightning_rec.strategies.tables.jagged_ids import JaggedIds
from lightning_rec.strategies.tables.table import ShardedTable


class TracedCall(NamedTuple):
    adapter: ModuleAdapter
    arguments: tuple[Part | None, ...]


LookupTrace = list[list[TracedCall]]
"""Calls, in groups that make one lookup each."""


class LookupTracer:
    """Watches one step. It needs no graph, because an argument either is a part of the batch or is not."""

    def __init__(self, dispatcher: Dispatcher, batch: Mapping[Path, Leaf]) -> None:
        self._dispatcher, self._batch = dispatcher, batch
        self._groups: dict[Hashable, list[TracedCall]] = defaultdict(list)

    def take(self, adapter: ModuleAdapter, args: tuple[Any, ...], call: Call) -> None:
        parts = tuple(None if arg is None else Part.find(arg, self._batch) for arg in args)
        if any(arg is not None and part is None for arg, part in zip(args, parts, strict=True)):
            return
        with suppress(Exception):  # The lookup itself is about to report it.
            spec, bags = adapter.spec_of(call), adapter.read(call)
            if bags.weights is None or not bags.weights.requires_grad:
                joinable = adapter.joinable and spec.features[0].table not in self._dispatcher.kernels.on_fbgemm
                key = (spec.pooled, spec.weighted, spec.pooled and bags.batch) if joinable else object()
                self._groups[key].append(TracedCall(adapter, parts))

    def trace(self) -> LookupTrace:
        """The groups that gain from being prepared, if every rank found the same. Collective."""
        dispatcher = self._dispatcher
        trace = [
            group
            for group in self._groups.values()
            if len(group) > 1 or (plan := dispatcher.plan(group[0].adapter.spec)).exchanges or plan.on_disk
        ]
        portable = [[(call.adapter.name, repr(call.arguments)) for call in group] for group in trace]
        everyones = dispatcher.rendezvous.gather("the end of the first training step", lambda: portable)
        return trace if all(other == portable for other in everyones) else []


class _Group:
    """One lookup for several calls. The first of them computes the embeddings of all."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        adapters: Sequence[ModuleAdapter],
        calls: Sequence[Call],
        after_exchange: Callable[[], None],
    ) -> None:
        self._dispatcher, self._adapters, self._after_exchange = dispatcher, adapters, after_exchange
        specs = [adapter.spec_of(call) for adapter, call in zip(adapters, calls, strict=True)]
        parts = [adapter.read(call) for adapter, call in zip(adapters, calls, strict=True)]
        spec = specs[0]
        if len(calls) > 1:
            if spec.pooled and len({bags.batch for bags in parts}) > 1:
                raise ValueError("Bags of different batch sizes cannot share a lookup.")
            # A module may be called twice, and the features of a spec must be distinct.
            features, seen = [], Counter[str]()
            for (feature,), _, _ in specs:
                seen[feature.name] += 1
                again = seen[feature.name] > 1
                features.append(
                    feature._replace(name=f"{feature.name} (call {seen[feature.name]})") if again else feature
                )
            spec = spec._replace(features=tuple(features))
        bags, defers = JaggedIds.join(parts, spec.pooled), dispatcher.kernels.defers_checks
        # A bad id may be one that the step mends or never looks up, so it only spoils the guess.
        self.verdict = devices.Download(bags.fit(spec.features)) if defers else None
        self.pending = PendingLookup(dispatcher.plan(spec), bags, check_now=not defers)
        self._lookup: ComputedLookup | None = None
        self._early: dict[int, tuple[Tensor, ShardedTable, int]] = {}
        """Embeddings whose calls are still to come, with how their table stood when they were read."""

    def take(self, index: int, call: Call, tag: int) -> Sequence[Tensor] | None:
        if self._lookup is None:
            compute = partial(self._compute, index)
            exchanges = self.pending.plan.exchanges
            return self._dispatcher.look_up(self._adapters[index], call, (tag, compute)) if exchanges else compute()
        if index not in self._early:
            return None
        values, table, stamp = self._early.pop(index)
        table.stop_watching()
        unchanged = stamp == table.writes
        return self._with_gradient(index, values) if unchanged else None

    def _compute(self, index: int) -> Sequence[Tensor]:
        dispatcher, plan = self._dispatcher, self.pending.plan
        # Later calls may want a gradient even if this one does not.
        with torch.inference_mode(False):
            lookup = self._lookup = dispatcher.numbered(self.pending.compute(training=True))
            values = lookup.per_feature() if len(self._adapters) > 1 else None
        if plan.exchanges:
            self._after_exchange()
        if values is None:
            return dispatcher.embeddings(lookup, self._adapters[0].concatenated)
        for other, (_, table, *_) in enumerate(plan.spec.features):
            if other != index and table.watch():
                self._early[other] = values[other], table, table.writes
        return self._with_gradient(index, values[index])

    def _with_gradient(self, index: int, values: Tensor) -> Sequence[Tensor]:
        assert self._lookup is not None
        return self._dispatcher.backlog.attach(self._lookup, [index], [values]) if torch.is_grad_enabled() else [values]

    def close(self) -> None:
        while self._early:
            self._early.popitem()[1][1].stop_watching()


class Prefetch:
    """The lookups of one batch, checked and ready to be sent ahead. Raises if the trace does not fit the batch."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        trace: LookupTrace,
        batch: Mapping[Path, Leaf],
        matcher: Matcher,
        after_exchange: Callable[[], None],
    ) -> None:
        """``after_exchange`` is called on all ranks at one point, when they have made one of these lookups."""
        self._matcher = matcher
        self._groups: list[_Group] = []
        self._waiting: dict[ModuleAdapter, list[tuple[Guess, _Group, int, int]]] = defaultdict(list)
        for traced in trace:
            adapters = [adapter for adapter, _ in traced]
            calls = [adapter.unpack(*map(_find, parts, repeat(batch))) for adapter, parts in traced]
            guesses = list(map(Guess, calls, repeat(matcher.uses_marks)))
            group = _Group(dispatcher, adapters, [guess.call for guess in guesses], after_exchange)
            self._groups.append(group)
            for index, (adapter, guess) in enumerate(zip(adapters, guesses, strict=True)):
                self._waiting[adapter].append((guess, group, index, group.pending.plan.tag + len(self._groups)))
        self.lookups = [group.pending for group in self._groups]
        self.tag = digest([lookup.plan.tag for lookup in self.lookups])

    def take(self, adapter: ModuleAdapter, args: tuple[Any, ...], call: Call) -> Sequence[Tensor] | None:
        waiting = self._waiting.get(adapter, [])
        for place, (guess, group, index, tag) in enumerate(waiting):
            if self._matcher.matches(guess, call):
                del waiting[place]
                return group.take(index, call, tag)
        return None

    def passed_its_checks(self) -> bool:
        """They ran right behind the batch's copy, a step ago."""
        return all(group.verdict.wait() for group in self._groups if group.verdict)

    def tensors(self) -> list[Tensor]:
        calls = (guess.call for waiting in self._waiting.values() for guess, *_ in waiting)
        return [tensor for call in calls for tensor in call.tensors if tensor is not None and tensor.is_cuda]

    def close(self) -> None:
        self._matcher.end_step()
        for group in self._groups:
            group.close()


def _find(part: Part | None, batch: Mapping[Path, Leaf]) -> "Leaf | None":
    found = None if part is None else part.of(batch)
    if part is not None and found is None:
        raise LookupError("The batch has another shape than the traced one.")
    return found
