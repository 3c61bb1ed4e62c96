"""Scores queries against all rows of a table, a block at a time, so that the scores never exist whole."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_LEAST_EXPONENT = -60.0
"""Smaller probabilities change no sum, and their products would be subnormal, which is slow on many CPUs."""


class Span(NamedTuple):
    """Rows of a shard that are items."""

    start: int
    stop: int
    ids: Tensor | None = None
    """Their ids, unless those are their rows in the whole table."""


class Catalogue(NamedTuple):
    """The items that one rank holds."""

    weight: Tensor
    spans: Sequence[Span]
    first_row: int = 0
    first_column: int = 0
    join: Callable[[Tensor], Tensor] | None = None
    """Where the ranks hold different columns of every row: adds up their scores, in place."""

    def columns_of(self, queries: Tensor) -> Tensor:
        return queries[:, self.first_column : self.first_column + self.weight.shape[1]]

    def blocks(self, size: int) -> Iterator[Span]:
        for start, stop, ids in self.spans:
            for first in range(start, stop, size):
                end = min(first + size, stop)
                yield Span(first, end, None if ids is None else ids[first - start : end - start])

    def product(self, left: Tensor, right: Tensor, out: Tensor) -> Tensor:
        """Of queries and rows, either way round, in the start of the flat buffer ``out``."""
        scores = out[: len(left) * len(right)].view(len(left), len(right))
        scores = torch.mm(left, right.T, out=scores) if left.dtype == out.dtype else scores.copy_(left @ right.T)
        return scores if self.join is None else self.join(scores)


def block_shape(queries: Tensor, elements_on_cpu: int) -> tuple[int, int]:
    """The queries and the rows in a block. On a CPU it stays in the cache, and on a GPU it outlasts its launches."""
    most_queries, elements = (1024, elements_on_cpu) if queries.is_cpu else (8192, 2**25)
    height = min(max(len(queries), 1), most_queries)
    return height, min(elements // height // 64 * 64, 2**16)


def log_sum_exp(queries: Tensor, catalogue: Catalogue, low: torch.dtype, with_means: bool) -> tuple[Tensor, Tensor]:
    """Each query's log of the sum of ``exp(score)``, and its gradient: the rows' mean under the softmax.

    Products are taken in the type ``low``, and all else in that of the queries.
    """
    (height, length), weight = block_shape(queries, 2**20), catalogue.weight
    operands, buffer = catalogue.columns_of(queries).to(low), queries.new_empty(height * length)
    peaks, sums = (
        queries.new_full((len(queries), 1), torch.finfo(queries.dtype).min),
        queries.new_zeros(len(queries), 1),
    )
    means = queries.new_zeros(len(queries), weight.shape[1] * with_means)
    parts = list(zip(*(tensor.split(height) for tensor in (operands, peaks, sums, means)), strict=True))
    for start, stop, _ in catalogue.blocks(length) if len(queries) else ():
        rows = weight[start:stop].to(low)
        for own, peak, total, mean in parts:
            scores = catalogue.product(own, rows, buffer)
            new_peak = scores.amax(1, keepdim=True).maximum(peak)
            decay, odds = (peak - new_peak).exp_(), scores.sub_(new_peak).clamp_(min=_LEAST_EXPONENT).exp_()
            peak.copy_(new_peak)
            total.mul_(decay).add_(odds.sum(1, keepdim=True))
            if with_means:
                mean.mul_(decay).add_(odds.to(low) @ rows)
    is_empty = sums == 0
    return (peaks + sums.log()).masked_fill_(is_empty, -math.inf).squeeze(1), means.div_(sums.masked_fill(is_empty, 1))


def gradient_of_rows(queries: Tensor, catalogue: Catalogue, low: torch.dtype, logs: Tensor, grad: Tensor) -> Tensor:
    """What ``grad`` gives the shard through `log_sum_exp`, whose result over all shards is ``logs``."""
    (height, length), weight = block_shape(queries, 2**20), catalogue.weight
    own_columns, buffer = catalogue.columns_of(queries), queries.new_empty(height * length)
    tensors = own_columns.to(low), (own_columns * grad[:, None]).to(low), logs[:, None]
    parts = list(zip(*(tensor.split(height) for tensor in tensors), strict=True))
    result = queries.new_zeros(weight.shape)
    for start, stop, _ in catalogue.blocks(length) if len(queries) else ():
        rows = weight[start:stop].to(low)
        for own, scaled, log in parts:
            odds = catalogue.product(own, rows, buffer).sub_(log).clamp_(min=_LEAST_EXPONENT).exp_()
            result[start:stop].add_(odds.to(low).T @ scaled)
    return result
