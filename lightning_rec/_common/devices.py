"""Moves small amounts of data to and from a device that the host runs ahead of, without waiting for it."""

import ctypes
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

_ARENA_BYTES, _ALIGNMENT = 8 << 20, 64


def runs_ahead(device: torch.device) -> bool:
    """Whether work is only queued on this device, so that reading a value from it means waiting."""
    return device.type == "cuda"


def stream_of(device: torch.device) -> int:
    # torch.cuda.current_stream takes longer than a launch. Inductor's generated code makes this call too.
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0


def mark(device: torch.device) -> torch.cuda.Event:
    """An event behind the work that is on the current stream."""
    event: torch.cuda.Event = torch.cuda.current_stream(device).record_event()
    return event


def staged(content: bytes, device: torch.device) -> Tensor:
    """On the host, ready for that device. A copy from pageable memory might wait for the stream."""
    tensor = torch.empty(len(content), dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    ctypes.memmove(tensor.data_ptr(), content, len(content))
    return tensor


def upload(content: bytes, device: torch.device, room: int = 0) -> Tensor:
    """The bytes on the device. A graph gets ``room`` more, for what is written there before later replays."""
    if _arena is not None:
        return _arena.take(content, room)
    with torch.inference_mode(False):
        return staged(content, device).to(device, non_blocking=True)


def constant(content: bytes, device: torch.device) -> Tensor:
    """Like `upload`, for content that comes back step after step. Nobody may write to the result."""
    return _constant(content, device, stream_of(device)) if _arena is None else _arena.constant(content)


@lru_cache(maxsize=1024)
def _constant(content: bytes, device: torch.device, stream: int) -> Tensor:
    # A copy for each stream is ready before that stream's kernels, and outlives them when it is evicted.
    return upload(content, device)


def integers(values: Sequence[int], device: torch.device) -> Tensor:
    return upload(array("q", values).tobytes(), device).view(torch.int64)


class Download:
    """A tensor's values as they are behind the work that has been queued so far, on their way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        with torch.inference_mode(False):
            self._values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        self._values.copy_(tensor, non_blocking=True)
        self._event = mark(tensor.device)

    @property
    def has_arrived(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> Any:
        """Waits for that work alone, and not for what was queued later."""
        if not self.has_arrived:
            self._event.synchronize()
        return self._values.tolist()


class Arena:
    """Holds what is uploaded while graphs are captured, for as long as they live. They then hold no copy from the host.

    It is allocated beforehand, since a graph reuses the memory that it has freed.
    """

    def __init__(self, device: torch.device) -> None:
        self._memory = torch.zeros(_ARENA_BYTES, dtype=torch.uint8, device=device)
        self._content = bytearray()
        self._constants: dict[bytes, Tensor] = {}

    def take(self, content: bytes, room: int = 0) -> Tensor:
        start, size = len(self._content), len(content) + room
        if start + size > _ARENA_BYTES:
            raise RuntimeError(f"its kernels' descriptors take more than {_ARENA_BYTES >> 20} MiB")
        self._content += content.ljust(size + -size % _ALIGNMENT, b"\0")
        return self._memory[start : start + size].data

    def constant(self, content: bytes) -> Tensor:
        if content not in self._constants:
            self._constants[content] = self.take(content)
        return self._constants[content]

    @contextmanager
    def filling(self) -> Iterator[None]:
        """For the length of a capture, on every thread."""
        global _arena
        _arena = self
        try:
            yield
        finally:
            _arena = None
        source = staged(bytes(self._content), self._memory.device)
        self._memory[: len(source)].copy_(source, non_blocking=True)


_arena: Arena | None = None


def is_capturing() -> bool:
    return _arena is not None
