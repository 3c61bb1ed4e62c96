"""What the host and the CUDA kernels are told of tables and lookups.

A description is built once for each set of addresses and shapes, and is known by its identity from then on. So is
everything that a launcher derives from it, and a step's cost on the host hardly grows with the number of tables.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import starmap
from typing import NamedTuple

import torch
from torch import Tensor

SUM, MEAN, UNPOOLED = range(3)
STATES = (0, 1, 1, 1, 2, 3, 1, 2)
"""How many state tensors each rule of row_update.h has."""
ROW_WISE_ADAGRAD = 3
STORED_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class TableRecord(NamedTuple):
    """The `Table` of row_update.h. An address is 0 where there is no such tensor."""

    weight: int
    rows: int
    width: int
    first: int = 0
    second: int = 0
    third: int = 0
    stamps: int = 0
    first_row: int = 0
    first_column: int = 0
    scalars: int = 0
    """Its row in the step's scalars."""


TABLE = struct.Struct(f"{len(TableRecord._fields)}q")


@dataclass(frozen=True, eq=False)
class Tables:
    """The tables of one call."""

    dtype: torch.dtype
    records: tuple[TableRecord, ...]

    @cached_property
    def packed(self) -> bytes:
        return b"".join(starmap(TABLE.pack, self.records))


class Source(NamedTuple):
    """One feature of a lookup."""

    lookup: int
    table: int
    """-1 leaves the feature out."""
    pooling: int
    column: int
    """Its first in the lookup's output."""


@dataclass(frozen=True, eq=False)
class Sources:
    """The features of each lookup of one call."""

    lookups: tuple[tuple[Source, ...], ...]

    @cached_property
    def packed(self) -> bytes:
        return b"".join(struct.pack("4q", *source) for features in self.lookups for source in features)

    @cached_property
    def has_means(self) -> bool:
        return any(source.pooling == MEAN for features in self.lookups for source in features)


class Inputs(NamedTuple):
    """The tensors of one lookup, as `tbe.spec.Lookup` explains them."""

    ids: Tensor
    offsets: Tensor
    weights: Tensor | None = None
    grad: Tensor | None = None

    def addresses(self, device: torch.device) -> tuple[int, int, int]:
        return (
            address(self.ids, "ids", torch.int64, device),
            address(self.offsets, "offsets", torch.int64, device),
            address(self.weights, "weights", torch.float32, device, self.ids.numel()),
        )

    def batch(self, features: int) -> int:
        batch, rest = divmod(self.offsets.numel() - 1, features)
        if rest or batch < 0:
            raise ValueError(f"Expected {features} * batch + 1 offsets, but got {self.offsets.numel()}.")
        return batch

    def gradient(self, rows: int, columns: int, device: torch.device) -> tuple[int, int]:
        """Where the gradient starts, and how many elements lie between the starts of its rows."""
        grad = self.grad
        assert grad is not None
        if grad.dim() != 2 or grad.shape[0] != rows or grad.shape[1] < columns:
            raise ValueError(f"Expected a gradient of {rows} rows and {columns} columns, but got {list(grad.shape)}.")
        is_dense = grad.is_contiguous()
        if (grad.dtype, grad.device) != (torch.float32, device) or not (is_dense or grad.stride(1) == 1):
            raise ValueError(
                f"Expected a torch.float32 gradient with contiguous rows on {device}, but got {grad.dtype} on "
                f"{grad.device} with strides {grad.stride()}."
            )
        return grad.data_ptr(), grad.shape[1] if is_dense else grad.stride(0)


def address(tensor: Tensor | None, role: str, dtype: torch.dtype, device: torch.device, size: int = -1) -> int:
    """Where a contiguous tensor starts, or 0 for none. A wrong tensor would make a kernel corrupt memory."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype or tensor.device != device or not tensor.is_contiguous():
        raise ValueError(
            f"Expected contiguous {dtype} {role} on {device}, but got {tensor.dtype} on {tensor.device} "
            f"with strides {tensor.stride()}."
        )
    if size >= 0 and tensor.numel() != size:
        raise ValueError(f"Expected {size} elements in the {role}, but got {tensor.numel()}.")
    return tensor.data_ptr()


Fingerprint = tuple[tuple[int, ...], tuple[tuple[torch.Size, torch.dtype], ...], bool]


def fingerprint(tensors: Sequence[Tensor]) -> Fingerprint:
    """All that a description depends on. It holds no tensor, so a cache keeps no table alive."""
    kinds = tuple([(tensor.shape, tensor.dtype) for tensor in tensors])
    return tuple(map(Tensor.data_ptr, tensors)), kinds, all(map(Tensor.is_contiguous, tensors))


@lru_cache(maxsize=512)
def tables_of(
    weights: Fingerprint,
    rule: int = 0,
    states: Fingerprint = ((), (), True),
    stamps: Fingerprint = ((), (), True),
    places: tuple[tuple[int, int, int], ...] = (),
) -> Tables:
    """``states`` has each table's in turn. ``places`` has the last three fields of each record."""
    starts, kinds, contiguous = weights
    dtype, per_table = kinds[0][1], STATES[rule]
    if dtype not in STORED_TYPES:
        raise ValueError(f"A table is {dtype}. Store tables as float32, float16 or bfloat16.")
    if not contiguous or any(other != dtype for _, other in kinds):
        raise ValueError(f"The tables of one call must be contiguous and all {dtype}, but one is not.")
    sizes = [rows if rule == ROW_WISE_ADAGRAD else rows * width for (rows, width), _ in kinds]
    _require(states, "optimizer state", torch.float32, [size for size in sizes for _ in range(per_table)])
    _require(stamps, "stamps", torch.int32, [shape[0] for shape, _ in kinds] if stamps[0] else [])
    records = []
    for index, (start, ((rows, width), _)) in enumerate(zip(starts, kinds, strict=True)):
        state = (*states[0][index * per_table : (index + 1) * per_table], 0, 0, 0)[:3]
        rest = stamps[0][index] if stamps[0] else 0, *(places[index] if places else ())
        records.append(TableRecord(start, rows, width, *state, *rest))
    return Tables(dtype, tuple(records))


def _require(tensors: Fingerprint, role: str, dtype: torch.dtype, sizes: list[int]) -> None:
    _, kinds, contiguous = tensors
    if not contiguous or len(kinds) != len(sizes) or any(other != dtype for _, other in kinds):
        raise ValueError(f"Expected the {role} as {len(sizes)} contiguous {dtype} tensors, but got {kinds}.")
    for (shape, _), size in zip(kinds, sizes, strict=True):
        if shape.numel() != size:
            raise ValueError(f"Expected {size} elements in the {role}, but got {shape.numel()}.")


@lru_cache(maxsize=512)
def sources_of(*lookups: tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]) -> Sources:
    """For each lookup: its features' tables, poolings and columns."""
    return Sources(
        tuple(
            tuple(Source(number, *feature) for feature in zip(*lookup, strict=True))
            for number, lookup in enumerate(lookups)
        )
    )


@lru_cache(maxsize=512)
def columns_read(tables: Tables, sources: Sources) -> list[int]:
    """How wide each lookup's output or gradient must be."""
    widths = [{tables.records[f.table].width for f in features if f.table >= 0} for features in sources.lookups]
    for features, distinct in zip(sources.lookups, widths, strict=True):
        if features[0].pooling == UNPOOLED and len(distinct) > 1:
            raise ValueError(f"The tables of an unpooled lookup must share a width, but have {sorted(distinct)}.")
    return [
        max((f.column + tables.records[f.table].width for f in features if f.table >= 0), default=0)
        for features in sources.lookups
    ]
