"""One value of a fused table's gradient, for this rank's shard."""

import math
from collections.abc import Callable, Hashable
from weakref import ref

import torch
from torch import Tensor

from lightning_rec.strategies.tables.table import ShardedTable
from lightning_rec.strategies.weights.tensor import TableTensor
from lightning_rec.strategies.weights.values import Values
from lightning_rec.tbe.rows import lookup_of_rows, sum_per_row
from lightning_rec.tbe.spec import Gradient, Lookup

_MANY = 8


class TableGradient:
    """Recorded lookups, until someone needs its values or adds a dense term. From then on it is one dense tensor.

    What is ``pending`` is still this rank's own, and waits to be averaged over the ranks.
    """

    def __init__(self, table: ShardedTable, dense: Tensor | None = None) -> None:
        self.table = table
        self._recorded, self._dense = Gradient(table.local), dense
        self._looked_up: list[Tensor] = []
        self._shown: Callable[[], Values | None] = lambda: None
        self.pending_lookups: list[Lookup] = []
        self.pending_dense: Tensor | None = None
        self.pending_sums: dict[int, Tensor] = {}
        self.awaits_average = False
        self.token = object()
        """Zeroing replaces it, which cancels what backward has left for this gradient but not delivered."""
        self.squares: Tensor | None = None
        """The squared norm over all shards, once it has been measured."""
        self.agreed_in = 0
        """The ranks' last round about it, which tells it from the table's earlier gradients."""
        self.edits: Hashable = 0
        """The same on all ranks that have done the same to it."""

    @property
    def is_dense(self) -> bool:
        return self._dense is not None

    def for_kernel(self) -> Gradient:
        if self._dense is None:
            return self._recorded
        rows = torch.arange(len(self._dense), device=self._dense.device)
        if self.table.lazy:
            moves = self._dense.any(dim=1)
            for looked_up in self._looked_up:
                moves[looked_up] = True
            rows = rows.where(moves, -1)
        return Gradient(self.table.local, [lookup_of_rows(self.table.local, rows, self._dense.detach())])

    def add(self, lookup: Lookup) -> None:
        self.squares = None
        if self._dense is None:
            self.make_additive()
            self._recorded.lookups.append(lookup)
        else:
            self._fold_in(Gradient(self.table.local, [lookup]))

    def add_dense(self, values: Tensor) -> None:
        self.squares = None
        self.dense().add_(values)

    def dense(self) -> Tensor:
        if self._dense is None:
            weight = self.table.local.weight
            with torch.inference_mode(False):
                self._dense = torch.zeros(weight.shape, dtype=torch.float32, device=weight.device)
            self._fold_in(self._recorded)
            self._recorded = Gradient(self.table.local)
        return self._dense

    @torch.no_grad()
    def _fold_in(self, gradient: Gradient) -> None:
        if gradient.lookups:
            rows, sums = sum_per_row(gradient)
            self.dense().index_add_(0, rows, sums)
            self._looked_up += [rows] if self.table.lazy else []

    def shown(self) -> Tensor:
        """As a tensor of the table's shape, through which it can be changed."""
        held = self.table.held
        if held is None:
            return self.dense()
        # They hold this record, and a cycle would keep the dense gradient until the next collection.
        values = self._shown() or Values(self.dense(), held.spread, held.table, held.most_bytes, None, self)
        self._shown = ref(values)
        return TableTensor(values)

    def key(self) -> Hashable:
        return "gradient", self.table.path, self.agreed_in, self.edits

    def wrote(self, edit: int) -> None:
        self.squares, self.edits = None, hash((self.edits, edit))

    def scale(self, factor: Tensor | float) -> None:
        factor = factor.detach().reshape(()).float() if isinstance(factor, Tensor) else factor
        squares, recorded = self.squares, self._recorded
        if self._dense is not None:
            self._dense.mul_(factor)
        else:
            if recorded.clip < math.inf:
                self.make_additive()
            if recorded.scale is None:
                recorded.scale = torch.ones((), dtype=torch.float32, device=recorded.table.weight.device)
            recorded.scale = recorded.scale * factor
        self.wrote(1)
        self.squares = None if squares is None else squares * factor * factor

    def clip(self, limit: float) -> None:
        if self._dense is not None:
            self._dense.clamp_(-limit, limit)
        self._recorded.clip = min(self._recorded.clip, limit)
        self.wrote(2)

    def zero(self) -> None:
        """Keeps the dense tensor, which someone may hold."""
        if self._dense is not None:
            self._dense.zero_()
        self._recorded, self._looked_up = Gradient(self.table.local), []
        self.pending_lookups, self.pending_dense, self.pending_sums, self.awaits_average = [], None, {}, False
        self.token = object()
        self.wrote(3)

    def compact(self) -> None:
        """Sum the lookups for each row, if there are many."""
        if len(self._recorded.lookups) > _MANY:
            self._recorded = Gradient(
                self.table.local, [lookup_of_rows(self.table.local, *sum_per_row(self._recorded))]
            )

    def make_additive(self) -> None:
        """Apply a scale or clip to what has been recorded, so that it does not reach what comes later."""
        recorded = self._recorded
        if recorded.scale is not None or recorded.clip < math.inf:
            self._recorded = Gradient(recorded.table, [lookup_of_rows(recorded.table, *sum_per_row(recorded))])
