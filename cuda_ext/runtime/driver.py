"""Loads and launches kernels."""

import ctypes
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver as cuda

from lightning_rec._common.devices import stream_of
from lightning_rec.cuda_ext.runtime.compiler import Program, cached_cubin, checked

THREADS = 256
"""In every block of every kernel."""


def launch(device: torch.device, program: Program, grids: Mapping[str, tuple[int, int]], *fields: int) -> None:
    """Queue kernels in turn on torch's current stream. Each takes a struct of the 8-byte ``fields``."""
    argument = ctypes.c_char_p(struct.pack(f"{len(fields)}q", *fields))
    arguments, stream = ctypes.addressof(argument), cuda.CUstream(stream_of(device))
    with current(device):
        for name, grid in grids.items():
            kernel = _kernel(device.index, program, name)
            checked(cuda.cuLaunchKernel(kernel, *grid, 1, THREADS, 1, 1, 0, stream, arguments, 0))


@contextmanager
def current(device: torch.device) -> Iterator[None]:
    """This thread may have another device's context, or none yet."""
    checked(cuda.cuCtxPushCurrent(_context(device.index)))
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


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
