"""The sharding of every kind whose input dist and output dist are TorchRec's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torchrec import KeyedJaggedTensor

from lightning_rec.strategies.exchange.shard_lookup import Record, ShardLookup, Used
from lightning_rec.strategies.exchange.shardings import Output, Piece, Sharding
from lightning_rec.strategies.exchange.torchrec_dist import RoutedTable, make_router
from lightning_rec.strategies.fused_optim.gradients import Gradients
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec, JaggedIds
from lightning_rec.strategies.tables.kernels import Kernels
from lightning_rec.strategies.tables.table import ShardedTable


class _Receiver(nn.Module):
    """The lookup behind a TorchRec sharded module. Its result is the leaf of a graph that holds the output dist."""

    def __init__(self, lookup: ShardLookup) -> None:
        super().__init__()
        self.lookup = lookup
        self.results: list[tuple[Tensor, Record]] = []

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        count, training = len(features.keys()), torch.is_grad_enabled()
        bags = count and JaggedIds(features.values(), count, features.offsets(), features.weights_or_none())
        with torch.no_grad():
            values, record = self.lookup(bags or features.stride(), training)
        self.results.append((values.detach().requires_grad_(training), record))
        return self.results[-1][0]


class TorchRecSharding(Sharding):
    """For sharded tables of one kind. The features of each table must be next to each other."""

    def __init__(
        self, features: Sequence[FeatureSpec], pooled: bool, weighted: bool, kernels: Kernels, gradients: Gradients
    ) -> None:
        self._features = features
        self._keys = [str(index) for index in range(len(features))]
        # TorchRec has no table-row-wise sequences, so each id travels as a bag of its own.
        self._as_bags = not pooled and features[0].table.placement.kind == "table_row_wise"
        self._pooled = pooled or self._as_bags
        tables: dict[ShardedTable, RoutedTable] = {}
        for key, (_, table, *_) in zip(self._keys, features, strict=True):
            tables.setdefault(table, (table.rows, table.width, table.placement, []))[3].append(key)
        self._receiver = _Receiver(ShardLookup(features, self._pooled, kernels, gradients))
        self._router = make_router(list(tables.values()), self._pooled, weighted, self._receiver, kernels.ranks)
        self._divides = any(feature.mean and feature.table.placement.splits_rows for feature in features)

    def start(self, bags: JaggedIds) -> tuple[Any, Any]:
        if not bags.batch:
            # TorchRec divides by the batch size.
            bags = JaggedIds.empty(bags.features, bags.weights is not None, bags.ids.device)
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

    def read_ahead(self, bags: JaggedIds, received: list[Any]) -> None:
        (features,) = received[1]
        if features.keys():
            self._receiver.lookup.read_ahead(features.values(), features.offsets())

    def compute(self, bags: JaggedIds, received: list[Any], training: bool) -> Callable[[], Output]:
        with torch.set_grad_enabled(training), _own_graph():
            output = self._router.compute_and_output_dist(*received)
        leaf, record = self._receiver.results.pop()

        def wait() -> Output:
            with torch.set_grad_enabled(training), _own_graph():
                pieces = self._pieces(bags, output.wait())

            def backward(grads: Sequence[Tensor], used: Used) -> None:
                record(torch.autograd.grad([piece.values for piece in pieces], leaf, grads)[0], used)

            return pieces, backward

        return wait

    def _pieces(self, bags: JaggedIds, output: Any) -> list[Piece]:
        if self._as_bags:
            counts = bags.counts
            return [Piece([int(key)], rows[: counts[int(key)]].contiguous()) for key, rows in output.to_dict().items()]
        if not self._pooled:
            return [Piece([int(key)], jagged.values()) for key, jagged in output.items()]
        order, values = [int(key) for key in output.keys()], output.values()  # noqa: SIM118
        values = values if bags.batch else values[:0]
        if self._divides:
            lengths = bags.lengths().clamp(min=1)
            divisors = [
                (lengths[index] if mean else torch.ones_like(lengths[index]))[:, None].expand(-1, table.width)
                for index, (_, table, mean, _) in ((index, self._features[index]) for index in order)
            ]
            values = values / torch.cat(divisors, dim=1)
        return [Piece(order, values)]


def _own_graph() -> saved_tensors_hooks:
    """Keeps activation checkpointing around the user's call from counting what the output dist saves."""
    return saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
