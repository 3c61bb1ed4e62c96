"""One value of a fused table's gradient, for this rank's shard."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from weakref import ref

import torch
from torch import Tensor

from lightning_rec.strategies.tables.table import ShardedTable
from lightning_rec.strategies.weights.tensor import TableTensor
from lightning_rec.strategies.weights.values import Values
from lightning_rec.tbe.rows import lookup_of_rows, sum_per_row
from lightning_rec.tbe.spec import Gradient, Lookup

_MANY = 8


@dataclass(eq=False)
class Squares:
    """The squared norms of gradients that were measured together, in float64."""

    values: Tensor


class TableGradient:
    """Recorded lookups, until someone needs its values or adds a dense term. From then on it is one dense tensor.

    What is ``pending`` is still this rank's own, and waits to be averaged over the ranks.
    """

    def __init__(self, table: ShardedTable, dense: Tensor | None = None, lookups: Sequence[Lookup] = ()) -> None:
        self.table = table
        self.recorded, self.dense_values = Gradient(table.local, list(lookups)), dense
        self._looked_up: list[Tensor] = []
        self._shown: Callable[[], Values | None] | None = None
        self.pending_lookups: list[Lookup] = []
        self.pending_dense: Tensor | None = None
        self.pending_sums: dict[int, Tensor] = {}
        self.awaits_average = False
        self.token = object()
        """Zeroing replaces it, which cancels what backward has left for this gradient but not delivered."""
        self.squares: tuple[Squares, int] | None = None
        """Where its squared norm over all shards is, once that has been measured."""
        self.agreed_in = 0
        """The ranks' last round about it, which tells it from the table's earlier gradients."""
        self.edits: Hashable = 0
        """The same on all ranks that have done the same to it."""

    @property
    def is_dense(self) -> bool:
        return self.dense_values is not None

    def for_kernel(self) -> Gradient:
        if self.dense_values is None:
            return self.recorded
        rows = torch.arange(len(self.dense_values), device=self.dense_values.device)
        if self.table.lazy:
            moves = self.dense_values.any(dim=1)
            for looked_up in self._looked_up:
                moves[looked_up] = True
            rows = rows.where(moves, -1)
        return Gradient(self.table.local, [lookup_of_rows(self.table.local, rows, self.dense_values.detach())])

    def add(self, lookup: Lookup) -> None:
        self.squares = None
        if self.dense_values is None:
            self.make_additive()
            self.recorded.lookups.append(lookup)
        else:
            self._fold_in(Gradient(self.table.local, [lookup]))

    def add_dense(self, values: Tensor) -> None:
        self.squares = None
        self.dense().add_(values)

    def dense(self) -> Tensor:
        if self.dense_values is None:
            weight = self.table.local.weight
            with torch.inference_mode(False):
                self.dense_values = torch.zeros(weight.shape, dtype=torch.float32, device=weight.device)
            self._fold_in(self.recorded)
            self.recorded = Gradient(self.table.local)
        return self.dense_values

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
        values = (self._shown and self._shown()) or Values(
            self.dense(), held.spread, held.table, held.most_bytes, None, self
        )
        self._shown = ref(values)
        return TableTensor(values)

    def key(self) -> Hashable:
        return "gradient", self.table.path, self.agreed_in, self.edits

    def wrote(self, edit: int) -> None:
        self.squares, self.edits = None, hash((self.edits, edit))

    def clip(self, limit: float) -> None:
        if self.dense_values is not None:
            self.dense_values.clamp_(-limit, limit)
        self.recorded.clip = min(self.recorded.clip, limit)
        self.wrote(2)

    def zero(self) -> None:
        """Keeps the dense tensor, which someone may hold."""
        if self.dense_values is not None:
            self.dense_values.zero_()
        self.recorded, self._looked_up = Gradient(self.table.local), []
        self.pending_lookups, self.pending_dense, self.pending_sums, self.awaits_average = [], None, {}, False
        self.token = object()
        self.wrote(3)

    def compact(self) -> None:
        """Sum the lookups for each row, if there are many."""
        if len(self.recorded.lookups) > _MANY:
            self.recorded = Gradient(self.table.local, [lookup_of_rows(self.table.local, *sum_per_row(self.recorded))])

    def make_additive(self) -> None:
        """Apply a scale or clip to what has been recorded, so that it does not reach what comes later."""
        recorded = self.recorded
        if recorded.scale is not None or recorded.clip < math.inf:
            self.recorded = Gradient(recorded.table, [lookup_of_rows(recorded.table, *sum_per_row(recorded))])


def scale_all(records: Sequence[TableGradient], factor: Tensor | float) -> None:
    """Gradients that have been scaled and measured alike go on sharing a tensor, so this takes few launches."""
    factor = factor.detach().reshape(()).float() if isinstance(factor, Tensor) else factor
    for record in records:
        if record.dense_values is not None:
            record.dense_values.mul_(factor)
        elif record.recorded.clip < math.inf:
            record.make_additive()
    sparse = [record.recorded for record in records if record.dense_values is None]
    keys = list(map(id, [gradient.scale for gradient in sparse]))
    scales = {key: _times(gradient, factor) for key, gradient in dict(zip(keys, sparse, strict=True)).items()}
    for key, gradient in zip(keys, sparse, strict=True):
        gradient.scale = scales[key]
    squares = {old: Squares(old.values * factor * factor) for old in {r.squares[0] for r in records if r.squares}}
    for record, edits in zip(records, map(hash, [(record.edits, 1) for record in records]), strict=True):
        record.edits, record.squares = edits, record.squares and (squares[record.squares[0]], record.squares[1])


def _times(gradient: Gradient, factor: Tensor | float) -> Tensor:
    if gradient.scale is not None:
        return gradient.scale * factor
    return torch.ones((), dtype=torch.float32, device=gradient.table.weight.device) * factor


def for_kernels(records: Sequence[TableGradient]) -> list[Gradient]:
    return [record.recorded if record.dense_values is None else record.for_kernel() for record in records]
