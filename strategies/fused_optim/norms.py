"""Norms of the tables' gradients."""

import math
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.fused_optim.table_gradient import Squares, TableGradient, for_kernels
from lightning_rec.tbe.backends.native import NativeKernel
from lightning_rec.tbe.rows import sum_per_row


def measure(records: Sequence[TableGradient], kernel: NativeKernel, ranks: Ranks) -> None:
    """Find all squared 2-norms at once, since whoever asks for one goes on to ask for the rest. Collective."""
    for record in records:
        if record.dense_values is None and record.recorded.clip < math.inf:
            record.make_additive()
    dtypes = dict.fromkeys([record.table.dtype for record in records])
    by_dtype = [[record for record in records if record.table.dtype is dtype] for dtype in dtypes]
    gradients = list(map(for_kernels, by_dtype))
    squares = torch.cat(list(map(kernel.squared_norms, gradients)))
    scales = [gradient.scale for same in gradients for gradient in same]
    if given := [scale for scale in scales if scale is not None]:
        if len(set(map(id, scales))) > 1:
            one = torch.ones_like(given[0])
            given[0] = torch.stack([one if scale is None else scale for scale in scales])
        squares *= given[0].double().square()
    own = Squares(squares)
    total = own if ranks.size == 1 else Squares(ranks.sum(squares.clone()))
    for index, record in enumerate(chain.from_iterable(by_dtype)):
        record.squares = own if own is total or record.table.replicated else total, index


def of_measured(records: Sequence[TableGradient]) -> list[Tensor]:
    """Their 2-norms."""
    places = [record.squares for record in records if record.squares]
    roots = {squares: squares.values.sqrt().float().unbind() for squares in {squares for squares, _ in places}}
    return [roots[squares][index] for squares, index in places]


def of_rows(record: TableGradient, order: float, ranks: Ranks) -> Tensor:
    """A norm of any order, from the rows that have a gradient. Collective, if the table is sharded."""
    values = record.dense() if record.is_dense else sum_per_row(record.for_kernel())[1]
    own = torch.linalg.vector_norm(values, order, dtype=torch.float64) if values.numel() else values.sum().double()
    if not record.table.replicated:
        everyones = own.new_zeros(ranks.size)
        everyones[ranks.rank] = own
        own = torch.linalg.vector_norm(ranks.sum(everyones), order)
    norm: Tensor = own.float()
    return norm
