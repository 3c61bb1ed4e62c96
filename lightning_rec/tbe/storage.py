"""Where weights and optimizer state lie. Kernels get an address, and do not know where it points."""

import math
import mmap
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from lightning_rec._common.progress import format_bytes
from lightning_rec.tbe import host

_owners = WeakKeyDictionary[UntypedStorage, "Storage"]()
_on_host = WeakKeyDictionary[UntypedStorage, Tensor]()
"""The bytes of pinned memory as the CPU sees them, by the storage through which the GPU does."""


class Storage:
    """The memory of the device that trains the table."""

    name = "device"

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return host.empty(shape, dtype) if device.type == "cpu" else torch.empty(shape, dtype=dtype, device=device)

    def full(self, shape: Sequence[int], value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.allocate(shape, dtype, device).fill_(value)

    def adopt(self, tensor: Tensor, device: torch.device) -> Tensor | None:
        """The tensor as that device sees it, if it lies in such a place already."""
        return tensor if storage_of(tensor) is DEVICE and tensor.device == device else None

    def reserve(self, size: int) -> None:
        """Make sure of a later allocation of that many bytes, where that costs no memory."""


DEVICE = Storage()


class Pinned(Storage):
    """Host memory that a GPU reads and writes in place. To torch it is a tensor on that GPU."""

    name = "host"

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        if not (size := math.prod(shape) * dtype.itemsize):
            return super().allocate(shape, dtype, device)
        # torch's own pinned memory is rounded up to a power of two, and never given back.
        pages = import_module("lightning_rec.cuda_ext.runtime.pinning").pinned_bytes(size, device)
        _owners[pages.untyped_storage()] = self
        return self._show(pages, device).view(dtype).view(shape)

    def adopt(self, tensor: Tensor, device: torch.device) -> Tensor | None:
        if not isinstance(storage_of(tensor), Pinned):
            return None
        if tensor.untyped_storage() in _on_host and tensor.device == device:
            return tensor
        pages = torch.empty(0, dtype=torch.uint8, device="cpu").set_(on_host(tensor).untyped_storage())
        return _like(tensor, self._show(pages, device))

    def _show(self, pages: Tensor, device: torch.device) -> Tensor:
        shown: Tensor = import_module("lightning_rec.cuda_ext.runtime.pinning").seen_from(device, pages)
        _owners[shown.untyped_storage()], _on_host[shown.untyped_storage()] = self, pages
        return shown


class Disk(Storage):
    """Mapped files, whose hot pages the system caches. They have no names, so they go when the process does.

    Large pages are quicker to reach, but changing one row has the system write a whole page. That is harmless only
    while all changes may wait in the cache.

    Args:
        scattered: The bytes on this host, in these files and in others, that are changed a row at a time.
    """

    name = "disk"

    def __init__(self, folder: Path, scattered: int = 0) -> None:
        self.folder, self.was_passed_over = folder.expanduser().absolute(), False
        self._needs_small_pages = scattered > _bytes_that_may_wait()
        self._reserved: dict[int, list[Tensor]] = defaultdict(list)
        self.matrices = WeakKeyDictionary[UntypedStorage, int]()
        """Those that are in use, each with the bytes of a row."""

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
        if not (size := math.prod(shape) * dtype.itemsize):
            return torch.empty(shape, dtype=dtype, device="cpu")
        mapped = self._reserved[size].pop() if self._reserved[size] else self._map(size)
        return self._own(mapped.view(dtype).view(shape))

    def full(self, shape: Sequence[int], value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
        tensor = self.allocate(shape, dtype)
        return tensor.fill_(value) if value else tensor

    def adopt(self, tensor: Tensor, device: torch.device) -> Tensor | None:
        owner = storage_of(tensor)
        return self._own(tensor) if isinstance(owner, Disk) and owner.folder == self.folder else None

    def reserve(self, size: int) -> None:
        self._reserved[size] += [self._map(size)] if size else []

    def before_scattered_writes(self) -> None:
        """A pass in order leaves large pages in the cache. Dropped, they come back small."""
        if self.was_passed_over and self._needs_small_pages:
            self.was_passed_over = False
            for memory in (memory for memory, owner in _files() if owner is self):
                host.page_out(memory.data_ptr(), memory.nbytes())

    def _own(self, tensor: Tensor) -> Tensor:
        _owners[tensor.untyped_storage()] = self
        if tensor.dim() == 2:
            self.matrices[tensor.untyped_storage()] = tensor.shape[1] * tensor.element_size()
        return tensor

    def _map(self, size: int) -> Tensor:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # Asked first, since a reservation that fails has filled the disk for a moment.
            if size > (free := shutil.disk_usage(self.folder).free):
                raise OSError(f"only {format_bytes(free)} are free")
            with tempfile.TemporaryFile(dir=self.folder) as file:
                # Without the space reserved, a full disk would end the process with SIGBUS.
                os.posix_fallocate(file.fileno(), 0, size)
                path = f"/proc/self/fd/{file.fileno()}"
                mapped = torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu")
        except OSError as error:
            raise type(error)(
                f"Could not reserve {format_bytes(size)} for a table in {self.folder}: {error.strerror or error}. "
                "Make room there, or give another folder"
            ) from error
        if not self._needs_small_pages:
            host.madvise(mapped.data_ptr(), size, mmap.MADV_HUGEPAGE)
        # torch would take its own mapping for shared memory, and hand another process the closed descriptor.
        return torch.from_numpy(mapped.numpy())


def _files() -> list[tuple[UntypedStorage, Disk]]:
    return [(memory, owner) for memory, owner in _owners.items() if isinstance(owner, Disk)]


def _bytes_that_may_wait() -> int:
    counters = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
    return int(counters.get("nr_dirty_background_threshold", 0)) * mmap.PAGESIZE


def storage_of(tensor: Tensor) -> Storage:
    return _owners.get(tensor.untyped_storage(), DEVICE) if tensor.layout == torch.strided else DEVICE


def on_host(tensor: Tensor) -> Tensor:
    """A tensor in pinned memory as the CPU sees it, once the GPU has done its work. Any other stays as it is."""
    pages = _on_host.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
    if pages is None:
        return tensor
    torch.get_device_module(tensor.device).synchronize(tensor.device)
    return _like(tensor, pages)


def _like(tensor: Tensor, memory: Tensor) -> Tensor:
    return memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@contextmanager
def in_order() -> Iterator[None]:
    """For going through whole tables. After many scattered reads, the system would fetch files a page at a time."""

    def advise(advice: int) -> None:
        for memory, owner in _files():
            host.madvise(memory.data_ptr(), memory.nbytes(), advice)
            owner.was_passed_over = True

    advise(mmap.MADV_SEQUENTIAL)
    try:
        yield
    finally:
        advise(mmap.MADV_NORMAL)
