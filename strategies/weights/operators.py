"""Sorts torch's functions by what they need of a sharded tensor."""

from functools import cache
from typing import Any

import torch

_ATTRIBUTES_WITH_VALUES = frozenset({"data", "T", "mT", "H", "mH", "real"})
_DESCRIBE = frozenset(
    {"__hash__", "__len__", "dim", "ndimension", "nelement", "numel", "size", "stride", "element_size", "get_device"}
    | {"is_complex", "is_floating_point", "is_contiguous", "is_inference", "is_signed", "_is_view", "storage_offset"}
    | {"register_hook", "register_post_accumulate_grad_hook", "requires_grad_", "retain_grad", "is_pinned"}
    | {"_has_compatible_shallow_copy_type", "result_type"}
)
CONVERSIONS = frozenset(
    {"to", "type_as", "cpu", "cuda", "float", "double", "half", "bfloat16", "bool", "long", "int", "contiguous"}
)
FRESH = frozenset({"zeros_like", "ones_like", "empty_like", "full_like"})
RANDOM_FILLS = frozenset(
    {"normal_", "uniform_", "kaiming_uniform_", "bernoulli_", "exponential_", "random_", "cauchy_"}
)
_ELEMENTWISE = CONVERSIONS | FRESH | {"clone", "copy", "fill", "zero", "constant", "masked_fill", "where", "nan_to_num"}
_OPERATORS = {"truediv": "div", "rtruediv": "div", "rdiv": "div", "and": "mul", "or": "mul", "invert": "neg"}


def name_of(func: Any) -> str:
    """For an attribute, that of the attribute."""
    name: str = func.__name__
    return func.__self__.__name__ if name in ("__get__", "__set__", "__delete__") else name


def describes(func: Any) -> bool:
    """Whether it neither reads nor writes values."""
    if func.__name__ in ("__get__", "__set__", "__delete__"):
        return getattr(func.__self__, "__name__", "") not in _ATTRIBUTES_WITH_VALUES
    return func.__name__ in _DESCRIBE


def is_in_place(name: str) -> bool:
    if name.startswith("__"):
        return name.startswith("__i") and name != "__invert__"
    return name.endswith("_")


@cache
def is_elementwise(name: str) -> bool:
    bare = name.strip("_")
    candidates = [bare, bare[1:]] if name.startswith(("__r", "__i")) else [bare]
    # `max` and `min` are elementwise only when they get two tensors.
    return bare not in ("max", "min") and any(
        each in _ELEMENTWISE or _is_pointwise(_OPERATORS.get(each, each)) for each in candidates
    )


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    tags = [tag for overload in packet.overloads() for tag in getattr(packet, overload).tags]
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
