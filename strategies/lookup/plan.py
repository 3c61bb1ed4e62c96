"""One lookup of many features: shares them out among shardings, and puts embeddings and gradients in order."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_rec._common.profiling import Span, span
from lightning_rec._common.ranks import digest
from lightning_rec._compat.environment import require_matched_set
from lightning_rec.strategies.exchange.shardings import Backward, LocalSharding, Piece, Sharding, TableWiseSharding
from lightning_rec.strategies.fused_optim.gradients import Gradients
from lightning_rec.strategies.lookup.columns import side_by_side
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec, JaggedIds
from lightning_rec.strategies.tables.kernels import Kernels
from lightning_rec.tbe.storage import Disk

ALL = -1
"""In place of a feature's position: all features, concatenated."""


class LookupSpec(NamedTuple):
    """Everything about a lookup but its ids. The features are distinct."""

    features: tuple[FeatureSpec, ...]
    pooled: bool
    weighted: bool = False

    def portable(self) -> tuple[Any, ...]:
        """The same, in terms that another rank understands."""
        return tuple((name, table.path, *rest) for name, table, *rest in self.features), self.pooled, self.weighted


class LookupPlan:
    """The shardings of one spec, built once."""

    def __init__(self, spec: LookupSpec, kernels: Kernels, gradients: Gradients) -> None:
        self.spec, self.portable = spec, spec.portable()
        self.tag = digest(self.portable)
        self.names = [feature.name for feature in spec.features]
        self.widths = [feature.table.width for feature in spec.features]
        self.tables = list(dict.fromkeys(feature.table for feature in spec.features))
        self.exchanges = not all(table.replicated for table in self.tables)
        self.on_disk = any(isinstance(table.local.storage, Disk) for table in self.tables)
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for position, feature in enumerate(spec.features):
            groups[self._sharding_key(feature, kernels)].append(position)
        self.shardings = [self._sharding(positions, kernels, gradients) for positions in groups.values()]
        # With other ranks about, a fault must be known before anything is sent, so that all can stop together.
        self.checked_by_kernel = kernels.ranks.size == 1 and all(s.checks_its_input for s, _ in self.shardings)
        self.with_room = kernels.defers_checks and spec.pooled
        padding = [-1 if feature.padding is None else feature.padding for feature in spec.features]
        self.padding = padding if spec.pooled and max(padding) >= 0 else None
        """For each feature, the row to take out of its bags."""

    def _sharding_key(self, feature: FeatureSpec, kernels: Kernels) -> Hashable:
        table = feature.table
        # An unpooled output has one width.
        width = None if self.spec.pooled else (table.width, table.placement.shards[0].width)
        return None if table.replicated else table.placement.kind, width, kernels.key(feature)

    def _sharding(self, positions: list[int], kernels: Kernels, gradients: Gradients) -> tuple[Sharding, list[int]]:
        features, pooled, weighted = self.spec
        features = tuple(feature._replace(padding=None) for feature in features) if pooled else features
        first = features[positions[0]].table
        if first.replicated:
            return LocalSharding([features[p] for p in positions], pooled, kernels, gradients), positions
        if pooled and first.placement.kind == "table_wise":
            return TableWiseSharding([features[p] for p in positions], positions, kernels, gradients), positions
        require_matched_set()
        from lightning_rec.strategies.exchange.torchrec_sharding import TorchRecSharding

        order = {table: index for index, table in enumerate(self.tables)}
        positions = sorted(positions, key=lambda position: order[features[position].table])
        return TorchRecSharding([features[p] for p in positions], pooled, weighted, kernels, gradients), positions


class PendingLookup:
    """One lookup on its way: `start`, `send`, `receive` and `compute`, or `run` for all four."""

    def __init__(self, plan: LookupPlan, bags: JaggedIds, check_now: bool = False) -> None:
        """Check the ids, unless the kernel will. Nothing is sent yet."""
        by_kernel, with_room = plan.checked_by_kernel and not check_now, plan.with_room and not check_now
        goes_as_it_is = plan.spec.pooled and len(plan.shardings) == 1 and not plan.padding
        if not (with_room or (by_kernel and goes_as_it_is)):
            bags.check_lengths(plan.names)
        if not by_kernel:
            bags.check_ids(plan.spec.features)
        self.plan, self._bags = plan, bags.without(plan.padding, with_room) if plan.padding else bags
        select = self._bags.gathered if with_room else self._bags.select
        self._shares = [(sharding, select(positions)) for sharding, positions in plan.shardings]
        self._progress: list[Any] = []
        self._holders: list[Any] | None = None

    def start(self) -> None:
        with self._input_dist():
            self._progress = [sharding.start(bags) for sharding, bags in self._shares]

    def _input_dist(self) -> Span:
        return span("input dist") if self.plan.exchanges else nullcontext()

    def send(self) -> None:
        with self._input_dist():
            self._progress = [sharding.send(p) for (sharding, _), p in zip(self._shares, self._progress, strict=True)]

    def receive(self) -> list[Any]:
        """Wait for the ids. Returns all that has to be told which CUDA stream will use it."""
        if self._holders is not None:
            return self._holders
        with self._input_dist():
            received = [sharding.receive(p) for (sharding, _), p in zip(self._shares, self._progress, strict=True)]
        self._progress = [value for value, _ in received]
        own = [tensor for bags in (self._bags, *(bags for _, bags in self._shares)) for tensor in bags.tensors()]
        self._holders = [*own, *(holder for _, holders in received for holder in holders)]
        return self._holders

    def read_ahead(self) -> None:
        """Have the disk fetch the rows. A lookup that exchanges must have been sent."""
        if self.plan.exchanges:
            self.receive()
        for (sharding, bags), progress in zip(self._shares, self._progress, strict=True):
            sharding.read_ahead(bags, progress)

    def compute(self, training: bool) -> "ComputedLookup":
        with torch.no_grad():
            shares = zip(self._shares, self._progress, strict=True)
            waits = [sharding.compute(bags, progress, training) for (sharding, bags), progress in shares]
            with _output_dist(self.plan):
                return ComputedLookup(self.plan, self._bags, [wait() for wait in waits])

    def run(self, training: bool) -> "ComputedLookup":
        self.start()
        self.send()
        self.receive()
        return self.compute(training)


