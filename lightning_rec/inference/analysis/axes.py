"""The sizes that grow when requests are merged, and the ways in which a tensor can lie along them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.utils._sympy.functions import FloorDiv

from lightning_rec.inference.format.manifest import Input

BATCH = sympy.Symbol("batch", integer=True, positive=True)
Size = Any
"""A SymPy expression."""


class Obstacle(Exception):
    """What keeps a graph from being cleared for merging."""


def require(condition: object) -> None:
    if not condition:
        raise Obstacle


@dataclass(frozen=True)
class Split:
    """Each element belongs to one sample or id of ``axis``, and is what that one's request would give alone.

    Dimension ``dim`` is ``[outer, axis, inner]`` flattened. A tensor of one value, ``fill``, fits any ``outer``.
    """

    dim: int
    axis: Size
    outer: Size = 1
    fill: float | None = None
    bags: Size | None = None
    """The axis of the ids whose bags have these lengths, if that is what they are."""
    squeezed: bool = False
    """Whether the dimension is gone when its size is 1."""


@dataclass(frozen=True)
class Offsets:
    """The running sums of some lengths, with or without the first (0) and the last (the total)."""

    lengths: Split
    first: bool
    last: bool


@dataclass(frozen=True)
class Positions:
    """``arange(size) * step`` for a size that grows. It may only pick each sample's own part of a tensor."""

    size: Size
    step: Size = 1


@dataclass(frozen=True)
class Owners:
    """For each id of some bags, the number of its bag in the whole call, or with ``starts`` that bag's offset."""

    lengths: Split
    starts: bool = False


def expression(size: Any) -> Size:
    symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return size.node.expr if symbolic else sympy.sympify(size)


def quotient(size: Size, divisor: Size) -> Size | None:
    """``size / divisor`` if that is a whole number for all sizes."""
    if divisor == 0:
        return None
    result = sympy.S(size) / divisor
    result = result if result.is_integer else sympy.cancel(result)
    return result if result.is_integer else None


def role_size(item: Input, name: str, dim: int) -> Size | None:
    """The size that an input's role gives one dimension of one of its tensors, if it gives one."""
    if item.role == "features":
        return (BATCH if dim else None) if name == f"{item.name}.lengths" else ids_of(item.name)
    if dim or item.role == "whole":
        return None
    return ids_of(item.run or "") if item.role == "entries" else BATCH + int(item.include_last_offset)


def ids_of(name: str) -> Size:
    return sympy.Symbol(f"ids of {name}", integer=True, nonnegative=True)


class Axes:
    """Reads the symbols of a trace as the batch size and the numbers of ids."""

    def __init__(self, inputs: list[Input], given: Mapping[str, Tensor]) -> None:
        self.meanings: dict[Size, Size] = {}
        self.growing = {BATCH}
        for item in inputs:
            for name in item.dtypes:
                for dim, size in enumerate(map(expression, given[name].shape)):
                    if (meaning := role_size(item, name, dim)) is not None:
                        self.growing |= meaning.free_symbols
                        if size.is_Symbol:
                            self.meanings.setdefault(size, meaning)

    def add(self, size: Any, axis: Size) -> None:
        """A number of ids that the graph finds. If the trace took it to equal another size, merging could not."""
        symbol = expression(size)
        require(symbol.is_Symbol and self.meanings.setdefault(symbol, axis) == axis)
        self.growing.add(axis)

    def read(self, size: Any) -> Size:
        return expression(size).xreplace(self.meanings).replace(FloorDiv, _divided)

    def shape(self, tensor: Tensor) -> list[Size]:
        return [self.read(size) for size in tensor.shape]

    def grows(self, size: Size) -> bool:
        return not self.growing.isdisjoint(size.free_symbols)

    def find(self, tensor: Tensor) -> Split:
        """The one dimension that grows, which must do so in proportion to one axis."""
        growing = [(dim, size) for dim, size in enumerate(self.shape(tensor)) if self.grows(size)]
        require(len(growing) == 1)
        ((dim, size),) = growing
        axis = min(size.free_symbols & self.growing, key=str)
        each = quotient(size, axis)
        require(each is not None and not self.grows(each))
        return Split(dim, axis)


def _divided(size: Size, divisor: Size) -> Size:
    whole = quotient(size, divisor)
    return FloorDiv(size, divisor) if whole is None else whole
