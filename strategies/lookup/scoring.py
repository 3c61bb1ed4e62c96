"""Retrieval on fused tables. The queries of all ranks travel to the shards, and the table stays where it is."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rec._common.ranks import Ranks, digest
from lightning_rec._common.rendezvous import Rendezvous, Request
from lightning_rec._compat import torch as _torch
from lightning_rec.retrieval.access import TableAccess, log_sum_exp_over, spans_of
from lightning_rec.strategies.tables.table import ShardedTable
from lightning_rec.strategies.weights.collectives import Collectives
from lightning_rec.tbe import scoring, search
from lightning_rec.tbe.scoring import Catalogue


class Scorer:
    """Each job is collective. A rank that only serves takes part with no queries."""

    def __init__(self, tables: Sequence[ShardedTable], ranks: Ranks) -> None:
        self.ranks, self.rendezvous = ranks, Rendezvous.of(ranks)
        self._tables = {table.path: table for table in tables}
        self._server = self.rendezvous.register(self)

    def ask(self, job: str, table: ShardedTable, *arguments: Any, then: str | None = None) -> Any:
        portable = job, table.path, then
        request = Request(self._server, portable, f"{job.replace('_', ' ')} over '{table.name}'", digest(portable))
        request = request._replace(tag=request.tag + self.state())
        return self.rendezvous.ask(request, partial(self.serve, portable, *arguments))

    def serve(self, job: tuple[str, str, str | None], *arguments: Any) -> Any:
        name, path, then = job
        table = self._tables[path]
        with torch.no_grad(), torch.autocast(self.ranks.device.type, enabled=False):
            if name != "agreement":
                work: Callable[..., Any] = self._log_sum_exp if name == "a_softmax" else self._top_k
                return work(table, *arguments)
            values = self.ranks.gather(arguments[0] if arguments else None)
            if then is None:
                return values
            return getattr(table.module, then)(values)

    def state(self) -> int:
        return sum(table.edits for table in self._tables.values() if not table.replicated) % 2**56

    def _everyones(
        self, own: Tensor | None, counts: Sequence[int], width: int, dtype: torch.dtype
    ) -> tuple[Tensor, slice]:
        """The rows of all ranks, and the place of this one's."""
        place = slice(sum(counts[: self.ranks.rank]), sum(counts[: self.ranks.rank + 1]))
        rows = torch.zeros(sum(counts), width, dtype=dtype, device=self.ranks.device)
        if own is not None:
            rows[place, : own.shape[1]] = own
        return self.ranks.sum(rows), place

    def _log_sum_exp(
        self, table: ShardedTable, own: Tensor | None = None, low: torch.dtype | None = None, trains: bool = False
    ) -> tuple[Tensor, Tensor, Callable[[Tensor], None]]:
        """This rank's results, their gradients for its queries, and what takes their gradient to the table."""
        asked = self.ranks.gather(None if own is None else (len(own), own.dtype, low, trains))
        _, dtype, low, _ = next(filter(None, asked))
        trains = any(each and each[3] for each in asked)
        queries, place = self._everyones(own, [each[0] if each else 0 for each in asked], table.width, dtype)
        assert low is not None
        catalogue = catalogue_of(table, self.ranks)
        logs, own_means = scoring.log_sum_exp(queries, catalogue, low, trains)
        shares = torch.ones_like(logs)
        if catalogue.join is None:
            peaks = logs.clamp(min=torch.finfo(dtype).min)
            dist.all_reduce(peaks, dist.ReduceOp.MAX, self.ranks.group)
            shares = (logs - peaks).exp()
            totals = self.ranks.sum(shares.clone())
            logs, shares = peaks + totals.log(), shares / totals
        means = queries.new_zeros(len(queries), table.width * trains)
        means[:, catalogue.first_column : catalogue.first_column + own_means.shape[1]] = own_means * shares[:, None]
        self.ranks.sum(means)
        note = _Softmax(table, table.key(), queries, catalogue, low, logs)
        number = Collectives.of(self.ranks).keep_sum(note) if trains else None

        def to_table(grad: Tensor) -> None:
            assert number is not None
            assert table.defer_sum is not None
            table.defer_sum(number, torch.nn.functional.pad(grad, (place.start, len(logs) - place.stop)))

        return logs[place].clone(), means[place], to_table

    def _top_k(
        self, table: ShardedTable, own: Tensor | None = None, k: int = 0, excluded: Tensor | None = None
    ) -> tuple[Tensor, Tensor] | None:
        width = 0 if excluded is None else excluded.shape[1]
        asked = self.ranks.gather((0, 0, 0, torch.float32) if own is None else (len(own), k, width, own.dtype))
        counts, ks, widths, dtypes = zip(*asked, strict=True)
        queries, place = self._everyones(own, counts, table.width, max(dtypes, key=lambda dtype: dtype.itemsize))
        # Shifted, so that the zeros which pad it stand for no id.
        banned, _ = self._everyones(None if excluded is None else excluded + 1, counts, max(widths), torch.int64)
        catalogue = catalogue_of(table, self.ranks)
        scores, ids = search.top_k(queries, catalogue, max(ks), banned - 1 if max(widths) else None)
        if catalogue.join is not None:
            return None if own is None else (scores[place, :k].to(own.dtype), ids[place, :k])
        arrived = [found.new_empty(self.ranks.size * counts[self.ranks.rank], max(ks)) for found in (scores, ids)]
        for target, found in zip(arrived, (scores, ids), strict=True) if len(queries) else ():
            sizes = [counts[self.ranks.rank]] * self.ranks.size
            dist.all_to_all_single(target, found, sizes, list(counts), self.ranks.group)
        if own is None:
            return None
        best, owners = search.Best(len(own), k, queries), torch.arange(len(own), device=own.device)
        best.offer(owners.repeat_interleave(max(ks)).repeat(self.ranks.size), *(part.flatten() for part in arrived))
        scores, ids = best.settle()
        return scores.to(own.dtype), ids


