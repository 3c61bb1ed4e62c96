"""Gives the reference model a Trainer of its own, with its schedulers, callbacks and data module.

Together those hold the data set and every table, which are too big to copy. So each object is copied one attribute at a
time, when the reference model asks for it.
"""

import copy
from collections import deque
from collections.abc import Iterator
from enum import Enum
from functools import cache
from io import IOBase
from types import MethodType
from typing import Any, NoReturn

import numpy as np
from torch import Tensor, nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_rec.callbacks._baseline.generators import GENERATORS

# Anything larger is taken for data that the step only reads.
_MOST_ELEMENTS, _MOST_ITEMS = 2**24, 100_000

_ORIGIN = "_isolated_from"


def isolated(value: Any, memo: dict[int, Any]) -> Any:
    """A copy, as far as one can be made. ``memo`` is as for ``deepcopy``, and may be shared with it."""
    if id(value) in memo:
        return memo[id(value)]
    # The run may drop the value, and another object would then get its id.
    memo.setdefault(id(memo), []).append(value)
    result = memo[id(value)] = _shell(value, memo)
    if result is not value and isinstance(value, dict):
        result.update({isolated(key, memo): isolated(item, memo) for key, item in value.items()})
    elif result is not value and isinstance(value, list | deque):
        result.extend(isolated(item, memo) for item in value)
    return result


def _shell(value: Any, memo: dict[int, Any]) -> Any:
    """The copy, but without the items of a list or a dict, which may lead back to it."""
    kind: Any = type(value)
    if kind in (Tensor, nn.Parameter):
        return value.detach().clone() if value.numel() <= _MOST_ELEMENTS else value
    if kind is np.ndarray:
        return value.copy() if value.size <= _MOST_ELEMENTS else value
    if kind in GENERATORS:
        return copy.deepcopy(value)
    if kind is MethodType:
        return MethodType(value.__func__, isolated(value.__self__, memo))
    if issubclass(kind, list | deque | dict | set | tuple) and len(value) > _MOST_ITEMS:
        return value
    if kind is tuple:
        return tuple(isolated(item, memo) for item in value)
    if issubclass(kind, list | deque | dict | set):
        shell = copy.copy(value)
        if not isinstance(shell, set):
            shell.clear()
        return shell
    lazy = _copied_on_use(kind) if hasattr(value, "__dict__") else None
    if lazy is not None:
        shell = object.__new__(lazy)
        object.__getattribute__(shell, "__dict__")[_ORIGIN] = dict(vars(value)), memo
        return shell
    return _Exhaustible(kind) if issubclass(kind, Iterator) and not issubclass(kind, IOBase) else value


@cache
def _copied_on_use(kind: Any) -> type | None:
    """None for a class that keeps state outside its ``__dict__``."""
    if issubclass(kind, Enum | _BaseDataLoaderIter) or any(vars(base).get("__slots__") for base in kind.__mro__):
        return None

    def get(self: object, name: str) -> Any:
        attributes = object.__getattribute__(self, "__dict__")
        waiting, memo = attributes.get(_ORIGIN, ({}, None))
        for key in list(waiting) if name == "__dict__" else [name] if name in waiting else ():
            attributes.setdefault(key, isolated(waiting.pop(key), memo))
        if not waiting:
            attributes.pop(_ORIGIN, None)
        return kind.__getattribute__(self, name)

    try:
        # The original's `__del__` would release what the two still share.
        lazy: type = type(kind)(kind.__name__, (kind,), {"__getattribute__": get, "__del__": lambda self: None})
        object.__new__(lazy)
    except TypeError:
        return None
    return lazy


class _Exhaustible(Iterator[Any]):
    """Stands for an iterator of the run's, which cannot be copied."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __next__(self) -> NoReturn:
        raise RuntimeError(
            f"The step reads from a {self._kind.__name__} that it reaches through the Trainer, so BaselineComparison's "
            "reference model would use up the run's items. Put them in the batch, or remove the callback."
        )
