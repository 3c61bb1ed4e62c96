"""The best rows of a table for each query, exactly, in bounded memory.

Each query has a bar: the worst score that it has kept. A block's scores are read once, for the best of each *group* of
rows. Soon few groups reach the bar, and only those are looked into.
"""

import math

import torch
from torch import Tensor

from lightning_rec.tbe.scoring import Catalogue, block_shape

_GROUP = 32
NO_ID = -1
"""With a score of minus infinity, where there are fewer than k items to choose from."""


def top_k(queries: Tensor, catalogue: Catalogue, k: int, excluded: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Scores and ids, best first, and the lower id first among equals. ``excluded`` has rows of the whole table."""
    height, length = block_shape(queries, 2**21)
    chunks = queries.split(height)
    exclusions = [None] * len(chunks) if excluded is None else excluded.split(height)
    found = [_search(own, catalogue, k, rows, length) for own, rows in zip(chunks, exclusions, strict=True)]
    return torch.cat([scores for scores, _ in found]), torch.cat([ids for _, ids in found])


def _search(
    queries: Tensor, catalogue: Catalogue, k: int, excluded: Tensor | None, length: int
) -> tuple[Tensor, Tensor]:
    count, device = len(queries), queries.device
    best, operands = Best(count, k, queries), catalogue.columns_of(queries).contiguous()
    buffer, in_group = queries.new_empty(length * count), torch.arange(_GROUP, device=device)
    blocks = list(catalogue.blocks(length)) if count else []
    if excluded is not None:
        banned, order = (excluded.flatten() - catalogue.first_row).sort()
        owners = order // max(excluded.shape[1], 1)
        edges = torch.searchsorted(banned, banned.new_tensor([block[:2] for block in blocks])).tolist()
    for index, (start, stop, ids) in enumerate(blocks):
        scores = catalogue.product(catalogue.weight[start:stop].to(queries.dtype), operands, buffer)
        if excluded is not None and (own := slice(*edges[index])).start < own.stop:
            scores[banned[own] - start, owners[own]] = -math.inf
        size = -(-len(scores) // _GROUP) * _GROUP
        buffer[scores.numel() : size * count] = -math.inf
        groups = buffer[: size * count].view(-1, _GROUP, count)
        peaks = groups.amax(1)
        # Rows come in the order of their ids, so one that only equals the bar comes too late. Raw ids do not.
        bar = best.bar if ids is None else _just_below(best.bar)
        reached = ~(peaks <= bar)
        if len(peaks) > k and int(reached.sum()) > 2 * k * count:
            bar = bar.maximum(_just_below(peaks.topk(k, dim=0).values[-1]))
            reached = ~(peaks <= bar)
        group, query = reached.nonzero(as_tuple=True)
        values = groups[group[:, None], in_group, query[:, None]]
        hit, member = (~(values <= bar[query, None])).nonzero(as_tuple=True)
        rows = group[hit] * _GROUP + member
        labels = rows + (catalogue.first_row + start) if ids is None else ids[rows.clamp(max=len(ids) - 1)]
        best.offer(query[hit], values[hit, member], labels)
    return best.settle()


def _just_below(values: Tensor) -> Tensor:
    return values.nextafter(values.new_full((), -math.inf))


class Best:
    """The k best of what each query is offered. NaN counts as the highest score, as in ``torch.topk``."""

    def __init__(self, queries: int, k: int, like: Tensor) -> None:
        self._scores = like.new_full((queries, k), -math.inf)
        self._ids = like.new_full((queries, k), NO_ID, dtype=torch.int64)
        self._offers: list[tuple[Tensor, Tensor, Tensor]] = []
        self._offered = 0
        self.bar = self._scores[:, -1].clone()

    def offer(self, queries: Tensor, scores: Tensor, ids: Tensor) -> None:
        self._offers.append((queries, scores, ids))
        self._offered += len(queries)
        if self._offered >= self._scores.numel():
            self.settle()

    def settle(self) -> tuple[Tensor, Tensor]:
        count, k = self._scores.shape
        owners = torch.arange(count, device=self.bar.device)
        kept = owners.repeat_interleave(k), self._scores.flatten(), self._ids.flatten()
        queries, scores, ids = map(torch.cat, zip(kept, *self._offers, strict=True))
        order = ids.argsort(stable=True)
        order = order[scores[order].argsort(stable=True, descending=True)]
        queries, by_query = queries[order].sort(stable=True)
        chosen = order[by_query[torch.searchsorted(queries, owners)[:, None] + torch.arange(k, device=owners.device)]]
        self._scores, self._offers, self._offered = scores[chosen], [], 0
        self._ids = ids[chosen].masked_fill_(self._scores == -math.inf, NO_ID)
        self.bar = self._scores[:, -1].clone()
        return self._scores, self._ids
