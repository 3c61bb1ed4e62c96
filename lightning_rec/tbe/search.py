"""The best rows of a table for each query, exactly, in bounded memory.

Each query has a bar: the worst score that it has kept. A block's scores are read once, for the best of each *group* of
rows. Soon few groups reach the bar, and only those are looked into. For whole rows in fp32 on a CPU, a kernel compares
the scores with the bars before they leave the registers.
"""

import math
from array import array

import torch
from torch import Tensor

from lightning_rec.tbe import host
from lightning_rec.tbe.scoring import Catalogue, block_shape

_GROUP = 32
_PANEL, _FLOATS_IN_CACHE = 16, 2**16
NO_ID = -1
"""With a score of minus infinity, where there are fewer than k items to choose from."""


def top_k(queries: Tensor, catalogue: Catalogue, k: int, excluded: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Scores and ids, best first, and the lower id first among equals. ``excluded`` has rows of the whole table."""
    if queries.is_cpu and queries.dtype is torch.float32 and catalogue.join is None and len(queries) >= _PANEL:
        return _search_on_host(queries, catalogue, k, excluded)
    height, length = block_shape(queries, 2**21)
    chunks = queries.split(height)
    exclusions = [None] * len(chunks) if excluded is None else excluded.split(height)
    found = [_search(own, catalogue, k, rows, length) for own, rows in zip(chunks, exclusions, strict=True)]
    return torch.cat([scores for scores, _ in found]), torch.cat([ids for _, ids in found])


def _search_on_host(queries: Tensor, catalogue: Catalogue, k: int, excluded: Tensor | None) -> tuple[Tensor, Tensor]:
    count, width = queries.shape
    panels = torch.nn.functional.pad(queries, (0, 0, 0, -count % _PANEL)).unflatten(0, (-1, _PANEL)).mT.contiguous()
    heaps = queries.new_full((count, k, 2), NO_ID, dtype=torch.int64)
    scores = heaps.view(torch.float64)[..., 0].fill_(-math.inf)
    banned = heaps[:, :0, 0] if excluded is None else excluded.contiguous().sort().values
    fields = panels.data_ptr(), count, width, heaps.data_ptr(), k, banned.data_ptr(), banned.shape[1]
    for start, stop, ids in catalogue.blocks(max(_FLOATS_IN_CACHE // width, 64)):
        rows, ids = catalogue.weight[start:stop].float().contiguous(), None if ids is None else ids.contiguous()
        block = rows.data_ptr(), len(rows), catalogue.first_row + start, 0 if ids is None else ids.data_ptr()
        host.call("rec_search", array("q", fields).tobytes(), *block)
    ids, by_id = heaps[..., 1].sort()
    scores, order = scores.gather(1, by_id).float().sort(stable=True, descending=True)
    return scores, ids.gather(1, order).masked_fill_(scores == -math.inf, NO_ID)


def _search(
    queries: Tensor, catalogue: Catalogue, k: int, excluded: Tensor | None, length: int
) -> tuple[Tensor, Tensor]:
    count = len(queries)
    best, operands = Best(count, k, queries), catalogue.columns_of(queries).contiguous()
    buffer = queries.new_empty(length * count)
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
        values = groups[group, :, query]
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
