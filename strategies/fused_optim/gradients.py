"""Holds the gradients of fused tables, from backward until they are zeroed, and keeps the ranks agreed on them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_rec._common.ranks import Ranks, digest
from lightning_rec._common.rendezvous import Rendezvous, Request
from lightning_rec._compat.torch import after_backward
from lightning_rec.strategies.fused_optim import norms
from lightning_rec.strategies.fused_optim.recorded_grad import RecordedGrad
from lightning_rec.strategies.fused_optim.replicas import average_over_ranks
from lightning_rec.strategies.fused_optim.table_gradient import TableGradient, for_kernels
from lightning_rec.strategies.tables.table import ShardedTable, unguarded
from lightning_rec.strategies.weights.collectives import Collectives
from lightning_rec.strategies.weights.tensor import TableTensor
from lightning_rec.strategies.weights.values import Values
from lightning_rec.tbe.backends.native import NativeKernel
from lightning_rec.tbe.spec import Gradient, Lookup


class Backlog(Protocol):
    """Gradients of lookups that wait on the rank whose backward made them."""

    def __bool__(self) -> bool: ...

    def summary(self) -> Any: ...

    def exchange(self, summaries: Sequence[Any]) -> None: ...


class _Pending(NamedTuple):
    """What one rank has to average of one table's gradient."""

    lookups: bool
    dense: bool
    sums: list[int]


