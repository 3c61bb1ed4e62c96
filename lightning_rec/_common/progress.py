"""Shows how far a long pass over tables has come. A short one shows nothing."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

DELAY = 5.0
PIECE_BYTES = 16 << 20

_bars: list[tqdm] = []


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


@contextmanager
def showing(what: str, total: int | None = None) -> Iterator[None]:
    """Counts the bytes that `advance` is told of. Each rank that takes long enough has a line of its own."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    label = f"{what} (rank {rank})" if rank else what
    options = {"unit": "B", "unit_scale": True, "unit_divisor": 1024, "mininterval": 1.0, "leave": False}
    with tqdm(desc=label, total=total, delay=DELAY, position=rank % 8, **options) as bar:
        _bars.append(bar)
        try:
            yield
        finally:
            _bars.remove(bar)


def advance(size: int) -> None:
    for bar in _bars[-1:]:
        bar.update(size)


def copy(destination: Tensor, source: Tensor) -> Tensor:
    """``copy_``, some rows at a time."""
    rows = max(PIECE_BYTES // max(destination[:1].nbytes, 1), 1)
    for start in range(0, len(destination), rows):
        advance(destination[start : start + rows].copy_(source[start : start + rows]).nbytes)
    return destination


class Writer(io.RawIOBase):
    """Passes bytes on to a file, and counts them."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.size = file, 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        content = np.frombuffer(data, np.uint8).data
        for start in range(0, len(content), PIECE_BYTES):
            self._file.write(piece := content[start : start + PIECE_BYTES])
            advance(len(piece))
        self.size += len(content)
        return len(content)

    def tell(self) -> int:
        return self.size
