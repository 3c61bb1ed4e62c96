"""Keeps the ranks of a sharded model in step while rank 0 exports it. Every function is collective."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rec._common.ranks import Ranks
from lightning_rec._common.sharded import SpreadTensor
from lightning_rec.inference.format.errors import ExportError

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


def gather_table(ranks: Ranks, table: SpreadTensor, device: torch.device) -> Tensor:
    """The whole table on rank 0, and an empty tensor elsewhere."""
    whole = on_each(ranks, lambda: torch.empty(0 if ranks.rank else table.size(), dtype=table.dtype))
    for shard in (shard for shard in table.shards if shard.rows):
        if ranks.rank == 0:
            part = (
                table.local
                if shard.rank == 0
                else torch.empty(shard.rows, shard.width, dtype=table.dtype, device=device)
            )
            if shard.rank:
                dist.recv(part, shard.rank)
            whole[shard.slices] = part
        elif ranks.rank == shard.rank:
            dist.send(table.local.contiguous(), 0)
    return whole
