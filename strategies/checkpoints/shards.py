"""Writes and reads sharded tensors in torch.distributed.checkpoint's format, a bounded piece at a time."""

import io
import os
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from lightning_rec._common import progress
from lightning_rec._common.sharded import SpreadTensor
from lightning_rec.strategies.checkpoints.archives import Archive, block_of
from lightning_rec.strategies.checkpoints.location import Location
from lightning_rec.strategies.checkpoints.manifest import BUFFER_BYTES, METADATA, Digest
from lightning_rec.strategies.checkpoints.stored import StoredTensor

Place = Any
"""Where a piece lies: its ``relative_path``, ``offset`` and ``length``."""


class PiecewiseSave(dcp.DefaultSavePlanner):
    """torch copies and reads each item whole, so this rank's part of a tensor is cut into items that fit the buffer."""

    def __init__(self, tensors: Mapping[str, Tensor], pickles: Mapping[str, bytes] | None = None) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces: dict[MetadataIndex, Tensor | io.BytesIO] = {
            MetadataIndex(key): io.BytesIO(content) for key, content in (pickles or {}).items()
        }
        self._items = [dcp.WriteItem(index, WriteItemType.BYTE_IO) for index in self._pieces]
        # The writer holds on to the last piece of every tensor, so they share the buffer.
        piece_bytes = max(BUFFER_BYTES // max(len(tensors), 1), 2**20)
        for key, tensor in tensors.items():
            for corner, piece in _pieces_of(tensor, piece_bytes):
                chunk = ChunkStorageMetadata(torch.Size(corner), piece.shape)
                index = MetadataIndex(key, chunk.offsets)
                data = TensorWriteData(chunk, TensorProperties(piece.dtype), tensor.size())
                self._items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                self._pieces[index] = piece

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(self._items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor | io.BytesIO:
        piece = self._pieces[write_item.index]
        return piece.clone() if isinstance(piece, StoredTensor) else piece


def _pieces_of(tensor: Tensor, size: int) -> Iterator[tuple[list[int], Tensor]]:
    if isinstance(tensor, SpreadTensor):
        local, (first, *rest) = tensor.local.detach(), [tensor.shard.first_row, tensor.shard.first_column]
    elif tensor.dim() and tensor.numel():
        local, (first, *rest) = tensor.detach(), [0] * tensor.dim()
    else:
        yield [0] * tensor.dim(), tensor
        return
    rows = max(size // max(local[:1].nbytes, 1), 1)
    for row in range(0, len(local), rows):
        yield [first + row, *rest], local[row : row + rows]


class _Checksummed(progress.Writer):
    crc32 = 0

    def write(self, data: Any) -> int:
        self.crc32 = zlib.crc32(data, self.crc32)
        return super().write(data)


@contextmanager
def plain_write_errors() -> Iterator[None]:
    """``torch.save`` hides a failed write behind a failure to close its archive."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


class DataFolder(FileSystem):
    """A new folder, on any store, as torch's writer sees it. It notes the digest of each file that this rank writes.

    Nothing reads the folder before the manifest names it, so a file gets its final name at once.
    """

    def __init__(self, location: Location) -> None:
        self._location = location
        self.digests: dict[str, Digest] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str = "wb") -> Iterator[Any]:
        name = Path(path).name.removesuffix(".tmp")
        with (self._location / name).create() as file, plain_write_errors():
            yield (stream := _Checksummed(file))
        self.digests[name] = Digest(stream.size, stream.crc32)

    def rename(self, path: object, new_path: object) -> None:
        pass

    def mkdir(self, path: object) -> None:
        pass

    def exists(self, path: object) -> bool:
        return False


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: DataFolder) -> None:
        super().__init__("", sync_files=False)
        self.fs = folder

    def storage_meta(self) -> None:
        """It would record the path, which may change."""


def write(tensors: Mapping[str, SpreadTensor], folder: DataFolder, group: dist.ProcessGroup | None) -> None:
    """Collective, and so is its failure."""
    try:
        dcp.save({}, storage_writer=_Writer(folder), planner=PiecewiseSave(tensors), process_group=group)
    except dcp.CheckpointException as failure:
        rank, (error, _) = min(failure.failures.items())
        raise OSError(f"rank {rank} could not write its shards ({error})") from failure


class _MetadataUnpickler(pickle.Unpickler):
    """torch reads the metadata with plain pickle, which runs whatever code the file asks for."""

    _ALLOWED = frozenset(
        [("torch", "Size"), ("torch.serialization", "_get_layout")]
        + [(module, "PosixPath") for module in ("pathlib", "pathlib._local")]
        + [("torch", name) for name, value in vars(torch).items() if isinstance(value, torch.dtype)]
        + [("torch.distributed.checkpoint.filesystem", "_StorageInfo")]
        + [
            ("torch.distributed.checkpoint.metadata", name)
            for name in (
                "BytesStorageMetadata",
                "StorageMeta",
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


class Reader:
    """Reads any block of any tensor. Ranks read on their own, with no collective."""

    def __init__(self, metadata: bytes, read: Callable[[str, int, int], bytes]) -> None:
        """``read`` takes a file's name, an offset and a length. One call a piece suits an object store."""
        index: dcp.Metadata = _MetadataUnpickler(io.BytesIO(metadata)).load()
        self.places, self._read = index.storage_data, read
        self.files = {place.relative_path for place in self.places.values()}
        self.others = [key for key, e in index.state_dict_metadata.items() if isinstance(e, dcp.BytesStorageMetadata)]
        self.tensors = {
            key: entry
            for key, entry in index.state_dict_metadata.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
        }

    def read(self, key: str, offsets: tuple[int, ...], destination: Tensor) -> None:
        if destination.numel():
            block = ChunkStorageMetadata(torch.Size(offsets), destination.shape)
            for item in create_read_items_for_chunk_list(key, self.tensors[key], [block]):
                wanted = block_of(destination.detach(), item.dest_offsets, item.lengths)
                self._read_piece(item.storage_index, item.storage_offsets, wanted)

    def _read_piece(self, index: MetadataIndex, offsets: torch.Size, wanted: Tensor) -> None:
        place = self.places[index]
        if place.length > 2 * BUFFER_BYTES:
            # TorchRec saves a whole shard as one piece.
            archive = Archive(partial(self._read, place.relative_path), place.offset, place.length)
            archive.read_block(archive.outline(), offsets, wanted)
            return
        content = io.BytesIO(self._read(place.relative_path, place.offset, place.length))
        wanted.copy_(block_of(torch.load(content, map_location="cpu", weights_only=True), offsets, wanted.shape))
        progress.advance(wanted.nbytes)

    def stored(self, key: str) -> StoredTensor:
        entry = self.tensors[key]
        return StoredTensor.of(key, entry.size, entry.properties.dtype, partial(self.read, key))
