"""Copies a batch, so that a loader which refills its tensors cannot change it while the next one is fetched."""

import copy
from collections.abc import Mapping
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from lightning_rec._common import trees
from lightning_rec.strategies.pipeline.batch_parts import attributes

MOST_BYTES, MOST_OBJECTS = 2**30, 2**16
_SCALARS = (str, bytes, int, float, complex, np.generic, type(None))
_SHARED = (*_SCALARS, Enum, type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)


def copy_batch(batch: Any) -> tuple[Any, list[Tensor]]:
    """The copy, and its tensors. Raises a TypeError for a batch that is no plain data of a moderate size."""
    copies: dict[int, Any] = {}
    seen, waiting, size, tensors = set[int](), [batch], 0, []
    while waiting:
        value = waiting.pop()
        if isinstance(value, _SHARED) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor | np.ndarray):
            size += 0 if getattr(value, "is_sparse", False) else value.nbytes
        if size > MOST_BYTES or len(seen) > MOST_OBJECTS:
            raise TypeError(f"it holds more than {MOST_BYTES >> 30} GiB or {MOST_OBJECTS:,} objects")
        if isinstance(value, Tensor):
            if value.requires_grad:
                raise TypeError("it holds a tensor that requires a gradient")
            # `deepcopy` would copy all of the data set that a tensor is a slice of.
            tensors.append(value.clone())
            copies[id(value)] = tensors[-1]
            copies[-id(value)] = value  # Keeps the id from being used again.
        elif type(value) is list and all(isinstance(item, _SCALARS) for item in value):
            copies[id(value)], copies[-id(value)] = list(value), value
        else:
            waiting += _children(value).values()
    try:
        return copy.deepcopy(batch, copies), tensors
    except Exception as error:
        raise TypeError(f"it cannot be copied ({error})") from error


def _children(value: Any) -> Mapping[Any, Any]:
    return (trees.children(value) if isinstance(value, Mapping | tuple | list) else None) or attributes(value)
