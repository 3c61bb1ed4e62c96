"""One lookup of many features: shares them out among routes, and puts the embeddings back in order."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_rec.strategies.exchange.shard_lookup import Used
from lightning_rec.strategies.exchange.shardings import (
    LocalSharding,
    Piece,
    Sharding,
    TableWiseSharding,
    TorchRecSharding,
    UnfusedSharding,
)
from lightning_rec.strategies.fused_optim.gradients import Gradients
from lightning_rec.strategies.tables.initial_values import derive_seed
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec, JaggedIds
from lightning_rec.strategies.tables.kernels import Kernels


class LookupSpec(NamedTuple):
    """Everything about a lookup but its ids. The sources are distinct."""

    sources: tuple[FeatureSpec, ...]
    pooled: bool
    weighted: bool = False

    def portable(self) -> tuple[Any, ...]:
        """The same, in terms that another rank understands."""
        return (tuple((name, table.path, mean) for name, table, mean in self.sources), self.pooled, self.weighted)


class LookupPlan:
    """The routes of one form, built once."""

    def __init__(self, spec: LookupSpec, kernels: Kernels, gradients: Gradients) -> None:
        self.spec = spec
        self.tag = derive_seed(spec.portable()) + 1
        self.exchanges = not all(source.table.replicated for source in spec.sources)
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for position, source in enumerate(spec.sources):
            groups[self._sharding_key(source, kernels)].append(position)
        self.shardings = [self._sharding(positions, kernels, gradients) for positions in groups.values()]
        # With other ranks about, a fault must be known before anything is sent, so that all can stop together.
        alone = kernels.ranks.size == 1 and len(self.shardings) == 1
        self.checked_by_kernel = alone and self.shardings[0][0].checks_its_input

    def _sharding_key(self, source: FeatureSpec, kernels: Kernels) -> Hashable:
        table = source.table
        if table.ranks is None:
            return None
        # An unpooled output has one width.
        width = None if self.spec.pooled else (table.width, table.placement.shards[0].width)
        return None if table.replicated else table.placement.kind, width, kernels.key(source)

    def _sharding(self, positions: list[int], kernels: Kernels, gradients: Gradients) -> tuple[Sharding, list[int]]:
        sources, pooled, weighted = self.spec
        tables = [sources[position].table for position in positions]
        if tables[0].ranks is None:
            return UnfusedSharding([sources[position] for position in positions], pooled), positions
        if tables[0].replicated:
            return LocalSharding([sources[position] for position in positions], pooled, kernels, gradients), positions
        if pooled and tables[0].placement.kind == "table_wise":
            return TableWiseSharding([sources[p] for p in positions], positions, kernels, gradients), positions
        positions = sorted(positions, key=lambda position: tables.index(sources[position].table))
        return TorchRecSharding([sources[p] for p in positions], pooled, weighted, kernels, gradients), positions


class PendingLookup:
    """One lookup on its way: `start`, `send` and `receive`, then either `together` or `apart`."""

    def __init__(self, lookups: LookupPlan, bags: JaggedIds) -> None:
        """Check the ids. Nothing is sent yet."""
        self.lookups, self._bags = lookups, bags
        sources = lookups.spec.sources
        if not (lookups.checked_by_kernel and lookups.spec.pooled):
            bags.check_lengths([source.name for source in sources])
        if not lookups.checked_by_kernel:
            bags.check_ids(sources)
        self._shardings = [(sharding, bags.select(positions)) for sharding, positions in lookups.shardings]
        self._progress: list[Any] = []

    def start(self) -> None:
        self._progress = [sharding.start(bags) for sharding, bags in self._shardings]

    def send(self) -> None:
        self._progress = [sharding.send(p) for (sharding, _), p in zip(self._shardings, self._progress, strict=True)]

    def receive(self) -> list[Any]:
        """Wait for the ids. Returns all that has to be told which CUDA stream will use it."""
        received = [sharding.receive(p) for (sharding, _), p in zip(self._shardings, self._progress, strict=True)]
        self._progress = [value for value, _ in received]
        own = [tensor for bags in (self._bags, *(bags for _, bags in self._shardings)) for tensor in bags.tensors()]
        return [*own, *(holder for _, holders in received for holder in holders)]

    def concatenated(self) -> Tensor:
        """Pooled embeddings, side by side in the form's order."""
        parts: dict[int, Tensor] = {}
        for piece in self._compute(None):
            first = piece.features[0]
            if piece.features == list(range(first, first + len(piece.features))):
                parts[first] = piece.values
            else:
                parts.update(zip(piece.features, piece.values.split(self._sizes(piece), dim=1), strict=True))
        return parts[0] if len(parts) == 1 else torch.cat([parts[position] for position in sorted(parts)], dim=1)

    def per_feature(self) -> list[Tensor]:
        """Each feature's embeddings, as a tensor of its own."""
        sources, pooled, _ = self.lookups.spec
        used: set[FeatureSpec] = set()
        outputs: dict[int, Tensor] = {}
        for piece in self._compute(used):
            own = [sources[position] for position in piece.features]
            parts = _Split.apply(piece.values, self._sizes(piece), int(pooled), own, used)
            outputs.update(zip(piece.features, parts, strict=True))
        return [outputs[position] for position in range(len(sources))]

    def _sizes(self, piece: Piece) -> list[int]:
        sources, pooled, _ = self.lookups.spec
        sizes = [source.table.width for source in sources] if pooled else self._bags.counts
        return [sizes[position] for position in piece.features]

    def _compute(self, used: Used) -> list[Piece]:
        waits = [
            sharding.compute(bags, p, used) for (sharding, bags), p in zip(self._shardings, self._progress, strict=True)
        ]
        return [
            Piece([positions[index] for index in piece.features], piece.values)
            for wait, (_, positions) in zip(waits, self.lookups.shardings, strict=True)
            for piece in wait()
        ]


class _Split(torch.autograd.Function):
    """A split whose parts may be changed in place, and which notes the parts that get a gradient."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, sizes: list[int], dim: int, sources: Sequence[FeatureSpec], used: set[FeatureSpec]
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        parts = tuple(part.contiguous() for part in values.unsafe_split_with_sizes(sizes, dim))
        ctx.notes = [part.shape for part in parts], dim, sources, used
        ctx.mark_non_differentiable(
            *(part for part, source in zip(parts, sources, strict=True) if not source.table.parameter.requires_grad)
        )
        return parts

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None, None, None, None]:
        shapes, dim, sources, used = ctx.notes
        given = {source: grad for source, grad in zip(sources, grads, strict=True) if grad is not None}
        used.update(given)
        if not given:
            return None, None, None, None, None
        like = next(iter(given.values()))
        parts = [like.new_zeros(shape) if grad is None else grad for grad, shape in zip(grads, shapes, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim), None, None, None, None
