"""Keeps the ranks of a sharded model in step while rank 0 exports it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._shard.sharded_tensor.api import ShardedTensor

from lightning_rec.inference.errors import ExportError

T = TypeVar("T")


class Team:
    """All ranks if the model is sharded, and otherwise this process alone. Every method is collective."""

    def __init__(self, sharded: bool) -> None:
        self._sharded = sharded
        self.leads = not sharded or dist.get_rank() == 0

    def each(self, work: Callable[[], T]) -> T:
        """Do ``work`` on every rank. If it fails on any, it fails on all."""
        try:
            result = work()
        except Exception as error:
            self._exchange(str(error))
            raise
        for rank, failure in enumerate(self._exchange(None)):
            if failure is not None:
                raise ExportError(f"The export failed on rank {rank}: {failure}")
        return result

    def first(self, work: Callable[[], T]) -> T:
        """Do ``work`` on rank 0, and give every rank its result or its failure."""
        result: T = self._exchange(self.each(work if self.leads else lambda: None))[0]
        return result

    def gather(self, table: ShardedTensor, device: torch.device) -> Tensor:
        """The whole table on rank 0, and an empty tensor elsewhere."""
        whole = self.each(lambda: torch.empty(table.size() if self.leads else 0, dtype=table.dtype))
        # Shard by shard, since ShardedTensor.gather holds two more copies of the table on rank 0's device.
        local = {tuple(shard.metadata.shard_offsets): shard.tensor for shard in table.local_shards()}
        for shard in table.metadata().shards_metadata:
            (row, column), (rows, columns) = shard.shard_offsets, shard.shard_sizes
            part = local.get((row, column))
            if self.leads:
                if part is None:
                    part = torch.empty(rows, columns, dtype=table.dtype, device=device)
                    dist.recv(part, shard.placement.rank())  # type: ignore[union-attr]
                whole[row : row + rows, column : column + columns] = part
            elif part is not None:
                dist.send(part.detach().contiguous(), 0)
        return whole

    def _exchange(self, value: Any) -> list[Any]:
        values = [value]
        if self._sharded:
            values *= dist.get_world_size()
            dist.all_gather_object(values, value)
        return values
