"""The kernels of id_map.h, on the host or on CUDA. None of them makes the host wait."""

import secrets
import struct
from importlib import import_module

import torch
from torch import Tensor

from lightning_rec._common import devices
from lightning_rec._common.descriptors import STORED_TYPES, address
from lightning_rec.tbe import host

_IDS_IN_A_BUCKET, _CLEARING_THREADS = 3, 2**16
_TYPES = (*STORED_TYPES, torch.float64)


def _launch(name: str, device: torch.device, threads: int, *arguments: int | bytes) -> None:
    if threads and devices.runs_ahead(device):
        import_module("lightning_rec.cuda_ext.id_map").launch(name, device, threads, *arguments)
    elif threads:
        host.call(f"rec_{name}", *arguments)


class HashIndex:
    """From up to ``capacity`` ids to numbers below 2^31. It takes 21.3 bytes for each."""

    def __init__(self, capacity: int) -> None:
        self.buckets = host.empty((capacity // _IDS_IN_A_BUCKET + 1, 8), torch.int64).zero_()
        self._salt = secrets.randbits(63)

    def find(self, ids: Tensor, missing: int = -1) -> Tensor:
        values = torch.empty_like(ids)
        self._run("find_ids", ids, values, missing)
        return values

    def insert(self, ids: Tensor, values: Tensor) -> None:
        """Those whose value is not negative, which must be distinct and absent."""
        self._run("insert_ids", ids, values, 0)

    def clear(self, condition: Tensor) -> None:
        """If that flag is set."""
        if devices.runs_ahead(condition.device):
            threads = min(len(self.buckets), _CLEARING_THREADS)
            _launch("clear_index", condition.device, threads, *self._fields(), condition.data_ptr())
        elif condition:
            self.buckets.zero_()

    def _fields(self) -> tuple[int, int, int]:
        return self.buckets.data_ptr(), len(self.buckets), self._salt

    def _run(self, name: str, ids: Tensor, values: Tensor, missing: int) -> None:
        device, count = self.buckets.device, ids.numel()
        places = address(ids, "ids", torch.int64, device), address(values, "values", torch.int64, device, count)
        _launch(name, device, count, *self._fields(), *places, count, missing)


def write_first_vectors(
    shard: Tensor, corner: tuple[int, int], seed: int, deviation: float, ids: Tensor, rows: Tensor
) -> None:
    """For each id whose row is in the shard, which has that first row and column."""
    device, count = shard.device, ids.numel()
    start, stored = address(shard, "weights", shard.dtype, device), _TYPES.index(shard.dtype)
    to = struct.pack("7qd", start, stored, corner[0], len(shard), corner[1], shard.shape[1], seed, deviation)
    places = address(ids, "ids", torch.int64, device), address(rows, "rows", torch.int64, device, count)
    _launch("write_first_vectors", device, count, to, *places, count)
