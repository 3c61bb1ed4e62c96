"""Embedding tables as rows of bytes.

A row of ``fp32`` or ``fp16`` is its values. A row of ``int8`` or ``int4`` is an fp16 scale, an fp16 bias and
then the unsigned codes (two to a byte for ``int4``, low half first), and stands for ``code * scale + bias``.
Either is in the table's ``unit``.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_rec._common import progress
from lightning_rec.inference.format.errors import ExportError

Allocate = Callable[[Sequence[int], torch.dtype], Tensor]
"""Gives uninitialised memory on the host, for something of a table's size."""
BITS = {"fp32": 32, "fp16": 16, "int8": 8, "int4": 4}
_FLOATS = {"fp32": torch.float32, "fp16": torch.float16}
_SCALE_AND_BIAS_BYTES = 4
_CHUNK_VALUES = 1 << 19
# Values are lifted to below 2 ** this. FBGEMM's CUDA kernel decodes in fp16, and needs room above them.
_LIFTED_EXPONENT = 9


@dataclass(frozen=True)
class StoredTable:
    name: str
    rows: int
    dim: int
    dtype: str
    max_error: float
    """The largest difference between a stored value and its fp32 original."""
    relative_error: float
    """The norm of all differences over the norm of the original table."""
    unit: float = 1.0
    """What a stored 1 stands for: a power of two that lifts small values to where fp16 has all its digits."""

    @property
    def bytes(self) -> int:
        return self.rows * row_bytes(self.dim, self.dtype)


def row_bytes(dim: int, dtype: str) -> int:
    return math.ceil(dim * BITS[dtype] / 8) + (0 if dtype in _FLOATS else _SCALE_AND_BIAS_BYTES)


def in_memory(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def pack(name: str, weight: Tensor, dtype: str, allocate: Allocate = in_memory) -> tuple[StoredTable, Tensor]:
    """Return the description and the ``[rows, row_bytes]`` bytes of ``weight`` in ``dtype``."""
    rows, dim = weight.shape
    if row_bytes(dim, dtype) >= row_bytes(dim, "fp32"):
        dtype = "fp32"
    if dtype == "fp32":
        values = weight.detach()
        if values.dtype != torch.float32 or not values.is_cpu:
            values = progress.copy(allocate(values.shape, torch.float32), values)
        return StoredTable(name, rows, dim, dtype, 0.0, 0.0), _pack_rows(values, dtype)

    peak = max(abs(float(bound)) for bound in weight.detach().aminmax())
    unit = 2.0 ** min(max(math.frexp(peak)[1] - _LIFTED_EXPONENT, -120), 0)
    packed = allocate((rows, row_bytes(dim, dtype)), torch.uint8)
    largest = squared_error = squared_norm = 0.0
    step = max(1, _CHUNK_VALUES // dim)
    for chunk, stored in zip(weight.detach().split(step), packed.split(step), strict=True):
        chunk = chunk.float().cpu()
        stored.copy_(_pack_rows(chunk / unit, dtype))
        error = unpack(stored, dim, dtype) * unit - chunk
        if not error.isfinite().all():
            raise ExportError(
                f"Table '{name}' has values that {dtype} cannot hold: NaN, infinite, or beyond fp16's 65504. "
                "Check whether training diverged, or export with table_dtype='fp32'."
            )
        progress.advance(stored.nbytes)
        largest = max(largest, float(error.abs().max()))
        squared_error += float((error / unit).square().sum())
        squared_norm += float((chunk / unit).square().sum())
    relative = math.sqrt(squared_error / squared_norm) if squared_norm else 0.0
    return StoredTable(name, rows, dim, dtype, largest, relative, unit), packed


def _pack_rows(values: Tensor, dtype: str) -> Tensor:
    if dtype in _FLOATS:
        return values.to(_FLOATS[dtype]).contiguous().view(torch.uint8)
    steps = 2 ** BITS[dtype] - 1
    low, high = values.aminmax(dim=1, keepdim=True)
    bias = low.half()
    exact = ((high - bias) / steps).clamp(min=0)
    scale = exact.half()
    # A subnormal scale has few digits. Rounded down, it would leave the greatest values many steps out of reach.
    short = (scale < exact) & (scale < torch.finfo(torch.float16).tiny)
    scale = scale.nextafter(torch.ones_like(scale)).where(short, scale)
    codes = ((values - bias) / scale).nan_to_num(0, 0, 0).round().clamp(0, steps).to(torch.uint8)
    if dtype == "int4":
        codes = F.pad(codes, (0, values.shape[1] % 2))
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return torch.cat([torch.cat([scale, bias], dim=1).view(torch.uint8), codes], dim=1)


def unpack(packed: Tensor, dim: int, dtype: str) -> Tensor:
    """The values of some rows, in their table's unit. Uses no FBGEMM kernel, so that it can check them."""
    if dtype in _FLOATS:
        return packed.view(_FLOATS[dtype]).float()
    head = packed[:, :_SCALE_AND_BIAS_BYTES].flatten().clone()
    scale, bias = head.view(torch.float16).float().view(-1, 2).split(1, dim=1)
    codes = packed[:, _SCALE_AND_BIAS_BYTES:]
    if dtype == "int4":
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)[:, :dim]
    return torch.addcmul(bias, codes.float(), scale)


def block_rows(table: StoredTable, shards: int) -> int:
    """Shard ``s`` holds the rows from ``s * block_rows`` on."""
    return math.ceil(table.rows / shards)


def write_shard(packed: Tensor, shard: int, block: Tensor) -> None:
    """Fill ``block`` with one shard's rows, padded to its width. The last shards are filled up with empty rows."""
    rows = packed[shard * len(block) : (shard + 1) * len(block)]
    progress.copy(block[: len(rows), : rows.shape[1]], rows)
    block[len(rows) :], block[:, rows.shape[1] :] = 0, 0
