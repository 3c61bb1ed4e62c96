"""The softmax over a catalogue: exact, or from sampled negatives."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from lightning_rec._common import devices, peers
from lightning_rec._common.tables import TableModule
from lightning_rec._compat.torch import eagerly
from lightning_rec.nn.dynamic import DynamicTable
from lightning_rec.retrieval.access import TableAccess, access_to, as_queries, require_ids, require_in_range

IGNORED = -100
"""As in ``F.cross_entropy``."""


@eagerly
def softmax_loss(
    queries: Tensor,
    table: nn.Module,
    targets: Tensor,
    negatives: int | Literal["in_batch"] | None = None,
    popularity: Tensor | None = None,
) -> Tensor:
    """``F.cross_entropy(queries @ table.weight.T, targets)``, without those logits and without gathering the table.

    On several ranks, the mean of the ranks' results in training is the mean over all of their targets.

    Args:
        queries: ``[B, D]``.
        table: An embedding module of width D.
        targets: ``[B]`` ids. Those that are -100 or the table's ``padding_idx`` are ignored.
        negatives: None for the exact softmax, a number of items to draw, or ``"in_batch"`` for the targets of all
            ranks. Their scores are corrected by log Q, and a negative that is the query's own target is left out.
        popularity: Each item's count or share among the targets. Negatives are then drawn by it, and not uniformly, or
            in-batch ones are corrected by it.
    """
    access, device = access_to(table, "softmax_loss"), queries.device.type
    module = access.table
    with access.checking():
        queries = as_queries(queries, module, "softmax_loss")
        require_ids(targets, "targets", queries, 1)
        _require_sampling(module, negatives, popularity)
        targets, counted = _rows_of(access, targets.long())
    if negatives is None or not devices.runs_ahead(queries.device):
        queries, targets, counted = queries[counted], targets[counted], counted[counted]
    # Probabilities are too small for fp16, and on a CPU fp32 is no slower.
    is_low = (
        device == "cuda" and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is torch.bfloat16
    )
    low = torch.bfloat16 if is_low else queries.dtype
    candidates, count = _agree(module, targets, counted, negatives, popularity)
    with torch.autocast(device, enabled=False):
        if candidates is None:
            own: Tensor = (queries * access.rows(targets)).sum(1)
            return (access.log_sum_exp(queries, low) - own).sum() / count
        ids, corrections = candidates
        positive, negative = access.rows(torch.cat([targets, ids])).split([len(targets), len(ids)])
        own = (queries * positive).sum(1, keepdim=True)
        others = (queries.to(low) @ negative.to(low).T - corrections.to(own)).masked_fill(
            targets[:, None] == ids, -math.inf
        )
        return (torch.cat([own, others], dim=1).logsumexp(1) - own[:, 0]).where(counted, 0).sum() / count


def _require_sampling(table: TableModule, negatives: object, popularity: Tensor | None) -> None:
    if negatives not in (None, "in_batch") and (type(negatives) is not int or negatives < 1):
        raise ValueError(f"`negatives` got {negatives!r}. Give None, a number of 1 or more, or 'in_batch'.")
    if popularity is None:
        return
    if negatives is None:
        raise ValueError("`popularity` is for negatives, but the exact softmax has none. Give `negatives` too.")
    if isinstance(table, DynamicTable):
        raise ValueError("`popularity` has a number for each row, but a table of raw ids has its own. Leave it out.")
    if popularity.shape != (len(table.weight),):
        raise ValueError(
            f"`popularity` has shape {list(popularity.shape)}, but the table has {len(table.weight)} rows. Give a "
            "number for each."
        )
    if not devices.runs_ahead(popularity.device) and not (popularity.min() >= 0 and 0 < popularity.sum() < math.inf):
        raise ValueError(
            "`popularity` must be finite, nowhere negative and somewhere positive. Give each item's count."
        )


def _rows_of(access: TableAccess, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A row for each target, and whether it counts."""
    table = access.table
    rows = table.rows_for(targets) if isinstance(table, DynamicTable) else targets
    counted = rows != IGNORED
    if table.padding_idx is not None:
        counted &= rows != table.padding_idx % len(table.weight)
    # One that is looked up anyway, so that the lazy rule moves no other.
    rows = rows.where(rows != IGNORED, rows.max().clamp(min=0)) if len(rows) else rows
    if not access.checks_rows and not devices.is_capturing():
        require_in_range(rows, "targets", table, f"Raise num_embeddings, or give {IGNORED} for no target.")
    return rows, counted


def _agree(
    table: TableModule, targets: Tensor, counted: Tensor, negatives: int | str | None, popularity: Tensor | None
) -> tuple[tuple[Tensor, Tensor] | None, Tensor | float]:
    """The negatives that all ranks share, with the log of how often each is expected, and what to divide the sum by."""
    ids, device = _draw(table, negatives, popularity) if isinstance(negatives, int) else targets, targets.device
    count: Tensor | float = counted.sum()
    # An evaluation may have batches on some ranks only.
    if peers.has_peers(table) and (torch.is_grad_enabled() or negatives == "in_batch"):
        shared = targets[counted] if negatives == "in_batch" else ids[: len(ids) * (negatives is not None)]
        everyones = peers.gather(table, (int(count), shared.cpu()))
        counts, parts = zip(*filter(None, everyones), strict=True)
        count = sum(counts) / len(everyones) if torch.is_grad_enabled() else count
        ids = (torch.cat(parts) if negatives == "in_batch" else parts[0]).to(device)
        counted = torch.ones_like(ids, dtype=torch.bool)
    if negatives is None:
        return None, count
    if isinstance(negatives, int):
        uniform = torch.ones_like(ids) * negatives / _size_of(table)
        return (ids, (uniform if popularity is None else _shares(popularity, ids) * negatives).log()), count
    if popularity is None:
        # Each distinct item then counts once.
        ordered = ids.where(counted, -1).sort().values
        expected = torch.searchsorted(ordered, ids, right=True) - torch.searchsorted(ordered, ids)
    else:
        expected = _shares(popularity, ids) * (counted.sum() - 1).clamp(min=1)
        # An item that was never counted is there all the same.
        expected = expected.where(expected > 0, 1)
    return (ids, expected.log().where(counted, math.inf)), count


def _size_of(table: TableModule) -> Tensor | int:
    return table.id_map.used.clamp(min=1) if isinstance(table, DynamicTable) else len(table.weight)


def _shares(popularity: Tensor, ids: Tensor) -> Tensor:
    # A bad target is for the lookup to report.
    return popularity.to(ids.device)[ids.clamp(0, len(popularity) - 1)] / popularity.sum(dtype=torch.float64)


def _draw(table: TableModule, count: int, popularity: Tensor | None) -> Tensor:
    """With replacement. ``torch.multinomial`` stops at 2^24 items."""
    draws = torch.rand(count, dtype=torch.float64, device=table.weight.device)
    if popularity is not None:
        totals = popularity.to(draws.device).cumsum(0, dtype=torch.float64)
        return torch.searchsorted(totals, draws * totals[-1], right=True).clamp_(max=len(totals) - 1)
    places = (draws * _size_of(table)).long()
    return table.id_map.row_of(places) if isinstance(table, DynamicTable) else places