def catalogue_of(table: ShardedTable, ranks: Ranks) -> Catalogue:
    weight, first_row, first_column = table.local.weight, table.local.first_row, table.local.first_column
    if not table.placement.splits_columns:
        return Catalogue(weight, spans_of(table.module, first_row, len(weight)), first_row)
    # A rank that holds nothing adds zeros.
    weight = weight if len(weight) else weight.new_empty(table.rows, 0)
    return Catalogue(weight, spans_of(table.module, 0, table.rows), 0, first_column, ranks.sum)


class _Softmax(NamedTuple):
    """What every rank keeps of one call, for the table's gradient at the end of backward. See `Collectives.sums`."""

    table: ShardedTable
    key: object
    queries: Tensor
    catalogue: Catalogue
    low: torch.dtype
    logs: Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.logs.dtype

    def shape(self) -> tuple[int, ...]:
        return tuple(self.logs.shape)

    def is_current(self) -> bool:
        return self.key == self.table.key()

    def gradient_on_shard(self, table: ShardedTable, grad: Tensor) -> Tensor:
        with torch.autocast(grad.device.type, enabled=False):
            result = scoring.gradient_of_rows(self.queries, self.catalogue, self.low, self.logs, grad)
        return result if result.shape == table.local.weight.shape else result.new_zeros(table.local.weight.shape)


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, weight: Tensor, call: tuple[Any, ...]) -> Tensor:
        logs, means, ctx.to_table, ctx.table, ctx.low = call
        ctx.save_for_backward(queries, means)
        result: Tensor = logs
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (queries, means), table, of_rows = ctx.saved_tensors, ctx.table, None
        if ctx.needs_input_grad[1]:
            (use,) = _torch.uses_of_gradients([ctx.next_functions[1][0]], [table.parameter])
            if use is _torch.Use.ACCUMULATE:
                ctx.to_table(grad)
            elif use is _torch.Use.VALUE:
                # For a hook or ``autograd.grad``: this rank's own gradient, as under DDP.
                whole = table.parameter.detach()[:].clone().requires_grad_()
                with torch.enable_grad():
                    logs = log_sum_exp_over(queries.detach(), whole, spans_of(table.module, 0, table.rows), ctx.low)
                (of_rows,) = torch.autograd.grad(logs, whole, grad)
        return means * grad[:, None] if ctx.needs_input_grad[0] else None, of_rows, None


class FusedAccess(TableAccess):
    def __init__(self, table: ShardedTable, scorer: Scorer, defers_checks: bool) -> None:
        super().__init__(table.module)
        self._fused, self._scorer, self.checks_rows = table, scorer, defers_checks

    @contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Under a Trainer the step may catch it. If it does not, the watchdog tells the other ranks.
            if not self._scorer.rendezvous.under_trainer and not self._fused.replicated:
                self._scorer.rendezvous.announce(error, again=True)
            raise

    def rows(self, ids: Tensor) -> Tensor:
        assert self._fused.look_up is not None
        return self._fused.look_up(ids, self._fused.padding_row)

    def log_sum_exp(self, queries: Tensor, low: torch.dtype) -> Tensor:
        table = self._fused
        if table.replicated:
            return super().log_sum_exp(queries, low)
        found = self._scorer.ask("a_softmax", table, queries.detach(), low, torch.is_grad_enabled())
        logs: Tensor = _LogSumExp.apply(queries, table.parameter, (*found, table, low))
        return logs

    def top_k(self, queries: Tensor, k: int, excluded: Tensor | None) -> tuple[Tensor, Tensor]:
        if self._fused.replicated:
            return super().top_k(queries, k, excluded)
        found: tuple[Tensor, Tensor] = self._scorer.ask("a_search", self._fused, queries, k, excluded)
        return found
