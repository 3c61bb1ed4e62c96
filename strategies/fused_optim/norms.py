"""Norms of the tables' gradients."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.fused_optim.table_gradient import TableGradient
from lightning_rec.tbe.backends.native import NativeKernel
from lightning_rec.tbe.rows import sum_per_row


def measure(records: Sequence[TableGradient], kernel: NativeKernel, ranks: Ranks) -> None:
    """Find all squared 2-norms at once, since whoever asks for one goes on to ask for the rest. Collective."""
    by_dtype: dict[torch.dtype, list[TableGradient]] = defaultdict(list)
    for record in records:
        if not record.is_dense and record.for_kernel().clip < math.inf:
            record.make_additive()
        by_dtype[record.table.dtype].append(record)
    ordered = [record for same in by_dtype.values() for record in same]
    gradients = {record: record.for_kernel() for record in ordered}
    squares = torch.cat([kernel.squared_norms([gradients[record] for record in same]) for same in by_dtype.values()])
    for index, gradient in enumerate(gradients.values()):
        if gradient.scale is not None:
            squares[index] *= gradient.scale.double().square()
    for record, own, total in zip(ordered, squares, ranks.sum(squares.clone()), strict=True):
        record.squares = own if record.table.replicated else total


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
