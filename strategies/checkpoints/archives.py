"""Reads the tensors in an archive of ``torch.save`` a block at a time, without loading or mapping it."""

import io
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rec._common import progress
from lightning_rec._compat.torch import offset_in_archive
from lightning_rec.strategies.checkpoints.manifest import BUFFER_BYTES

Read = Callable[[int, int], bytes]
"""Takes an offset and a length."""


class Archive(io.RawIOBase):
    """The ``size`` bytes from ``start`` on, as a file."""

    def __init__(self, read: Read, start: int, size: int) -> None:
        self._read, self._start, self._size, self._at = read, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        content = self._read(self._start + self._at, max(min(len(buffer), self._size - self._at), 0))
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)

    def outline(self, weights_only: bool | None = True) -> Any:
        """The content, with its tensors on the meta device."""
        self.seek(0)
        return torch.load(self, map_location="meta", weights_only=weights_only)  # type: ignore[arg-type]

    def read_block(self, outlined: Tensor, offsets: Sequence[int], destination: Tensor) -> None:
        """``outlined`` is a tensor of the outline, and ``offsets`` are where in it the block starts."""
        block = torch.atleast_1d(block_of(outlined.detach(), offsets, destination.shape))
        if not block.numel():
            return
        start, size = self._start + offset_in_archive(outlined), block.element_size()
        rows = max(BUFFER_BYTES // (max(block.stride(0), 1) * size), 1)
        for part, into in zip(block.split(rows), torch.atleast_1d(destination.detach()).split(rows), strict=True):
            length = size * (1 + sum((n - 1) * step for n, step in zip(part.shape, part.stride(), strict=True)))
            content = bytearray(self._read(start + int(part.storage_offset()) * size, length))
            into.copy_(torch.frombuffer(content, dtype=part.dtype).as_strided(part.shape, part.stride()))
            progress.advance(into.nbytes)


def verify_records(archive: zipfile.ZipFile, share: slice = slice(None)) -> None:
    """torch writes a checksum for each record, and never reads it. zipfile does, at the record's end."""
    for record in archive.infolist()[share]:
        # The checksum is 0 where `torch.serialization.set_crc32_options` turned it off.
        with archive.open(record) as stream:
            while record.CRC and (piece := stream.read(2**20)):
                progress.advance(len(piece))


def block_of(tensor: Tensor, offsets: Sequence[int], lengths: Sequence[int]) -> Tensor:
    for dim, (offset, length) in enumerate(zip(offsets, lengths, strict=True)):
        tensor = tensor.narrow(dim, offset, length)
    return tensor
