"""Writes and reads sharded tensors with torch.distributed.checkpoint, a bounded piece at a time."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from lightning_rec.strategies.checkpoints.manifest import BUFFER_BYTES

METADATA = ".metadata"


class _PiecewiseSave(dcp.DefaultSavePlanner):
    """torch copies and reads each item whole, so a shard is cut into items that fit the buffer."""

    def __init__(self, tensors: Mapping[str, ShardedTensor]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._items: list[dcp.WriteItem] = []
        self._pieces: dict[MetadataIndex, Tensor] = {}
        # The writer holds on to the last piece of every tensor, so they share the buffer.
        piece_bytes = max(BUFFER_BYTES // max(len(tensors), 1), 2**20)
        for key, tensor in tensors.items():
            for shard in tensor.local_shards():
                row, *rest = shard.metadata.shard_offsets
                for piece in shard.tensor.detach().split(max(piece_bytes // shard.tensor[:1].nbytes, 1)):
                    chunk = ChunkStorageMetadata(torch.Size([row, *rest]), piece.shape)
                    index = MetadataIndex(key, chunk.offsets)
                    data = TensorWriteData(chunk, TensorProperties(piece.dtype), tensor.size())
                    self._items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                    self._pieces[index] = piece
                    row += len(piece)

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(self._items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._pieces[write_item.index]


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """It would record the path, which is about to change."""


def write(tensors: Mapping[str, ShardedTensor], folder: Path, group: dist.ProcessGroup | None) -> None:
    """Collective, and so is its failure."""
    try:
        dcp.save({}, storage_writer=_Writer(folder), planner=_PiecewiseSave(tensors), process_group=group)
    except dcp.CheckpointException as failure:
        rank, (error, _) = min(failure.failures.items())
        raise OSError(f"rank {rank} could not write its shards ({error})") from failure


class _MetadataUnpickler(pickle.Unpickler):
    """torch reads the metadata with plain pickle, which runs whatever code the file asks for."""

    _ALLOWED = frozenset(
        [("torch", "Size"), ("torch.serialization", "_get_layout")]
        + [("torch", name) for name, value in vars(torch).items() if isinstance(value, torch.dtype)]
        + [("torch.distributed.checkpoint.filesystem", "_StorageInfo")]
        + [
            ("torch.distributed.checkpoint.metadata", name)
            for name in (
                "ChunkStorageMetadata",
                "Metadata",
                "MetadataIndex",
                "TensorProperties",
                "TensorStorageMetadata",
                "_MEM_FORMAT_ENCODING",
            )
        ]
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self._ALLOWED:
            raise pickle.UnpicklingError(f"{METADATA} asks for {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


class _LoadInto(dcp.DefaultLoadPlanner):
    def __init__(self, destination: Tensor) -> None:
        super().__init__()
        self._destination = destination

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._destination


class Reader:
    """Reads any block of any tensor. Ranks read on their own, with no collective."""

    def __init__(self, folder: Path) -> None:
        with (folder / METADATA).open("rb") as file:
            metadata: dcp.Metadata = _MetadataUnpickler(file).load()
        self.files = {place.relative_path for place in metadata.storage_data.values()}
        self.tensors = {
            key: entry
            for key, entry in metadata.state_dict_metadata.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
        }
        self._storage = dcp.FileSystemReader(folder)
        self._storage.set_up_storage_reader(metadata, is_coordinator=False)

    def read(self, key: str, offsets: tuple[int, ...], destination: Tensor) -> None:
        if destination.numel():
            block = ChunkStorageMetadata(torch.Size(offsets), destination.shape)
            items = create_read_items_for_chunk_list(key, self.tensors[key], [block])
            self._storage.read_data(dcp.LoadPlan(items), _LoadInto(destination)).wait()
