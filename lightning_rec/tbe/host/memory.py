"""Host memory that spares the kernels page faults and TLB misses."""

import ctypes
import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SMALLEST_REUSED = 128 << 10
_BLOCKS_KEPT = 8

madvise = ctypes.CDLL(None).madvise
madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_msync = ctypes.CDLL(None).msync
_msync.argtypes = madvise.argtypes
_MS_SYNC, _MADV_PAGEOUT = 4, 21

_Block = NDArray[np.float32]
_blocks: deque[tuple[_Block, weakref.ref[_Block]]] = deque(maxlen=_BLOCKS_KEPT)
_lock = threading.Lock()


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialised CPU tensor, on huge pages if it is large and the system offers them."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    end = (tensor.data_ptr() + tensor.nbytes) // _HUGE_PAGE * _HUGE_PAGE
    if start < end:
        # The allocator may hand back memory that is on small pages already, and would stay there.
        madvise(start, end - start, mmap.MADV_DONTNEED)
        madvise(start, end - start, mmap.MADV_HUGEPAGE)
    return tensor


def page_out(start: int, size: int) -> None:
    """Write a mapped file's pages to the disk, and drop them from the cache."""
    _msync(start, size, _MS_SYNC)
    madvise(start, size, _MADV_PAGEOUT)


def output(shape: tuple[int, ...]) -> Tensor:
    """An uninitialised fp32 tensor, in the memory of an earlier output if nothing refers to that any more."""
    size = math.prod(shape)
    if size * 4 < _SMALLEST_REUSED:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    with _lock:
        block = _take_block(size)
        # The tensor's storage holds the only reference to this view, so the view dies with the last alias.
        lease = block[:size].reshape(shape)
        _blocks.append((block, weakref.ref(lease)))
    return torch.from_numpy(lease)


def _take_block(size: int) -> _Block:
    for index in reversed(range(len(_blocks))):
        block, lease = _blocks[index]
        if lease() is None and size <= len(block) <= 2 * size:
            del _blocks[index]
            return block
    # Unpooled outputs change size from batch to batch.
    return empty([size + size // 8], torch.float32).numpy()