class Gradients:
    """After a `synchronized` backward pass, every rank has a gradient for the same tables."""

    backlog: Backlog

    def __init__(self, tables: Iterable[ShardedTable], ranks: Ranks, kernel: NativeKernel) -> None:
        self._tables, self._ranks, self._kernel = list(tables), ranks, kernel
        self._numbers = {table: number for number, table in enumerate(self._tables)}
        self._rendezvous = Rendezvous.of(ranks)
        self._server = self._rendezvous.register(self)
        self._may_be_pending = self._have_met = False
        if ranks.size > 1:
            Collectives.of(ranks).lenders.add(self)

    def current(self, table: ShardedTable) -> TableGradient | None:
        grad = table.parameter.grad
        if grad is None or table.is_released:
            return None
        if type(grad) is RecordedGrad and grad.record.table is table:
            return grad.record
        # Autograd or the user has put a tensor there.
        is_usable = type(grad) is Tensor and (grad.layout, grad.dtype) == (torch.strided, torch.float32)
        if self._ranks.size == 1 and is_usable and grad.is_contiguous():
            return TableGradient(table, grad)
        record = TableGradient(table)
        self.add_dense(record, grad.record.shown() if type(grad) is RecordedGrad else grad)
        table.parameter.grad = RecordedGrad(record, self)
        return record

    def of(self, tables: Sequence[ShardedTable]) -> list[TableGradient | None]:
        """`current` for many tables, with no call for one whose gradient is ours or missing."""
        return [
            grad.record
            if type(grad) is RecordedGrad and grad.record.table is table and not table.is_released
            else None
            if grad is None
            else self.current(table)
            for table, grad in zip(tables, [table.parameter.grad for table in tables], strict=True)
        ]

    def open(self, table: ShardedTable) -> TableGradient:
        """The table's gradient, which is zero if it had none."""
        record = self.current(table)
        if record is None:
            record = TableGradient(table)
            table.parameter.grad = RecordedGrad(record, self)
        return record

    def add(self, tables: Sequence[ShardedTable], lookup: Lookup | None) -> None:
        """Add a lookup, or nothing where this rank holds none of the rows, to the gradients of these tables."""
        held = set(lookup.layout.tables) if lookup else set()
        is_alone, own = self._ranks.size == 1, [lookup] if lookup else []
        for table in tables:
            if is_alone and table.parameter.grad is None:
                table.parameter.grad = RecordedGrad(TableGradient(table, None, own), self)
                continue
            record = self.open(table)
            if not is_alone and table.replicated:
                assert lookup is not None
                record.pending_lookups.append(lookup)
                self._may_be_pending = True
                continue
            if lookup is not None and table.local in held:
                record.add(lookup)
            record.wrote(0)

    @torch.no_grad()
    def add_dense(self, record: TableGradient, grad: Tensor) -> None:
        """A whole tensor is this rank's own gradient. One that is sharded as the table is has been averaged."""
        held = record.table.held
        if isinstance(grad, TableTensor) and held is not None and grad.held.spread == held.spread:
            record.add_dense(grad.local)
            record.wrote(grad.held.key)
            return
        whole = grad.detach().to_dense()
        if self._ranks.size == 1:
            record.add_dense(whole)
        else:
            pending, self._may_be_pending = record.pending_dense, True
            record.pending_dense = (
                whole.to(torch.float32, copy=True).contiguous() if pending is None else pending.add_(whole)
            )

    def defer_sum(self, table: ShardedTable, number: int, grad: Tensor) -> None:
        """Note the gradient of a sum over the table's shards."""
        with unguarded():
            sums, self._may_be_pending = self.open(table).pending_sums, True
        sums[number] = sums[number] + grad if number in sums else grad.clone()

    @contextmanager
    def synchronized(self, loss: Tensor, replicas: bool) -> Iterator[None]:
        """For the backward pass of this loss. Brings every gradient to its shards; whole ones can wait."""
        if self._ranks.size == 1:
            yield
            return
        with unguarded():
            # Autograd would add this rank's own gradient to one that the user computed on the shards.
            for table in self._tables:
                if isinstance(table.parameter.grad, TableTensor):
                    self.current(table)
        waiting = [True]

        def synchronize() -> None:
            if waiting:
                waiting.clear()
                self._synchronize("the end of backward", replicas)

        # Before DDP waits for its buckets. So they travel meanwhile, and this rank still serves one that recomputes
        # a checkpointed lookup.
        with loss.register_hook(lambda _: after_backward(synchronize)) if loss.requires_grad else nullcontext():
            yield
        synchronize()

    def _pending(self) -> dict[int, _Pending]:
        return {
            number: _Pending(
                bool(record.pending_lookups), record.pending_dense is not None, sorted(record.pending_sums)
            )
            for number, record in enumerate(self.of(self._tables))
            if record is not None
            and (
                record.pending_lookups
                or record.pending_sums
                or record.awaits_average
                or record.pending_dense is not None
            )
        }

    def _synchronize(self, place: str, replicas: bool = True) -> None:
        with unguarded(), torch.no_grad():
            everyones = self._rendezvous.gather(place, lambda: (self.backlog.summary(), self._pending()))
            agreed_in = self._rendezvous.position().rounds
            self.backlog.exchange([summary for summary, _ in everyones])
            # The exchange adds to replicated tables that shared a lookup with sharded ones.
            pending = [*(pending for _, pending in everyones), self._pending() if self._may_be_pending else {}]
            with_lookups = []
            for number in sorted(set().union(*pending)):
                record, ranks = self.open(self._tables[number]), [each[number] for each in pending if number in each]
                self._average_sums(record, sorted({sum for rank in ranks for sum in rank.sums}))
                record.awaits_average = not replicas
                if replicas and any(rank.dense for rank in ranks):
                    self._average_dense(record)
                if replicas and any(rank.lookups for rank in ranks):
                    with_lookups.append(record)
            if with_lookups:
                own = [Gradient(record.table.local, record.pending_lookups) for record in with_lookups]
                for record, lookup in zip(
                    with_lookups, average_over_ranks(own, self._kernel, self._ranks), strict=True
                ):
                    record.pending_lookups = []
                    record.add(lookup)
            self._may_be_pending, self._have_met = not replicas, False
            for record in filter(None, self.of(self._tables)):
                record.agreed_in = agreed_in

    def _average_sums(self, record: TableGradient, numbers: list[int]) -> None:
        for number in numbers:
            total = Collectives.of(self._ranks).sums[number]
            grad = record.pending_sums.pop(number, None)
            grad = torch.zeros(total.shape(), dtype=total.dtype, device=self._ranks.device) if grad is None else grad
            mean = self._ranks.sum(grad.contiguous()) / self._ranks.size
            record.add_dense(total.gradient_on_shard(record.table, mean))
            record.wrote(0)

    def _average_dense(self, record: TableGradient) -> None:
        table, whole = record.table, record.pending_dense
        if whole is None:
            whole = torch.zeros(table.rows, table.width, dtype=torch.float32, device=self._ranks.device)
        own = self._ranks.sum(whole)[table.placement.shard_of(self._ranks.rank).slices]
        record.add_dense(own.div_(self._ranks.size))
        record.pending_dense = None
        record.wrote(0)

    def _is_unsettled(self) -> bool:
        with unguarded():
            return bool(self.backlog or (self._may_be_pending and self._pending()))

    def begin_update(self, tables: Sequence[ShardedTable]) -> None:
        """Call before each optimizer's step, with its tables. No rank changes a shard that another still reads."""
        if not tables or self._ranks.size == 1:
            return

        def standing() -> tuple[list[bool], list[int], bool]:
            return list(map(bool, self.of(tables))), [table.edits for table in tables], self._is_unsettled()

        place = f"the optimizer step of '{tables[0].name}'"
        everyones = self._rendezvous.gather(place, standing)
        if any(unsettled for _, _, unsettled in everyones):
            self._synchronize(place)
            everyones = self._rendezvous.gather(place, standing)
        for index, table in enumerate(tables) if any(other != everyones[0] for other in everyones) else ():
            exists = [exists[index] for exists, _, _ in everyones]
            if any(exists) and not all(exists):
                raise RuntimeError(
                    f"The ranks are out of step: rank {exists.index(False)} dropped the gradient of table "
                    f"'{table.name}', and rank {exists.index(True)} kept it. Zero gradients on every rank alike."
                )
            if len({edits[index] for _, edits, _ in everyones}) > 1:
                raise RuntimeError(
                    f"The ranks are out of step: they changed the weight of table '{table.name}' in different ways. "
                    "It is sharded, so make the same change on every rank."
                )

    def final(self, records: Sequence[TableGradient]) -> list[Gradient]:
        """The gradients of the global batch, for an update of this rank's shards. `begin_update` comes first."""
        for record in records:
            record.table.writes += 1
        return for_kernels(records)

    def settle(self) -> None:
        """Make sure that no part of a gradient is still on its way. The other ranks need not be doing the same."""
        if self._ranks.size > 1 and self._is_unsettled():
            self._ask(("settle",), "the tables' gradients")

    def before_edit(self, *records: TableGradient) -> None:
        """Let a rank that still wants the unchanged gradients have them. Once will do for all tables of a step."""
        self.settle()
        if not self._have_met and [record for record in records if record.table.held is not None]:
            self._have_met = True
            self._rendezvous.meet("a change to the tables' gradients")

    def norm(self, record: TableGradient, order: float) -> Tensor:
        """The norm of the whole table's gradient, over all ranks."""
        self.settle()
        with unguarded():
            is_current = self.current(record.table) is record
        table = record.table
        if table.replicated and (order != 2.0 or record.is_dense or not is_current):
            return norms.of_rows(record, order, self._ranks)
        if order != 2.0 or not is_current:
            job = "rows", self._numbers[table], order
            norm: Tensor = self._ask(job, f"a norm of '{table.name}'") if is_current else record.shown().norm(order)
            return norm
        if record.squares is None:
            self._ask(("squares",), "the norms of the tables' gradients")
        assert record.squares is not None
        squares, index = record.squares
        return squares.values[index].sqrt().float()

    def two_norms(self, records: Sequence[TableGradient]) -> list[Tensor]:
        """`norm` for many tables, in a number of launches that does not depend on how many."""
        self.settle()
        with unguarded():
            are_current = self.of([record.table for record in records]) == list(records)
        if not are_current or [record for record in records if record.dense_values is not None]:
            return [self.norm(record, 2.0) for record in records]
        if None in [record.squares for record in records]:
            self._ask(("squares",), "the norms of the tables' gradients")
        return norms.of_measured(records)

    def _ask(self, job: tuple[Any, ...], what: str) -> Any:
        request = Request(self._server, job, what, digest(job))
        return self._rendezvous.ask(request, partial(self.serve, job), if_all_ask=partial(self._run, job))

    def serve(self, job: tuple[Any, ...]) -> Any:
        with unguarded():
            edits = [record and record.edits for record in self.of(self._tables)]
        if job != ("settle",) and any(other != edits for other in self._ranks.gather(edits)):
            raise RuntimeError(
                "The ranks are out of step: only some asked for the norm of a table's gradient, and the others have "
                "gone on to change it. Make that call on every rank."
            )
        return self._run(job)

    def state(self) -> None:
        """`serve` checks for itself, since gradients that have not settled may differ."""

    def _run(self, job: tuple[Any, ...]) -> Any:
        with unguarded(), torch.no_grad():
            match job:
                case ("settle",):
                    return self._synchronize("a read of the tables' gradients")
                case ("rows", number, order):
                    return norms.of_rows(self.open(self._tables[number]), order, self._ranks)
                case _:
                    return norms.measure(list(filter(None, self.of(self._tables))), self._kernel, self._ranks)

    def lend(self, key: int) -> Values | None:
        """This rank's shard of a gradient whose values only another rank has asked for."""
        with unguarded():
            records = [record for record in self.of(self._tables) if record and record.table.held]
        shown = next((record.shown() for record in records if digest(record.key()) == key), None)
        return shown.held if isinstance(shown, TableTensor) else None
