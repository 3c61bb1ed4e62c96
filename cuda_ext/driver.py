"""All that touches the GPU directly: loading and launching kernels, and sending them their descriptors."""

import ctypes
import struct
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import torch
from cuda.bindings import driver as cuda
from torch import Tensor

from lightning_rec.cuda_ext.compiler import Program, cached_cubin, checked
from lightning_rec.cuda_ext.geometry import THREADS


def launch(device: torch.device, program: Program, grids: Mapping[str, tuple[int, int]], *fields: int) -> None:
    """Queue kernels in turn on torch's current stream. Each takes a struct of the 8-byte ``fields``."""
    argument = ctypes.c_char_p(struct.pack(f"{len(fields)}q", *fields))
    arguments, stream = ctypes.addressof(argument), cuda.CUstream(_stream(device))
    # This thread may have another device's context, or none yet.
    checked(cuda.cuCtxPushCurrent(_context(device.index)))
    try:
        for name, grid in grids.items():
            kernel = _kernel(device.index, program, name)
            checked(cuda.cuLaunchKernel(kernel, *grid, 1, THREADS, 1, 1, 0, stream, arguments, 0))
    finally:
        cuda.cuCtxPopCurrent()


def upload(device: torch.device, content: bytes) -> Tensor:
    """Copy to the device through pinned memory, since a copy from pageable memory may wait for the stream."""
    staged = torch.empty(len(content), dtype=torch.uint8, device="cpu", pin_memory=True)
    ctypes.memmove(staged.data_ptr(), content, len(content))
    return staged.to(device, non_blocking=True)


def constant(device: torch.device, content: bytes) -> Tensor:
    """Like :func:`upload`, for content that comes back step after step."""
    return _constant(device, _stream(device), content)


@lru_cache(maxsize=1024)
def _constant(device: torch.device, stream: int, content: bytes) -> Tensor:
    # A copy for each stream is ready before that stream's kernels, and outlives them when it is evicted.
    return upload(device, content)


def _stream(device: torch.device) -> int:
    # torch.cuda.current_stream takes longer than a launch. Inductor's generated code makes this call too.
    return torch._C._cuda_getCurrentRawStream(device.index)


@cache
def _context(index: int) -> Any:
    return checked(cuda.cuDevicePrimaryCtxRetain(checked(cuda.cuDeviceGet(index))))


@cache
def _module(index: int, program: Program) -> Any:
    major, minor = torch.cuda.get_device_capability(index)
    return checked(cuda.cuModuleLoadData(cached_cubin(program, f"sm_{major}{minor}")))


@cache
def _kernel(index: int, program: Program, name: str) -> Any:
    return checked(cuda.cuModuleGetFunction(_module(index, program), name.encode()))
