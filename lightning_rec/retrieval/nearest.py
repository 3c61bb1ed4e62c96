"""The best items for each query."""

import torch
from torch import Tensor, nn

from lightning_rec._compat.torch import eagerly
from lightning_rec.nn.dynamic import DynamicTable
from lightning_rec.retrieval.access import access_to, as_queries, require_ids, require_in_range
from lightning_rec.tbe.search import NO_ID

# An export keeps this as one node, whose kernel the runtime supplies.
torch.library.define(
    "lightning_rec_trace::top_k",
    "(Tensor queries, Tensor weight, int k, Tensor? excluded, Tensor? ids, int[] runs) -> (Tensor, Tensor)",
)


@torch.library.register_fake("lightning_rec_trace::top_k")  # type: ignore[untyped-decorator]
def _shapes(queries: Tensor, weight: Tensor, k: int, *_: object) -> tuple[Tensor, Tensor]:
    return queries.new_empty(queries.shape[0], k), queries.new_empty(queries.shape[0], k, dtype=torch.int64)


@eagerly
def top_k(queries: Tensor, table: nn.Module, k: int, exclude: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The k highest of ``queries @ table.weight.T`` and their ids, each ``[B, k]``, best first and with no gradient.

    Among equal scores the lower id comes first. Where fewer than k items are left, the id is -1 and the score ``-inf``.

    Args:
        queries: ``[B, D]``.
        table: An embedding module of width D. One of raw ids gives and takes those.
        k: At most the table's rows.
        exclude: ``[B, N]`` ids that each query must not get, padded with -1.
    """
    access = access_to(table, "top_k")
    module, is_traced = access.table, torch.compiler.is_exporting()
    with access.checking():
        queries = as_queries(queries, module, "top_k").detach()
        size = module.max_rows if isinstance(module, DynamicTable) else module.weight.shape[0]
        if type(k) is not int or not 1 <= k <= size:
            raise ValueError(f"`k` is {k!r}, but the table has {size} rows. Give a whole number from 1 to {size}.")
        if exclude is not None:
            require_ids(exclude, "exclude", queries, 2)
            exclude = exclude.long()
            if isinstance(module, DynamicTable):
                exclude = module.known_rows(exclude).where(exclude != NO_ID, NO_ID)
            elif not is_traced:
                require_in_range(exclude.where(exclude != NO_ID, 0), "exclude", module, f"Pad it with {NO_ID}.")
    if is_traced:
        ids, runs = module.frozen[2:] if isinstance(module, DynamicTable) and module.frozen else (None, [])
        found: tuple[Tensor, Tensor] = torch.ops.lightning_rec_trace.top_k(
            queries, module.weight, k, exclude, ids, runs
        )
        return found
    with torch.no_grad(), torch.autocast(queries.device.type, enabled=False):
        return access.top_k(queries, k, exclude)
