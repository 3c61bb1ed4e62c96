"""Finds the tensors in a batch of any shape, and finds the same ones again in the next batch."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from torch import Tensor

from lightning_rec._common import trees
from lightning_rec._common.trees import Path
from lightning_rec._compat.torchrec import is_a

if TYPE_CHECKING:
    from torchrec import KeyedJaggedTensor

Leaf: TypeAlias = "Tensor | KeyedJaggedTensor"

_DEEPEST = 6


def attributes(value: Any) -> dict[str, Any]:
    """What an object holds in its ``__dict__`` and its ``__slots__``."""
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if part for name, item in part.items()}


def _is_leaf(value: Any) -> bool:
    return isinstance(value, Tensor) or is_a(value, "KeyedJaggedTensor")


def _children(value: Any) -> Mapping[Any, Any] | None:
    # A long list of strings or numbers is not worth walking at every step.
    is_flat = isinstance(value, tuple | list) and len(value) > 64 and isinstance(value[0], str | int | float)
    if is_flat or _is_leaf(value):
        return None
    is_holder = isinstance(value, SimpleNamespace) or hasattr(type(value), "to")
    return trees.children(value) or (attributes(value) if is_holder else None)


def leaves(batch: Any) -> Iterator[tuple[Path, Leaf]]:
    return ((path, leaf) for path, leaf in trees.leaves(batch, _children, deepest=_DEEPEST) if _is_leaf(leaf))


class Part(NamedTuple):
    """A leaf of the batch, or some columns of one, such as ``batch["ids"][:, 3]``."""

    path: Path
    view: tuple[Any, ...] | None = None
    """For columns: the leaf's row shape and strides, the same two of the view, and the view's offset."""

    @classmethod
    def find(cls, value: Any, batch: Mapping[Path, Leaf]) -> "Part | None":
        for path, leaf in batch.items():
            if leaf is value:
                return cls(path)
        for path, leaf in batch.items():
            if _is_columns_of(value, leaf):
                offset = value.storage_offset() - leaf.storage_offset()
                return cls(path, (tuple(leaf.shape[1:]), leaf.stride(), tuple(value.shape[1:]), value.stride(), offset))
        return None

    def of(self, batch: Mapping[Path, Leaf]) -> "Leaf | None":
        leaf = batch.get(self.path)
        if self.view is None:
            return leaf
        leaf_shape, leaf_strides, shape, strides, offset = self.view
        if not isinstance(leaf, Tensor) or (leaf.shape[1:], leaf.stride()) != (leaf_shape, leaf_strides):
            return None
        return leaf.as_strided((len(leaf), *shape), strides, leaf.storage_offset() + offset)


def _is_columns_of(value: Any, leaf: Leaf) -> bool:
    if not (isinstance(value, Tensor) and isinstance(leaf, Tensor) and value.dim() and leaf.dim()):
        return False
    if leaf.is_sparse or value.untyped_storage().data_ptr() != leaf.untyped_storage().data_ptr():
        return False
    same_rows = (value.dtype, len(value), value.stride(0)) == (leaf.dtype, len(leaf), leaf.stride(0))
    return same_rows and 0 <= int(value.storage_offset() - leaf.storage_offset()) <= _row_span(leaf) - _row_span(value)


def _row_span(tensor: Tensor) -> int:
    return sum((size - 1) * stride for size, stride in zip(tensor.shape[1:], tensor.stride()[1:], strict=True))
