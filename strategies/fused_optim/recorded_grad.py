"""What ``weight.grad`` is for a fused table."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_rec.strategies.tables.table import ShardedTable
from lightning_rec.tbe.rows import lookup_of_rows, sum_per_row
from lightning_rec.tbe.spec import Gradient, Lookup

_DESCRIBES = frozenset(
    {"__get__", "__hash__", "__len__", "dim", "is_complex", "is_floating_point", "numel", "requires_grad_", "size"}
)
_CHANGES_NOTHING = frozenset({"contiguous", "detach", "detach_", "flatten", "float"})


class TableGradient:
    """One value of a table's gradient, for this rank's shard. Zeroing starts another."""

    def __init__(self, table: ShardedTable) -> None:
        self.table = table
        self.gradient = Gradient(table.local)
        self.lookups = self.gradient.lookups
        self.of_this_rank: list[Lookup] = []
        """Lookups in a replicated table that have not been averaged over the ranks yet."""
        self.awaits_average = False
        self.squares: Tensor | None = None
        """The squared norm of the whole table's lookups, once it has been measured."""

    def scale(self, factor: Tensor | float) -> None:
        gradient = self.gradient
        if gradient.clip < math.inf:
            self.make_additive()
        if gradient.scale is None:
            gradient.scale = torch.ones((), dtype=torch.float32, device=gradient.table.weight.device)
        gradient.scale = gradient.scale * (factor.reshape(()).float() if isinstance(factor, Tensor) else factor)

    def make_additive(self) -> None:
        """Apply a scale or clip to what has been recorded, so that it does not reach what comes later."""
        gradient = self.gradient
        if gradient.scale is not None or gradient.clip < math.inf:
            self.lookups[:] = [lookup_of_rows(gradient.table, *sum_per_row(gradient))]
            gradient.scale, gradient.clip, self.squares = None, math.inf, None


class Owner(Protocol):
    """What needs the other ranks."""

    def settle(self) -> None: ...

    def norm(self, record: TableGradient, order: float) -> Tensor: ...


class RecordedGrad(Tensor):
    """A tensor with no storage, which stands for the lookups that backward recorded.

    It does what training code asks of a gradient: norms, scaling, clipping, zeroing and tests for NaN. So torch's
    clipping functions, its loss scaler and ``zero_grad`` reach the tables as they are, from Lightning or from the
    user's own hooks. Anything else is an error, never a wrong number.
    """

    record: TableGradient
    owner: Owner

    def __new__(cls, record: TableGradient, owner: Owner) -> "RecordedGrad":
        weight = record.table.local.weight
        grad: RecordedGrad = Tensor._make_wrapper_subclass(cls, weight.shape, dtype=torch.float32, device=weight.device)
        grad.record, grad.owner = record, owner
        return grad

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Recorded gradient of table '{self.record.table.name}'"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in _CHANGES_NOTHING or (name == "__get__" and func.__self__.__name__ == "data"):
            return args[0]
        if name in _DESCRIBES or (name == "__set__" and func.__self__.__name__ == "grad"):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in _ON_LISTS:
            return _on_list(func, _ON_LISTS[name], *args, **kwargs)
        if name in _OPERATIONS and isinstance(args[0], cls):
            result = _OPERATIONS[name](*args, **kwargs)
            if result is not NotImplemented:
                return result
        raise _unsupported(name, args)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise _unsupported(str(func), args)


def _unsupported(name: str, args: Any) -> NotImplementedError:
    table = next(leaf.record.table for leaf in torch.utils._pytree.tree_leaves(args) if isinstance(leaf, RecordedGrad))
    return NotImplementedError(
        f"Table '{table.name}' is fused, so its gradient is never stored in full, and this call of `{name}` cannot be "
        "applied to it. It takes norms, mul_ and div_ by a number, a symmetric clamp_, zero_, isnan, isinf and "
        f"isfinite. For anything else, keep it an ordinary parameter with RecShardedStrategy(exclude=['{table.name}'])."
    )


def _norm(grad: RecordedGrad, order: Any = None, dim: Any = None, *_: Any, **options: Any) -> Any:
    order = options.get("p", options.get("ord", order))
    order = 2.0 if order in (None, "fro") else float(order)
    return grad.owner.norm(grad.record, order) if dim is None and order > 0 else NotImplemented


def _scale(grad: RecordedGrad, factor: Tensor | float) -> Any:
    if isinstance(factor, Tensor) and factor.numel() != 1:
        return NotImplemented
    grad.owner.settle()
    grad.record.scale(factor)
    return grad


def _divide(grad: RecordedGrad, divisor: Tensor | float) -> Any:
    return _scale(grad, 1 / divisor)


def _clamp(grad: RecordedGrad, *args: Any, **options: Any) -> Any:
    low, high = (*args, *(options.get(name) for name in ("min", "max")[len(args) :]))
    if low is None or high is None or low != -high:
        return NotImplemented
    grad.owner.settle()
    grad.record.gradient.clip = min(grad.record.gradient.clip, float(high))
    return grad


def _zero(grad: RecordedGrad) -> RecordedGrad:
    grad.record = TableGradient(grad.record.table)
    return grad


def _unscale(grad: RecordedGrad, found_inf: Tensor, inverse_scale: Tensor) -> None:
    found_inf.masked_fill_(~_norm(grad).isfinite(), 1.0)
    _scale(grad, inverse_scale)


def _test(predicate: Callable[[Tensor], Tensor]) -> Callable[[RecordedGrad], Tensor]:
    """One answer for the whole table, which is what ``.any()`` or ``.all()`` would make of a full one."""
    return lambda grad: predicate(_norm(grad)).reshape(1, 1)


def _on_list(func: Any, operation: Callable[..., Any], tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    plain = [tensor for tensor in tensors if not isinstance(tensor, RecordedGrad)]
    theirs = iter((func(plain, *args, **kwargs) if plain else None) or ())
    return [operation(t, *args, **kwargs) if isinstance(t, RecordedGrad) else next(theirs, None) for t in tensors]


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "mul_": _scale,
    "div_": _divide,
    "clamp_": _clamp,
    "clip_": _clamp,
    "zero_": _zero,
    "isnan": _test(torch.isnan),
    "isinf": _test(torch.isinf),
    "isfinite": _test(torch.isfinite),
}
_ON_LISTS: dict[str, Callable[..., Any]] = {
    "_foreach_norm": _norm,
    "_foreach_mul_": _scale,
    "_foreach_zero_": _zero,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}
