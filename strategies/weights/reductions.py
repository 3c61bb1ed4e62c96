"""Sums, means, norms and extremes of a sharded tensor, from one number, row or column of each rank's."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Reduce = Callable[[str, int | None, float | None], Tensor]
"""From "sum", "amax" or "amin", a dimension and a power for the absolute values, to the result over all shards."""

_PARAMETERS = {
    **dict.fromkeys(("sum", "mean", "amax", "amin", "any", "all"), ("dim", "keepdim")),
    **dict.fromkeys(("max", "min"), ()),
    "count_nonzero": ("dim",),
    **dict.fromkeys(("var", "std"), ("dim",)),
    "norm": ("p", "dim", "keepdim"),
    **dict.fromkeys(("linalg_vector_norm", "linalg_norm"), ("ord", "dim", "keepdim")),
}
NAMES = frozenset(_PARAMETERS)


def reduced(name: str, tensor: Tensor, args: Any, kwargs: Any, reduce_of: Callable[[Tensor], Reduce]) -> Any:
    """The result of that call on ``tensor``, or NotImplemented if it takes more than such a reduction."""
    names = _PARAMETERS[name]
    given = {
        **dict(zip(names, args, strict=False)),
        **{key: value for key, value in kwargs.items() if value is not None},
    }
    dtype = given.pop("dtype", None)
    if len(args) > len(names) or not given.keys() <= set(names):
        return NotImplemented
    dims = given.get("dim")
    dims = [0, 1] if dims is None else [dims] if type(dims) is int else [] if isinstance(dims, bool) else list(dims)
    if not dims or not all(isinstance(each, int) and -2 <= each < 2 for each in dims):
        return NotImplemented
    dim = dims[0] % 2 if len(dims) == 1 else None
    result = _reduce(name, tensor if dtype is None else tensor.to(dtype), dim, given, reduce_of)
    if result is NotImplemented or not given.get("keepdim"):
        return result
    return result.view(1, 1) if dim is None else result.unsqueeze(dim)


def _reduce(name: str, tensor: Tensor, dim: int | None, given: dict[str, Any], reduce_of: Callable[..., Reduce]) -> Any:
    count = tensor.numel() if dim is None else tensor.shape[dim]
    if name in ("any", "all", "count_nonzero"):
        total = reduce_of(tensor != 0)("sum", dim, None)
        return total > 0 if name == "any" else total == count if name == "all" else total
    if name == "sum":
        total = reduce_of(tensor)("sum", dim, None)
        return total.to(tensor.dtype) if tensor.is_floating_point() else total
    differentiable = tensor.requires_grad and torch.is_grad_enabled()
    if name.endswith(("max", "min")):
        return NotImplemented if differentiable else reduce_of(tensor)(f"a{name[-3:]}", dim, None).to(tensor.dtype)
    if not tensor.is_floating_point():
        return NotImplemented
    if name == "mean":
        return (reduce_of(tensor)("sum", dim, None) / count).to(tensor.dtype)
    if name in ("var", "std"):
        # The mean's own gradient cancels.
        centered = tensor - tensor.detach().mean(dim, keepdim=True)
        variance = reduce_of(centered)("sum", dim, 2.0) / (count - 1)
        return (variance if name == "var" else variance.sqrt()).to(tensor.dtype)
    order = given.get("p", given.get("ord"))
    is_matrix_norm = name == "linalg_norm" and dim is None and order not in (None, "fro")
    if is_matrix_norm or order == "nuc" or (order not in (None, "fro") and order <= 0):
        return NotImplemented
    order = 2.0 if order in (None, "fro") else float(order)
    if order == math.inf:
        return NotImplemented if differentiable else reduce_of(tensor.abs())("amax", dim, None).to(tensor.dtype)
    total = reduce_of(tensor)("sum", dim, order)
    # As in torch, a norm of zero has a gradient of zero.
    return (total.where(total != 0, 1).pow(1 / order) * (total != 0)).to(tensor.dtype)
