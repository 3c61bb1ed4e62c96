"""Host memory that a GPU can address."""

import mmap
import os
import weakref
from types import SimpleNamespace

import numpy as np
import torch
from cuda.bindings import driver as cuda
from torch import Tensor

from lightning_rec.cuda_ext.runtime.compiler import checked
from lightning_rec.cuda_ext.runtime.driver import current

_FLAGS = cuda.CU_MEMHOSTREGISTER_PORTABLE | cuda.CU_MEMHOSTREGISTER_DEVICEMAP


def pinned_bytes(size: int, device: torch.device) -> Tensor:
    """A CPU tensor on pages of its own, which stay pinned for as long as it lives."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # A loader's forked workers would otherwise get a copy of every pinned page.
    pages.madvise(mmap.MADV_DONTFORK)
    array = np.frombuffer(pages, np.uint8)
    with current(device):
        (failure,) = cuda.cuMemHostRegister(array.ctypes.data, size, _FLAGS)
    if failure:
        raise MemoryError(
            f"Could not pin {size / 2**30:,.1f} GiB of host memory for a table ({failure.name}). Free some, raise the "
            "container's limit on locked memory, or keep fewer tables on the host."
        )
    weakref.finalize(array, _unpin, array.ctypes.data, pages, device, os.getpid()).atexit = False
    return torch.from_numpy(array)


def _unpin(address: int, pages: mmap.mmap, device: torch.device, process: int) -> None:
    """``pages`` is here so that it outlives the GPU's last access."""
    if os.getpid() == process:
        with current(device):
            cuda.cuCtxSynchronize()
            cuda.cuMemHostUnregister(address)


def seen_from(device: torch.device, pages: Tensor) -> Tensor:
    """The same bytes, as a tensor on that GPU, which keeps them alive."""
    with current(device):
        address = int(checked(cuda.cuMemHostGetDevicePointer(pages.data_ptr(), 0)))
    interface = {"shape": (len(pages),), "typestr": "|u1", "data": (address, False), "version": 2}
    with torch.cuda.device(device):
        shown = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, pages=pages))
    if (shown.device, shown.data_ptr()) != (device, address):
        raise RuntimeError(f"A table that was pinned for {shown.device} cannot move to {device}. Load a checkpoint.")
    return shown
