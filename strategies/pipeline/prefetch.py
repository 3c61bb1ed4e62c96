"""Learns which lookups a training step makes straight from its batch, and prepares them for later batches."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_rec.strategies.lookup.adapters import ModuleAdapter
from lightning_rec.strategies.lookup.dispatcher import Dispatcher
from lightning_rec.strategies.lookup.plan import LookupSpec, PendingLookup
from lightning_rec.strategies.pipeline.batch_parts import Leaf, Part, Path, fingerprint
from lightning_rec.strategies.tables.jagged_ids import JaggedIds


class Call(NamedTuple):
    adapter: ModuleAdapter
    arguments: tuple[Part | None, ...]


LookupTrace = list[list[Call]]
"""Calls, in groups that make one lookup each."""


class LookupTracer:
    """Watches one step. It needs no tracing, because an argument either is a part of the batch or is not."""

    def __init__(self, dispatcher: Dispatcher, batch: Mapping[Path, Leaf]) -> None:
        self._dispatcher = dispatcher
        self._batch, self._before = batch, {path: fingerprint(leaf) for path, leaf in batch.items()}
        self._groups: dict[Hashable, list[Call]] = defaultdict(list)

    def take(self, adapter: ModuleAdapter, args: tuple[Any, ...]) -> None:
        parts = tuple(None if arg is None else Part.find(arg, self._batch) for arg in args)
        for arg, part in zip(args, parts, strict=True):
            if arg is not None and (part is None or fingerprint(self._batch[part.path]) != self._before[part.path]):
                return
        try:
            spec, bags = adapter.read(*args)
        except Exception:  # The lookup itself is about to report it, to every rank.
            return
        if bags.weights is None or not bags.weights.requires_grad:
            joinable = adapter.joinable and spec.sources[0].table not in self._dispatcher.kernels.on_fbgemm
            key = (spec.pooled, spec.weighted, spec.pooled and bags.batch) if joinable else object()
            self._groups[key].append(Call(adapter, parts))

    def trace(self) -> LookupTrace:
        """What was learned, if every rank learned the same. Collective."""
        trace = list(self._groups.values())
        portable = [[(call.adapter.name, repr(call.arguments)) for call in group] for group in trace]
        return trace if all(other == portable for other in self._dispatcher.ranks.gather(portable)) else []


class _Joined:
    """One request for a group of calls. The first call computes the embeddings of all."""

    def __init__(
        self, dispatcher: Dispatcher, adapters: Sequence[ModuleAdapter], read: Sequence[tuple[LookupSpec, JaggedIds]]
    ) -> None:
        spec = read[0][0]
        if len(read) > 1:
            # A module may be called twice, and the features of a form must be distinct.
            sources, seen = [], defaultdict[str, int](int)
            for (source,), _, _ in (spec for spec, _ in read):
                seen[source.name] += 1
                name = source.name if seen[source.name] == 1 else f"{source.name} (call {seen[source.name]})"
                sources.append(source._replace(name=name))
            spec = spec._replace(sources=tuple(sources))
            for adapter, (_, bags) in zip(adapters, read, strict=True):
                bags.check_lengths([adapter.name])
        self.request = PendingLookup(dispatcher.lookups(spec), JaggedIds.join([bags for _, bags in read], spec.pooled))
        self._dispatcher, self._concatenated, self._alone = dispatcher, adapters[0].concatenated, len(read) == 1
        self._embeddings: list[Tensor] | None = None
        self._computed_at = (0, [False])

    def take(self, index: int) -> Tensor | list[Tensor] | None:
        if self._embeddings is None and self.request.lookups.exchanges:
            self._dispatcher.announce_elsewhere(self.request.lookups.tag)
        if self._alone:
            return self.request.concatenated() if self._concatenated else self.request.per_feature()
        sources = self.request.lookups.spec.sources
        if self._embeddings is None:
            with torch.enable_grad():
                self._embeddings = self.request.per_feature()
            self._computed_at = (self._dispatcher.gradients.version, [s.table.parameter.requires_grad for s in sources])
        version, trainable = self._computed_at
        # A backward pass, an update or a freeze since then has made the embeddings or their graph stale.
        if (version, trainable[index]) != (
            self._dispatcher.gradients.version,
            sources[index].table.parameter.requires_grad,
        ):
            return None
        return [self._embeddings[index] if torch.is_grad_enabled() else self._embeddings[index].detach()]


class Prefetch:
    """The lookups of one batch, checked and ready to be sent before its step begins."""

    def __init__(self, dispatcher: Dispatcher, trace: LookupTrace, batch: Mapping[Path, Leaf]) -> None:
        self.requests: list[PendingLookup] = []
        self.complete = True
        """False if the batch has another shape than the one that the recipe was learned from."""
        self.after_lookup: Callable[[], None] = lambda: None
        self._waiting: dict[Hashable, list[tuple[_Joined, int]]] = defaultdict(list)
        for group in trace:
            arguments = [_arguments(call, batch) for call in group]
            read = [call.adapter.read(*args) for call, args in zip(group, arguments, strict=True) if args is not None]
            if len(read) < len(group) or (read[0][0].pooled and len({bags.batch for _, bags in read}) > 1):
                self.complete = False
                return
            joined = _Joined(dispatcher, [call.adapter for call in group], read)
            self.requests.append(joined.request)
            for index, (call, args) in enumerate(zip(group, arguments, strict=True)):
                self._waiting[call.adapter, *map(fingerprint, args or ())].append((joined, index))

    def take(self, adapter: ModuleAdapter, args: tuple[Any, ...]) -> Tensor | list[Tensor] | None:
        waiting = self._waiting.get((adapter, *map(fingerprint, args)))
        if not waiting:
            return None
        joined, index = waiting.pop(0)
        embeddings = joined.take(index)
        self.after_lookup()
        return embeddings


def _arguments(call: Call, batch: Mapping[Path, Leaf]) -> tuple[Any, ...] | None:
    arguments = tuple(part and part.of(batch) for part in call.arguments)
    lost = any(part is not None and found is None for part, found in zip(call.arguments, arguments, strict=True))
    return None if lost else arguments
