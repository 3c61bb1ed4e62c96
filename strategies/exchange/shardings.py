"""The ways that ids reach a table: on this rank, through an exchange, or through the table's own module.

A route serves some features of a lookup in three moves, so that the first two can run a step early: ``start``
(exchange the sizes), ``send`` (exchange the ids) and ``compute`` (look up, and send the embeddings back).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

from lightning_rec.strategies.exchange.input_dist import InputDist, PendingInputDist
from lightning_rec.strategies.exchange.output_dist import OutputDist
from lightning_rec.strategies.exchange.shard_lookup import ShardLookup, Used
from lightning_rec.strategies.exchange.torchrec_dist import RoutedTable, make_router
from lightning_rec.strategies.fused_optim.gradients import Gradients
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec, JaggedIds
from lightning_rec.strategies.tables.kernels import Kernels
from lightning_rec.strategies.tables.table import ShardedTable


class Piece(NamedTuple):
    """The embeddings of some of a route's features: side by side if pooled, else one feature below another."""

    features: list[int]
    values: Tensor


class Sharding:
    checks_its_input = False

    def start(self, bags: JaggedIds) -> Any:
        return None

    def send(self, started: Any) -> Any:
        return None

    def receive(self, sent: Any) -> tuple[Any, list[Any]]:
        """What `compute` needs, and those of its parts that must be told which CUDA stream will use them."""
        return None, []

    def compute(self, bags: JaggedIds, received: Any, used: Used) -> Callable[[], list[Piece]]:
        """Start the work, and return a function that waits for it."""
        raise NotImplementedError


class LocalSharding(Sharding):
    """For tables that this rank holds in full."""

    def __init__(self, sources: Sequence[FeatureSpec], pooled: bool, kernels: Kernels, gradients: Gradients) -> None:
        self._lookup = ShardLookup(sources, pooled, kernels, gradients)
        self.checks_its_input = self._lookup.checks_its_input

    def start(self, bags: JaggedIds) -> Tensor:
        return bags.offsets

    def compute(self, bags: JaggedIds, received: None, used: Used) -> Callable[[], list[Piece]]:
        pieces = [Piece(list(range(bags.features)), self._lookup(bags, used))]
        return lambda: pieces


class UnfusedSharding(Sharding):
    """For the tables of a collection that stay ordinary parameters."""

    def __init__(self, sources: Sequence[FeatureSpec], pooled: bool) -> None:
        self._modules, self._pooled = [source.table.module for source in sources], pooled

    def compute(self, bags: JaggedIds, received: None, used: Used) -> Callable[[], list[Piece]]:
        pieces = []
        for index, module in enumerate(self._modules):
            own = bags.select([index])
            if self._pooled:
                values = module(own.ids, own.offsets, own.weights)
            else:
                values = module(own.ids) if isinstance(module, nn.Embedding) else module.weight[own.ids]
            pieces.append(Piece([index], values.float()))
        return lambda: pieces


class _Receiver(nn.Module):
    """The lookup behind a TorchRec sharded module."""

    def __init__(self, lookup: ShardLookup) -> None:
        super().__init__()
        self.lookup = lookup
        self.used: Used = None

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        count = len(features.keys())
        if not count:
            return self.lookup(features.stride(), self.used)
        return self.lookup(
            JaggedIds(features.values(), count, features.offsets(), features.weights_or_none()), self.used
        )


class TorchRecSharding(Sharding):
    """For sharded tables of one kind, through TorchRec. The features of each table must be next to each other."""

    def __init__(
        self, sources: Sequence[FeatureSpec], pooled: bool, weighted: bool, kernels: Kernels, gradients: Gradients
    ) -> None:
        self._sources, self._device = sources, kernels.ranks.device
        self._keys = [str(index) for index in range(len(sources))]
        # TorchRec has no table-row-wise sequences, so each id travels as a bag of its own.
        self._as_bags = not pooled and sources[0].table.placement.kind == "table_row_wise"
        self._pooled = pooled or self._as_bags
        tables: dict[ShardedTable, RoutedTable] = {}
        for key, (_, table, _) in zip(self._keys, sources, strict=True):
            tables.setdefault(table, (table.rows, table.width, table.placement, []))[3].append(key)
        self._receiver = _Receiver(ShardLookup(sources, self._pooled, kernels, gradients))
        self._router = make_router(list(tables.values()), self._pooled, weighted, self._receiver, kernels.ranks)
        self._divides = any(source.mean and source.table.placement.splits_rows for source in sources)

    def start(self, bags: JaggedIds) -> tuple[Any, Any]:
        offsets = bags.in_runs_of(1) if self._as_bags else bags.offsets
        features = KeyedJaggedTensor(
            self._keys, bags.ids, bags.weights, offsets.diff(), offsets, length_per_key=bags.counts
        )
        context = self._router.create_context()
        return context, self._router.input_dist(context, features)

    def send(self, started: tuple[Any, Any]) -> tuple[Any, Any]:
        return started[0], started[1].wait()

    def receive(self, sent: tuple[Any, Any]) -> tuple[Any, list[Any]]:
        received = [sent[0], sent[1].wait()]
        return received, received

    def compute(self, bags: JaggedIds, received: list[Any], used: Used) -> Callable[[], list[Piece]]:
        self._receiver.used = used
        output = self._router.compute_and_output_dist(*received)
        return lambda: self._pieces(bags, output.wait())

    def _pieces(self, bags: JaggedIds, output: Any) -> list[Piece]:
        if self._as_bags:
            counts = bags.counts
            return [Piece([int(key)], rows[: counts[int(key)]].contiguous()) for key, rows in output.to_dict().items()]
        if not self._pooled:
            return [Piece([int(key)], jagged.values()) for key, jagged in output.items()]
        order, values = [int(key) for key in output.keys()], output.values()  # noqa: SIM118
        if self._divides:
            lengths = bags.lengths().clamp(min=1)
            divisors = [
                (lengths[index] if source.mean else torch.ones_like(lengths[index]))[:, None].expand(
                    -1, source.table.width
                )
                for index, source in ((index, self._sources[index]) for index in order)
            ]
            values = values / torch.cat(divisors, dim=1)
        return [Piece(order, values)]


class TableWiseSharding(Sharding):
    """For pooled table-wise tables, which most plans are made of. ``positions`` are their places in the lookup."""

    def __init__(
        self, sources: Sequence[FeatureSpec], positions: list[int], kernels: Kernels, gradients: Gradients
    ) -> None:
        holders = [source.table.placement.shards[0].rank for source in sources]
        self._input_dist = InputDist(holders)
        self._lookup = ShardLookup(sources, True, kernels, gradients)
        self._output_dist = OutputDist(holders, [source.table.width for source in sources], positions, gradients)

    def start(self, bags: JaggedIds) -> PendingInputDist:
        return PendingInputDist(self._input_dist, bags)

    def send(self, started: PendingInputDist) -> PendingInputDist:
        started.send()
        return started

    def receive(self, sent: PendingInputDist) -> tuple[Any, list[Any]]:
        arrived = sent.receive()
        return (arrived, sent.batches), arrived.tensors() if arrived else []

    def compute(
        self, bags: JaggedIds, received: tuple[JaggedIds | None, list[int]], used: Used
    ) -> Callable[[], list[Piece]]:
        arrived, batches = received
        wait = self._output_dist.start(self._lookup(arrived or sum(batches), used), batches)
        return lambda: [
            Piece(strip.features, rows) for strip, rows in zip(self._output_dist.strips, wait(), strict=True)
        ]
