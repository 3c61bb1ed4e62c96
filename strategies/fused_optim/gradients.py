"""Holds the gradients of fused tables as recorded lookups, from backward until they are zeroed."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rec._common.ranks import Ranks, digest
from lightning_rec._common.rendezvous import Rendezvous, Request
from lightning_rec._compat.torch import after_backward
from lightning_rec.strategies.fused_optim.recorded_grad import RecordedGrad, TableGradient
from lightning_rec.strategies.fused_optim.replicas import average_over_ranks
from lightning_rec.strategies.tables.table import ShardedTable, direct_use_error, unguarded
from lightning_rec.tbe.backends.native import NativeKernel
from lightning_rec.tbe.rows import sum_per_row
from lightning_rec.tbe.spec import Gradient, Lookup


class Backlog(Protocol):
    """Gradients that wait on the rank whose backward made them."""

    def __bool__(self) -> bool: ...

    def summary(self) -> Any: ...

    def exchange(self, summaries: Sequence[Any]) -> None: ...


class Gradients:
    """After a `synchronized` backward pass, every rank has a gradient for the same tables."""

    backlog: Backlog

    def __init__(self, tables: Iterable[ShardedTable], ranks: Ranks, kernel: NativeKernel) -> None:
        self._tables, self._ranks, self._kernel = list(tables), ranks, kernel
        self._numbers = {table: number for number, table in enumerate(self._tables)}
        self._averaged = [table for table in self._tables if ranks.size > 1 and table.replicated]
        self._rendezvous = Rendezvous.of(ranks)
        self._server = self._rendezvous.register(self)
        self.version = 0
        """Rises with every update."""

    def current(self, table: ShardedTable) -> TableGradient | None:
        grad = table.parameter.grad
        if grad is None:
            return None
        if type(grad) is not RecordedGrad or grad.record.table is not table:
            raise direct_use_error(table.name)
        return grad.record

    def exists(self, table: ShardedTable) -> bool:
        return self.current(table) is not None

    def open(self, table: ShardedTable) -> TableGradient:
        """The table's gradient, ready to be added to."""
        record = self.current(table)
        if record is None:
            record = TableGradient(table)
            table.parameter.grad = RecordedGrad(record, self)
        else:
            record.make_additive()
            record.squares = None
        return record

    def add(self, tables: Iterable[ShardedTable], lookup: Lookup | None) -> None:
        """Add a lookup, or nothing where this rank holds none of the rows, to the gradients of these tables."""
        held = set(lookup.layout.tables) if lookup else set()
        for table in tables:
            record = self.open(table)
            if lookup is not None and table.local in held:
                averaged = self._ranks.size > 1 and table.replicated
                (record.of_this_rank if averaged else record.lookups).append(lookup)

    @contextmanager
    def synchronized(self, loss: Tensor, replicas: bool) -> Iterator[None]:
        """For the backward pass of this loss. Brings every gradient to its shards; replicated tables can wait."""
        if self._ranks.size == 1:
            yield
            return
        waiting = [True]

        def synchronize() -> None:
            if waiting:
                waiting.clear()
                self._exchange(self._agree("the end of backward"), replicas)

        # Before DDP waits for its buckets. So they travel meanwhile, and this rank still serves one that recomputes
        # a checkpointed lookup.
        with loss.register_hook(lambda _: after_backward(synchronize)) if loss.requires_grad else nullcontext():
            yield
        synchronize()

    def _agree(self, place: str) -> list[Any]:
        with unguarded():
            return self._rendezvous.gather(place, lambda: (self.backlog.summary(), self._to_average()))

    def _exchange(self, everyones: list[Any], replicas: bool = True) -> None:
        with unguarded(), torch.no_grad():
            self.backlog.exchange([summary for summary, _ in everyones])
            numbers = {number for _, numbers in everyones for number in numbers}.union(self._to_average())
            records = [self.open(self._tables[number]) for number in sorted(numbers)]
            if replicas and records:
                own = [Gradient(record.table.local, record.of_this_rank) for record in records]
                for record, lookup in zip(records, average_over_ranks(own, self._kernel, self._ranks), strict=True):
                    record.lookups.append(lookup)
            for record in records:
                record.awaits_average = not replicas
                if replicas:
                    record.of_this_rank = []

    def _to_average(self) -> list[int]:
        records = filter(None, map(self.current, self._averaged))
        return [self._numbers[record.table] for record in records if record.of_this_rank or record.awaits_average]

    def _is_unsettled(self) -> bool:
        with unguarded():
            return self._ranks.size > 1 and bool(self.backlog or self._to_average())

    def begin_update(self, tables: Sequence[ShardedTable]) -> None:
        """Call before each optimizer's step, with its tables. No rank changes a shard that another still reads."""
        if tables and self._ranks.size > 1:
            place = f"the optimizer step of '{tables[0].name}'"
            everyones = self._rendezvous.gather(place, lambda: (self._is_unsettled(), list(map(self.exists, tables))))
            if any(unsettled for unsettled, _ in everyones):
                self._exchange(self._agree(place))
                everyones = self._rendezvous.gather(place, lambda: (False, list(map(self.exists, tables))))
            for table, *exists in zip(tables, *(exists for _, exists in everyones), strict=True):
                if any(exists) and not all(exists):
                    raise RuntimeError(
                        f"The ranks are out of step: rank {exists.index(False)} dropped the gradient of table "
                        f"'{table.name}', and rank {exists.index(True)} kept it. Zero gradients on every rank alike."
                    )

    def final(self, tables: Sequence[ShardedTable]) -> list[Gradient]:
        """The gradients of the global batch, for this rank's shards. `begin_update` comes first."""
        return [record.gradient for record in map(self.current, tables) if record is not None]

    def scale(self, table: ShardedTable, factor: Tensor | float) -> None:
        record = self.current(table)
        assert record is not None
        self.settle()
        record.scale(factor)

    def settle(self) -> None:
        """Make sure that no part of a gradient is still on its way. The other ranks need not be doing the same."""
        if self._is_unsettled():
            self._ask(("settle",), "the tables' gradients")

    def norm(self, record: TableGradient, order: float) -> Tensor:
        """The norm of the whole table's gradient, over all ranks."""
        self.settle()
        gradient, table = record.gradient, record.table
        with unguarded():
            is_current = self.current(table) is record
        by_kernel = is_current and order == 2.0 and gradient.clip == math.inf
        if not by_kernel:
            if table.replicated:
                return self._norm_of_rows(record, order)
            if is_current:
                norm: Tensor = self._ask(("rows", self._numbers[table], order), f"the gradient of '{table.name}'")
                return norm
            self._rendezvous.meet(f"the norm of an earlier gradient of '{table.name}'")
            return self._norm_of_rows(record, order)
        if record.squares is None:
            self._ask(("squares",), "the norms of the tables' gradients")
        assert record.squares is not None
        norm = record.squares.sqrt().float()
        return norm if gradient.scale is None else norm * gradient.scale.abs()

    def _ask(self, job: tuple[Any, ...], what: str) -> Any:
        request = Request(self._server, job, what, digest(job))
        return self._rendezvous.ask(request, partial(self.serve, job), if_all_ask=partial(self._run, job))

    def serve(self, job: tuple[Any, ...]) -> Any:
        if job != ("settle",) and len(set(self._ranks.gather(self._edits()))) > 1:
            raise RuntimeError(
                "The ranks are out of step: only some asked for the norm of a table's gradient, and the others have "
                "gone on to change it. Make that call on every rank."
            )
        return self._run(job)

    def state(self) -> None:
        """`serve` checks for itself, since gradients that have not settled may differ."""

    def _edits(self) -> tuple[Any, ...]:
        with unguarded():
            return tuple(r and (r.gradient.scale is None, r.gradient.clip) for r in map(self.current, self._tables))

    def _run(self, job: tuple[Any, ...]) -> Any:
        with unguarded(), torch.no_grad():
            match job:
                case ("settle",):
                    return self._exchange(self._agree("a read of the tables' gradients"))
                case ("rows", number, order):
                    record = self.current(self._tables[number])
                    assert record is not None
                    return self._norm_of_rows(record, order)
                case _:
                    return self._measure()

    def _measure(self) -> None:
        """Find the squared norms of all tables at once, since whoever asks for one goes on to ask for the rest."""
        by_dtype: dict[torch.dtype, list[TableGradient]] = defaultdict(list)
        for record in filter(None, map(self.current, self._tables)):
            by_dtype[record.table.dtype].append(record)
        squares = torch.cat([self._kernel.squared_norms([r.gradient for r in same]) for same in by_dtype.values()])
        total = self._ranks.sum(squares.clone())
        for record, own, summed in zip((r for same in by_dtype.values() for r in same), squares, total, strict=True):
            record.squares = own if record.table.replicated else summed

    def _norm_of_rows(self, record: TableGradient, order: float) -> Tensor:
        sizes = torch.nn.functional.pad(sum_per_row(record.gradient)[1].flatten(), (0, 1)).abs().double()
        largest = order == math.inf
        total = sizes.max() if largest else sizes.pow(order).sum()
        if not record.table.replicated:
            dist.all_reduce(total, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, self._ranks.group)
        return (total if largest else total.pow(1 / order)).float()
