"""Keeps the ranks of a sharded model in step while rank 0 exports it. Every function is collective."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rec._common import progress
from lightning_rec._common.ranks import Ranks
from lightning_rec._common.sharded import SpreadTensor
from lightning_rec.inference.format.errors import ExportError
from lightning_rec.inference.format.tables import Allocate

T = TypeVar("T")


def on_each(ranks: Ranks, work: Callable[[], T]) -> T:
    """Do ``work`` on every rank. If it fails on any, the others raise ``ExportError``."""
    try:
        result = work()
    except Exception as error:
        ranks.gather(str(error))
        raise
    for rank, failure in enumerate(ranks.gather(None)):
        if failure is not None:
            raise ExportError(f"The export failed on rank {rank}: {failure}")
    return result


def on_first(ranks: Ranks, work: Callable[[], T]) -> T:
    """Do ``work`` on rank 0, and give every rank its result or its failure."""
    return ranks.gather(on_each(ranks, lambda: None if ranks.rank else work()))[0]  # type: ignore[return-value]


def gather_table(ranks: Ranks, table: SpreadTensor, device: torch.device, allocate: Allocate) -> Tensor:
    """The whole table on rank 0, and an empty tensor elsewhere. It travels some rows at a time."""
    whole = on_each(ranks, lambda: allocate([0] if ranks.rank else table.size(), table.dtype))
    for shard in (shard for shard in table.shards if shard.rows and ranks.rank in (0, shard.rank)):
        rows = max(progress.PIECE_BYTES // (shard.width * table.dtype.itemsize), 1)
        if ranks.rank:
            for piece in table.local.split(rows):
                dist.send(piece.contiguous(), 0)
        elif shard.rank:
            for piece in whole[shard.slices].split(rows):
                dist.recv(arrived := torch.empty(piece.shape, dtype=table.dtype, device=device), shard.rank)
                progress.advance(piece.copy_(arrived).nbytes)
        else:
            progress.copy(whole[shard.slices], table.local)
    return whole