class ComputedLookup:
    """The embeddings of one lookup, which it gives away once, and the way back for their gradients."""

    number = 0
    """Of a lookup that exchanges: the same on all ranks."""

    def __init__(self, plan: LookupPlan, bags: JaggedIds, outputs: Sequence[tuple[list[Piece], Backward]]) -> None:
        self.plan, self.bags = plan, bags
        self._pieces: list[Piece] = []
        self._ways_back: list[tuple[Backward, list[int], list[list[int]]]] = []
        for (pieces, backward), (_, positions) in zip(outputs, plan.shardings, strict=True):
            placed = [Piece([positions[index] for index in features], values.data) for features, values in pieces]
            self._pieces += placed
            self._ways_back.append((backward, positions, [piece.features for piece in placed]))

    @property
    def spent(self) -> bool:
        """Whether `backward` has run. An exchange keeps what it needs for that only once."""
        return not self._ways_back

    def concatenated(self) -> Tensor:
        """Pooled embeddings, side by side in the spec's order."""
        parts: dict[int, Tensor] = {}
        pieces, self._pieces = self._pieces, []
        for features, values in pieces:
            if _is_run(features):
                parts[features[0]] = values
            else:
                parts.update(zip(features, values.split(self._sizes(features), dim=1), strict=True))
        return parts[0] if len(parts) == 1 else torch.cat([parts[position] for position in sorted(parts)], dim=1)

    def per_feature(self) -> list[Tensor]:
        """Each feature's embeddings, as a tensor of its own that may be changed in place."""
        outputs: dict[int, Tensor] = {}
        pieces, self._pieces = self._pieces, []
        for features, values in pieces:
            parts = values.unsafe_split_with_sizes(self._sizes(features), int(self.plan.spec.pooled))
            outputs.update(zip(features, map(Tensor.contiguous, parts), strict=True))
        return [outputs[position] for position in range(len(outputs))]

    def backward(self, grads: Mapping[int, Tensor], used: Sequence[int]) -> None:
        """Record the gradients, which are by position or for `ALL`, of the features that are ``used``."""
        wanted = set(used)
        for backward, positions, pieces in self._ways_back:
            own = [index for index, position in enumerate(positions) if position in wanted]
            if own:
                with _output_dist(self.plan):
                    backward([self._gradient_of(features, grads) for features in pieces], own)
        if self.plan.exchanges:
            self._ways_back = []

    def columns(self, grad: Tensor) -> dict[int, Tensor]:
        return dict(enumerate(grad.split(self.plan.widths, dim=1)))

    def _gradient_of(self, features: list[int], grads: Mapping[int, Tensor]) -> Tensor:
        widths, pooled = self.plan.widths, self.plan.spec.pooled
        if ALL in grads:
            if _is_run(features):
                return grads[ALL].narrow(1, sum(widths[: features[0]]), sum(self._sizes(features)))
            grads = self.columns(grads[ALL])
        parts = [grads[position] if position in grads else self._zeros(position) for position in features]
        return parts[0] if len(parts) == 1 else side_by_side(parts) if pooled else torch.cat(parts)

    def _zeros(self, position: int) -> Tensor:
        rows = self.bags.batch if self.plan.spec.pooled else self.bags.counts[position]
        return torch.zeros(rows, self.plan.widths[position], dtype=torch.float32, device=self.bags.ids.device)

    def _sizes(self, features: list[int]) -> list[int]:
        sizes = self.plan.widths if self.plan.spec.pooled else self.bags.counts
        return [sizes[position] for position in features]


def _output_dist(plan: LookupPlan) -> Span:
    return span("output dist") if plan.exchanges else nullcontext()


def _is_run(positions: list[int]) -> bool:
    return positions == list(range(positions[0], positions[0] + len(positions)))
