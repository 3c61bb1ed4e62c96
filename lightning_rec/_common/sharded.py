"""A matrix that is spread over the ranks, as checkpoints and exports see it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class ShardSpec(NamedTuple):
    rank: int
    first_row: int
    rows: int
    first_column: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.first_row, self.first_row + self.rows), slice(
            self.first_column, self.first_column + self.width
        )


class SpreadTensor(Tensor):
    """Has the full shape, and holds one shard. ``torch.distributed.checkpoint`` saves and loads it shard by shard."""

    @property
    def local(self) -> Tensor:
        """This rank's shard, which may have no rows."""
        raise NotImplementedError

    @property
    def shard(self) -> ShardSpec:
        raise NotImplementedError

    @property
    def shards(self) -> tuple[ShardSpec, ...]:
        """Those of all ranks."""
        raise NotImplementedError

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        offsets = torch.Size([self.shard.first_row, self.shard.first_column])
        return [ChunkStorageMetadata(offsets, self.local.shape)] if self.shard.rows else []

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        return [
            WriteItem(
                MetadataIndex(key, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, _: object) -> Tensor:
        return self.local
