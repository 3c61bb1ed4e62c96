"""What retrieval asks of a table. This serves one that is whole, and ``rec_sharded`` extends it to shards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rec._common.tables import TableModule
from lightning_rec.nn.dynamic import DynamicTable
from lightning_rec.tbe import scoring, search
from lightning_rec.tbe.scoring import Catalogue, Span


class TableAccess:
    checks_rows = False
    """Whether `rows` reports a bad id by itself, with no wait for a GPU."""

    def __init__(self, table: TableModule) -> None:
        self.table = table

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Goes around the checks of a call's arguments."""
        yield

    def rows(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, self.table.weight, self.table.padding_idx, sparse=self.table.sparse)

    def log_sum_exp(self, queries: Tensor, low: torch.dtype) -> Tensor:
        """Of each query's scores with all items. It has a gradient for the queries and for the table."""
        return log_sum_exp_over(queries, self.table.weight, spans_of(self.table, 0, len(self.table.weight)), low)

    def top_k(self, queries: Tensor, k: int, excluded: Tensor | None) -> tuple[Tensor, Tensor]:
        weight = self.table.weight.detach()
        return search.top_k(queries, Catalogue(weight, spans_of(self.table, 0, len(weight))), k, excluded)


class HasAccess:
    """A module with an access of its own."""

    def table_access(self) -> TableAccess:
        raise NotImplementedError


def access_to(table: nn.Module, function: str) -> TableAccess:
    if not isinstance(table, TableModule):
        raise TypeError(
            f"{function} needs an nn.Embedding or an nn.EmbeddingBag as `table`, but got a {type(table).__name__}. "
            "Give the module, not its weight. A collection has them in `embeddings` or `embedding_bags`."
        )
    return table.table_access() if isinstance(table, HasAccess) else TableAccess(table)


def as_queries(queries: Tensor, table: TableModule, function: str) -> Tensor:
    """In the type that scores are summed in."""
    if queries.dim() != 2 or queries.shape[1] != table.embedding_dim or not queries.is_floating_point():
        raise ValueError(
            f"{function} got {queries.dtype} queries of shape {list(queries.shape)}, but the table has width "
            f"{table.embedding_dim}. Give floats of shape [queries, {table.embedding_dim}]."
        )
    return queries.to(torch.promote_types(torch.promote_types(queries.dtype, table.weight.dtype), torch.float32))


def require_ids(ids: Tensor, name: str, queries: Tensor, dims: int) -> None:
    if ids.dtype not in (torch.int64, torch.int32) or ids.dim() != dims or ids.shape[0] != queries.shape[0]:
        raise ValueError(
            f"`{name}` is {ids.dtype} of shape {list(ids.shape)}, for {len(queries)} queries. Give int64 or int32 ids "
            f"of shape [{len(queries)}{', any' * (dims - 1)}]."
        )


def require_in_range(ids: Tensor, name: str, table: TableModule, remedy: str) -> None:
    for value in torch.stack(ids.aminmax()).tolist() if ids.numel() else ():
        if not 0 <= value < len(table.weight):
            rows = len(table.weight)
            raise IndexError(f"`{name}` has id {value}, but the table has {rows} rows (ids 0 to {rows - 1}). {remedy}")


def spans_of(table: TableModule, first_row: int, rows: int) -> list[Span]:
    """The items among these rows."""
    if not isinstance(table, DynamicTable):
        return [Span(0, rows)]
    spans = []
    for start, ids in table.runs():
        low, high = max(start, first_row), min(start + len(ids), first_row + rows)
        spans += [Span(low - first_row, high - first_row, ids[low - start : high - start])] * (low < high)
    return spans


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, weight: Tensor, spans: list[Span], low: torch.dtype, means: bool) -> Tensor:
        logs, of_queries = scoring.log_sum_exp(queries, Catalogue(weight, spans), low, means)
        ctx.save_for_backward(queries, weight, logs, of_queries)
        ctx.spans, ctx.low = spans, low
        return logs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, weight, logs, means = ctx.saved_tensors
        of_rows = None
        if ctx.needs_input_grad[1]:
            with torch.autocast(queries.device.type, enabled=False):
                of_rows = scoring.gradient_of_rows(queries, Catalogue(weight, ctx.spans), ctx.low, logs, grad)
        return means * grad[:, None] if ctx.needs_input_grad[0] else None, of_rows, None, None, None


def log_sum_exp_over(queries: Tensor, weight: Tensor, spans: list[Span], low: torch.dtype) -> Tensor:
    logs: Tensor = _LogSumExp.apply(queries, weight, spans, low, torch.is_grad_enabled() and queries.requires_grad)
    return logs
