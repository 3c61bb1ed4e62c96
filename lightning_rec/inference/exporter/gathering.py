"""Keeps the ranks of a sharded model in step while rank 0 exports it. Every function is collective."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._shard.sharded_tensor.api import ShardedTensor

from lightning_rec._common.ranks import Ranks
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


def gather_table(ranks: Ranks, table: ShardedTensor, device: torch.device) -> Tensor:
    """The whole table on rank 0, and an empty tensor elsewhere."""
    whole = on_each(ranks, lambda: torch.empty(0 if ranks.rank else table.size(), dtype=table.dtype))
    # Shard by shard, since ShardedTensor.gather holds two more copies of the table on rank 0's device.
    local = {tuple(shard.metadata.shard_offsets): shard.tensor for shard in table.local_shards()}
    for shard in table.metadata().shards_metadata:
        (row, column), (rows, columns) = shard.shard_offsets, shard.shard_sizes
        part = local.get((row, column))
        if ranks.rank == 0:
            if part is None:
                part = torch.empty(rows, columns, dtype=table.dtype, device=device)
                dist.recv(part, shard.placement.rank())  # type: ignore[union-attr]
            whole[row : row + rows, column : column + columns] = part
        elif part is not None:
            dist.send(part.detach().contiguous(), 0)
    return whole
