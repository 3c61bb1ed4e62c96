"""The ways that ids reach a table, and embeddings and gradients travel back.

A sharding serves some features of a lookup in moves, so that the first three can run a step early: ``start``
(exchange the sizes), ``send`` and ``receive`` (the ids), and ``compute`` (look up, and send the embeddings back).
None of it is in the user's autograd graph.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_rec.strategies.exchange.input_dist import InputDist, PendingInputDist
from lightning_rec.strategies.exchange.output_dist import OutputDist
from lightning_rec.strategies.exchange.shard_lookup import ShardLookup, Used
from lightning_rec.strategies.fused_optim.gradients import Gradients
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec, JaggedIds
from lightning_rec.strategies.tables.kernels import Kernels


class Piece(NamedTuple):
    """The embeddings of some of a sharding's features: side by side if pooled, else one feature below another."""

    features: list[int]
    values: Tensor


Backward = Callable[[Sequence[Tensor], Used], None]
"""Takes a gradient for each piece to the shards, and records it there. Collective, where the sharding exchanges."""
Output = tuple[list[Piece], Backward]


class Sharding:
    checks_its_input = False

    def start(self, bags: JaggedIds) -> Any:
        return None

    def send(self, started: Any) -> Any:
        return None

    def receive(self, sent: Any) -> tuple[Any, list[Any]]:
        """What `compute` needs, and those of its parts that must be told which CUDA stream will use them."""
        return None, []

    def read_ahead(self, bags: JaggedIds, received: Any) -> None:
        """Have the disk fetch the rows that `compute` will read."""
        raise NotImplementedError

    def compute(self, bags: JaggedIds, received: Any, training: bool) -> Callable[[], Output]:
        """Start the work, and return a function that waits for it."""
        raise NotImplementedError


class LocalSharding(Sharding):
    """For tables that this rank holds in full."""

    def __init__(self, features: Sequence[FeatureSpec], pooled: bool, kernels: Kernels, gradients: Gradients) -> None:
        self._lookup = ShardLookup(features, pooled, kernels, gradients)
        self.checks_its_input = self._lookup.checks_its_input

    def start(self, bags: JaggedIds) -> Tensor:
        return bags.offsets

    def read_ahead(self, bags: JaggedIds, received: object) -> None:
        self._lookup.read_ahead(bags.ids, bags.offsets)

    def compute(self, bags: JaggedIds, received: None, training: bool) -> Callable[[], Output]:
        values, record = self._lookup(bags, training)

        def backward(grads: Sequence[Tensor], used: Used) -> None:
            record(grads[0], used)

        return lambda: ([Piece(list(range(bags.features)), values)], backward)


class TableWiseSharding(Sharding):
    """For pooled table-wise tables, which most plans are made of. ``positions`` are their places in the lookup."""

    def __init__(
        self, features: Sequence[FeatureSpec], positions: list[int], kernels: Kernels, gradients: Gradients
    ) -> None:
        holders = [feature.table.placement.shards[0].rank for feature in features]
        self._input_dist = InputDist(holders, kernels.ranks)
        self._lookup = ShardLookup(features, True, kernels, gradients)
        self._output_dist = OutputDist(holders, [f.table.width for f in features], positions, kernels.ranks)

    def start(self, bags: JaggedIds) -> PendingInputDist:
        return PendingInputDist(self._input_dist, bags)

    def send(self, started: PendingInputDist) -> PendingInputDist:
        started.send()
        return started

    def receive(self, sent: PendingInputDist) -> tuple[Any, list[Any]]:
        arrived = sent.receive()
        return (arrived, sent.batches), arrived.tensors() if arrived else []

    def read_ahead(self, bags: JaggedIds, received: tuple[JaggedIds | None, list[int]]) -> None:
        if arrived := received[0]:
            self._lookup.read_ahead(arrived.ids, arrived.offsets)

    def compute(
        self, bags: JaggedIds, received: tuple[JaggedIds | None, list[int]], training: bool
    ) -> Callable[[], Output]:
        (arrived, batches), output_dist = received, self._output_dist
        pooled, record = self._lookup(arrived or sum(batches), training)
        wait = output_dist.start(pooled, batches)

        def backward(grads: Sequence[Tensor], used: Used) -> None:
            record(output_dist.backward(grads, batches), used)

        return lambda: ([Piece(s.features, rows) for s, rows in zip(output_dist.strips, wait(), strict=True)], backward)
