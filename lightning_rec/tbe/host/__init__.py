"""Launches the host kernels: passes descriptors and tensors to C++, as abi.h has them."""

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from lightning_rec._common.descriptors import STORED_TYPES, UNPOOLED, Inputs, Sources, Tables, columns_read
from lightning_rec.tbe.host.memory import empty, madvise, output, page_out

__all__ = [
    "call",
    "empty",
    "forward",
    "instruction_set",
    "madvise",
    "output",
    "page_out",
    "squared_norms",
    "sweep",
    "update",
]

_CPU = torch.device("cpu")
_BAD_OFFSETS, _OUT_OF_MEMORY, _TOO_MANY_IDS = 2, 3, 4


@cache
def instruction_set() -> str:
    """The build of the kernels that runs here. It follows torch, so ``ATEN_CPU_CAPABILITY`` lowers it."""
    return {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "portable")


@cache
def _library(name: str) -> ctypes.CDLL:
    spec = find_spec(f"{__name__}._{name}")
    if spec is None:
        raise ImportError(f"The {name} host kernels are not built. Install lightning-rec again with pip.")
    return ctypes.CDLL(spec.origin)


def call(function: str, *arguments: int | bytes) -> int:
    """Every argument is eight bytes wide. The last is the number of threads."""
    words = [value if isinstance(value, bytes) else ctypes.c_int64(value) for value in arguments]
    result: int = getattr(_library(instruction_set()), function)(*words, ctypes.c_int64(torch.get_num_threads()))
    if result == _OUT_OF_MEMORY:
        raise MemoryError("There is no memory left for the embedding kernel's scratch. Use a smaller batch.")
    if result == _TOO_MANY_IDS:
        raise ValueError("One step looks up too many ids in one table (2^31 or more). Use a smaller batch.")
    return result


def forward(
    tables: Tables, sources: Sources, inputs: Inputs, status: Tensor, number: int, count: None = None
) -> Tensor:
    """fp32: ``[batch, sum of the features' widths]`` if pooled, else ``[ids, width]``."""
    (features,), (width,) = sources.lookups, columns_read(tables, sources)
    batch, ids = inputs.batch(len(features)), inputs.ids.numel()
    result = output((ids if features[0].pooling == UNPOOLED else batch, width))
    lookup = array("q", (*inputs.addresses(_CPU), result.data_ptr(), ids, batch, width)).tobytes()
    if call("rec_forward", lookup, tables.packed, _storage(tables), sources.packed, len(features), status.data_ptr()):
        status[3] = number
    return result


def update(
    tables: Tables, rule: int, scalars: Tensor, status: Tensor, sources: Sources, inputs: Sequence[Inputs]
) -> None:
    if not status.tolist()[0]:
        _reduce("rec_update", tables, sources, inputs, _storage(tables), rule, scalars.data_ptr())


def sweep(tables: Tables, rule: int, scalars: Tensor, status: Tensor) -> None:
    if not status.tolist()[0]:
        call("rec_sweep", tables.packed, len(tables.records), _storage(tables), rule, scalars.data_ptr())


def squared_norms(tables: Tables, sources: Sources, inputs: Sequence[Inputs]) -> Tensor:
    norms = torch.zeros(len(tables.records), dtype=torch.float64, device=_CPU)
    _reduce("rec_squared_norms", tables, sources, inputs, norms.data_ptr())
    return norms


def _reduce(function: str, tables: Tables, sources: Sources, inputs: Sequence[Inputs], *arguments: int) -> None:
    lookups = array("q")
    for features, own, width in zip(sources.lookups, inputs, columns_read(tables, sources), strict=True):
        batch, ids = own.batch(len(features)), own.ids.numel()
        start, stride = own.gradient(ids if features[0].pooling == UNPOOLED else batch, width, _CPU)
        lookups.extend((*own.addresses(_CPU), start, ids, batch, stride))
    common = tables.packed, len(tables.records), lookups.tobytes(), sources.packed, sum(map(len, sources.lookups))
    if call(function, *common, *arguments) == _BAD_OFFSETS:
        raise ValueError("The offsets of a lookup do not fit its ids. Do not change a batch before the step.")


def _storage(tables: Tables) -> int:
    return STORED_TYPES.index(tables.dtype)
