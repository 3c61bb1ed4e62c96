"""Holds the gradients of fused tables as recorded lookups, from backward until they are zeroed."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.fused_optim.recorded_grad import RecordedGrad
from lightning_rec.strategies.fused_optim.replicas import average_over_ranks
from lightning_rec.strategies.tables.table import ShardedTable, direct_use_error
from lightning_rec.tbe.backends.native import NativeKernel
from lightning_rec.tbe.rows import lookup_of_rows, sum_per_row
from lightning_rec.tbe.spec import Gradient, Lookup

_MOST_TRAVELLING = 4


class Gradients:
    """Every rank has an entry for each table with a gradient, also for a table of which it holds nothing.

    That keeps the ranks in step, because whatever needs a gradient's values is collective.
    """

    def __init__(self, tables: Iterable[ShardedTable], ranks: Ranks, kernel: NativeKernel) -> None:
        self._ranks, self._kernel = ranks, kernel
        self._stand_ins = {table: RecordedGrad(table, self) for table in tables}
        self._gradients: dict[ShardedTable, Gradient] = {}
        self._unshared: dict[ShardedTable, list[Lookup]] = {}
        """Lookups of replicated tables that the other ranks have not been told of."""
        self._squares: dict[ShardedTable, Tensor] = {}
        self._travelling: deque[dist.Work] = deque()
        self.version = 0
        """Rises with every backward and every update."""

    def record(self, tables: Iterable[ShardedTable], lookup: Lookup | None) -> None:
        """Add a lookup, or nothing where this rank holds none of the rows, to the gradients of these tables."""
        self.version += 1
        held = set(lookup.layout.tables) if lookup else set()
        for table in tables:
            if self.exists(table):
                self._make_additive(table)
            else:
                self.zero(table)
                table.parameter.grad = self._stand_ins[table]
            if self._ranks.size > 1 and table.placement.replicated:
                assert lookup is not None
                self._unshared.setdefault(table, []).append(lookup)
            elif lookup is not None and table.local in held:
                self._gradients[table].lookups.append(lookup)
        self._squares.clear()

    def expect(self, exchange: dist.Work) -> None:
        """Read no recorded gradient until this has ended."""
        self._travelling.append(exchange)
        # An exchange keeps its buffers, and a table may see any number of backward passes without a step.
        if len(self._travelling) > _MOST_TRAVELLING:
            self._travelling.popleft().wait()

    def exists(self, table: ShardedTable) -> bool:
        grad = table.parameter.grad
        if grad is not None and grad is not self._stand_ins[table]:
            raise direct_use_error(table.name)
        return grad is not None

    def final(self, tables: Sequence[ShardedTable]) -> list[Gradient]:
        """The gradients of the global batch, for this rank's shards."""
        self._share()
        return [self._gradients[table] for table in tables]

    def zero(self, table: ShardedTable) -> None:
        self._gradients[table] = Gradient(table.local)
        self._unshared.pop(table, None)
        self._squares.pop(table, None)

    def scale(self, table: ShardedTable, factor: Tensor | float) -> None:
        if self._gradients[table].clip < math.inf:
            self._make_additive(table)
        gradient = self._gradients[table]
        if gradient.scale is None:
            gradient.scale = torch.ones((), device=self._ranks.device)
        gradient.scale = gradient.scale * (factor.reshape(()).float() if isinstance(factor, Tensor) else factor)

    def clip(self, table: ShardedTable, limit: float) -> None:
        gradient = self._gradients[table]
        gradient.clip = min(gradient.clip, limit)

    def norm(self, table: ShardedTable, order: float = 2.0) -> Tensor:
        """The norm of the whole table's gradient, over all ranks."""
        self._share()
        gradient = self._gradients[table]
        if order != 2.0 or gradient.clip < math.inf:
            return self._norm_of_rows(table, order)
        if table not in self._squares:
            self._measure()
        norm = self._squares[table].sqrt().float()
        return norm if gradient.scale is None else norm * gradient.scale.abs()

    def _measure(self) -> None:
        """Find the squared norms of all tables at once, since whoever asks for one goes on to ask for the rest."""
        by_dtype: dict[torch.dtype, list[ShardedTable]] = defaultdict(list)
        for table in self._gradients:
            if self.exists(table):
                by_dtype[table.dtype].append(table)
        tables = [table for same in by_dtype.values() for table in same]
        squares = torch.cat([self._kernel.squared_norms(self.final(same)) for same in by_dtype.values()])
        total = squares.clone()
        if self._ranks.size > 1:
            dist.all_reduce(total)
        for table, own, summed in zip(tables, squares, total, strict=True):
            self._squares[table] = own if table.replicated else summed

    def _norm_of_rows(self, table: ShardedTable, order: float) -> Tensor:
        sizes = torch.nn.functional.pad(sum_per_row(self._gradients[table])[1].flatten(), (0, 1)).abs().double()
        largest = order == math.inf
        total = sizes.max() if largest else sizes.pow(order).sum()
        if not table.replicated:
            dist.all_reduce(total, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM)
        return (total if largest else total.pow(1 / order)).float()

    def _make_additive(self, table: ShardedTable) -> None:
        """Apply a scale or clip to what has been recorded, so that it does not reach what comes later."""
        gradient = self._gradients[table]
        if gradient.scale is not None or gradient.clip < math.inf:
            self._share()
            rows = lookup_of_rows(table.local, *sum_per_row(gradient))
            self._gradients[table] = replace(gradient, lookups=[rows], scale=None, clip=math.inf)
            self._squares.pop(table, None)

    def _share(self) -> None:
        while self._travelling:
            self._travelling.popleft().wait()
        unshared = {table: lookups for table, lookups in self._unshared.items() if self.exists(table)}
        self._unshared.clear()
        if unshared:
            local = [Gradient(table.local, lookups) for table, lookups in unshared.items()]
            for table, lookup in zip(unshared, average_over_ranks(local, self._kernel), strict=True):
                self._gradients[table].lookups.append(lookup)
