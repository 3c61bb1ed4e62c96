"""A tensor that is still on disk."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
ReadBlock = Callable[[tuple[int, ...], Tensor], None]
"""Fills a tensor with the block that starts at these offsets."""


class StoredTensor(Tensor):
    """Stands for a large tensor in a loaded checkpoint.

    Slicing it reads nothing, and ``destination.copy_(slice)`` reads only that slice, straight into place. So
    ``load_state_dict`` and the user's hooks treat it as any tensor, and a rank holds only its own block.
    """

    _read_block: ReadBlock
    _key: str
    _offsets: tuple[int, ...]

    @classmethod
    def of(cls, key: str, shape: Sequence[int], dtype: torch.dtype, read: ReadBlock) -> Self:
        stored: Self = Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=torch.device("cpu"))
        stored._read_block, stored._key, stored._offsets = read, key, (0,) * len(shape)
        return stored

    def _slice(self, dim: int = 0, start: int | None = None, end: int | None = None) -> Self:
        offsets, shape = list(self._offsets), list(self.shape)
        if shape:
            kept = range(shape[dim])[start:end]
            offsets[dim], shape[dim] = offsets[dim] + kept.start, len(kept)
        block = self.of(self._key, shape, self.dtype, self._read_block)
        block._offsets = tuple(offsets)
        return block

    def read_into(self, destination: Tensor) -> Tensor:
        self._read_block(self._offsets, destination)
        return destination

    def _read(self) -> Tensor:
        return self.read_into(torch.empty(self.shape, dtype=self.dtype, device="cpu"))

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if func in (aten.detach.default, aten.alias.default):
            return first._slice()
        if func is aten.slice.Tensor and tuple(args[4:]) in ((), (1,)):
            return first._slice(*args[1:4])
        if func is aten.copy_.default and not isinstance(first, cls) and first.shape == args[1].shape:
            return args[1].read_into(first)
        if isinstance(first, cls) and (func.is_view or func._schema.is_mutable):
            # A change made through the result would be lost without a word.
            raise RuntimeError(
                f"'{first._key}' is still on disk, so it cannot be viewed or changed in place ({func}). "
                "Put its .clone() in the checkpoint, which reads all of it, and work on that."
            )
        args, kwargs = tree_map_only(cls, cls._read, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredTensor('{self._key}', shape={tuple(self.shape)}, dtype={self.dtype})"


def rebuild(value: Any, change: Callable[[Any, tuple[Any, ...]], Any], path: tuple[Any, ...] = ()) -> Any:
    """A copy of nested dicts, lists and tuples, with what ``change(value, path)`` has replaced.

    Unlike a pytree map, it keeps a container's attributes, such as a state dict's ``_metadata``.
    """
    changed = change(value, path)
    if changed is not value:
        return changed
    if type(value) in (list, tuple):
        return type(value)(rebuild(item, change, (*path, index)) for index, item in enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            new = rebuild(item, change, (*path, key))
            if new is not item:
                changed = copy(value) if changed is value else changed
                changed[key] = new
    return changed
