"""What ``weight.grad`` is for a fused table."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_rec._compat.torch import allow_in_foreach, is_clipping_by_value
from lightning_rec.strategies.fused_optim.table_gradient import TableGradient, scale_all
from lightning_rec.strategies.weights.operators import describes, is_in_place, name_of

_CHANGES_NOTHING = frozenset({"contiguous", "detach_", "float"})


class Owner(Protocol):
    """What needs the other ranks."""

    def settle(self) -> None: ...

    def before_edit(self, *records: TableGradient) -> None: ...

    def norm(self, record: TableGradient, order: float) -> Tensor: ...

    def two_norms(self, records: Sequence[TableGradient]) -> list[Tensor]: ...

    def add_dense(self, record: TableGradient, grad: Tensor) -> None: ...


class RecordedGrad(Tensor):
    """A tensor with no storage, which stands for the lookups that backward recorded.

    Norms, scaling, clipping, zeroing and tests for NaN are notes on that record. So torch's clipping functions, its
    loss scaler and ``zero_grad`` reach the tables as they are. Any other call gets the dense gradient, built then.
    """

    record: TableGradient
    owner: Owner
    makes_table_tensors = True

    def __new__(cls, record: TableGradient, owner: Owner) -> "RecordedGrad":
        table = record.table
        shape, device = (table.rows, table.width), table.local.weight.device
        grad: RecordedGrad = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=device)
        grad.record, grad.owner = record, owner
        return grad

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Recorded gradient of table '{self.record.table.name}'"

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _values(self).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, is_first = name_of(func), kwargs or {}, bool(args) and isinstance(args[0], cls)
        if describes(func):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if is_first and name == "data" and func.__name__ == "__set__":
            return _set_data(*args)
        if is_first and name in ("data", "detach"):
            return cls(args[0].record, args[0].owner)
        if is_first and name in _CHANGES_NOTHING:
            return args[0]
        result = NotImplemented
        if name in _ON_LISTS and not any(isinstance(arg, list | tuple) for arg in args[1:]):
            result = _on_list(func, _ON_LISTS[name], *args, **kwargs)
        elif is_first and name in _OPERATIONS:
            result = _OPERATIONS[name](*args, **kwargs)
        if result is not NotImplemented:
            return result
        dense_args, dense_kwargs = tree_map_only(cls, _values, (args, kwargs))
        result = func(*dense_args, **dense_kwargs)
        return args[0] if is_first and is_in_place(name) else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only calls from C++ get here. That of ``add_`` is autograd's, with a gradient through the weight itself."""
        if func is torch.ops.aten.add_.Tensor and isinstance(args[0], cls):
            args[0].owner.add_dense(args[0].record, args[1])
            return args[0]
        args, kwargs = tree_map_only(cls, _values, (args, kwargs or {}))
        return func(*args, **kwargs)


allow_in_foreach(RecordedGrad)


def _set_data(grad: RecordedGrad, new: Tensor) -> None:
    """The old values stay with whoever holds them."""
    if isinstance(new, RecordedGrad) and new.record.table is grad.record.table:
        grad.record = new.record
        return
    grad.owner.before_edit(grad.record)
    grad.record = TableGradient(grad.record.table)
    grad.owner.add_dense(grad.record, _values(new) if isinstance(new, RecordedGrad) else new)


def _values(grad: RecordedGrad) -> Tensor:
    grad.owner.settle()
    return grad.record.shown()


def _norm(
    grad: RecordedGrad, order: Any = None, dim: Any = None, keepdim: bool = False, *_: Any, **options: Any
) -> Any:
    order = options.get("p", options.get("ord", order))
    if dim is not None or keepdim or order == "nuc" or (order not in (None, "fro") and order <= 0):
        return NotImplemented
    return grad.owner.norm(grad.record, 2.0 if order in (None, "fro") else float(order)).to(options.get("dtype"))


def _scale(grad: RecordedGrad, factor: Tensor | float) -> Any:
    return NotImplemented if _scale_all([grad], factor) is NotImplemented else grad


def _scale_all(grads: list[RecordedGrad], factor: Tensor | float) -> Any:
    if isinstance(factor, Tensor) and factor.numel() != 1:
        return NotImplemented
    records = [grad.record for grad in grads]
    grads[0].owner.before_edit(*records)
    scale_all(records, factor)
    return grads


def _norms(grads: list[RecordedGrad], ord: Any = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    if ord != 2 or dtype is not None:
        return [torch.linalg.vector_norm(grad, ord, dtype=dtype) for grad in grads]
    return grads[0].owner.two_norms([grad.record for grad in grads])


def _divide(grad: RecordedGrad, divisor: Tensor | float, **options: Any) -> Any:
    is_number = not isinstance(divisor, Tensor) or divisor.numel() == 1
    return _scale(grad, 1 / divisor) if is_number and not options else NotImplemented


def _clamp(grad: RecordedGrad, *args: Any, **options: Any) -> Any:
    limits = dict(zip(("min", "max"), args, strict=False)) | options
    low, high = limits.get("min"), limits.get("max")
    if not (isinstance(low, int | float) and isinstance(high, int | float) and low == -high):
        return NotImplemented
    grad.owner.before_edit(grad.record)
    grad.record.clip(float(high))
    return grad


def _clamp_all(grads: list[RecordedGrad], limit: float) -> Any:
    if not is_clipping_by_value():
        return NotImplemented
    return [_clamp(grad, -abs(limit), abs(limit)) for grad in grads]


def _zero(grad: RecordedGrad) -> RecordedGrad:
    grad.record.zero()
    return grad


def _unscale(grads: list[RecordedGrad], found_inf: Tensor, inverse_scale: Tensor) -> Any:
    found_inf.masked_fill_(~torch.stack(_norms(grads)).isfinite().all(), 1.0)
    return _scale_all(grads, inverse_scale)


class _Uniform(Tensor):
    """One truth value, expanded. Its ``any()`` and ``all()`` do not read it a table's size times."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func.__name__ in ("any", "all") and len(args) == 1 and not kwargs:
                return args[0][0, 0].clone()
            return func(*args, **kwargs or {})


def _test(if_finite: bool) -> Callable[[RecordedGrad], Any]:
    def test(grad: RecordedGrad) -> Any:
        if not _norm(grad).isfinite():
            return NotImplemented
        return torch.tensor(if_finite, device=grad.device).expand(grad.shape).as_subclass(_Uniform)

    return test


def _on_list(func: Any, operation: Callable[..., Any], tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    owners = [tensor.owner if type(tensor) is RecordedGrad else None for tensor in tensors]
    results = {}
    for owner in dict.fromkeys(owners):
        own = [tensor for tensor, other in zip(tensors, owners, strict=True) if other is owner]
        result = (func if owner is None else operation)(own, *args, **kwargs)
        if result is NotImplemented:
            result = func(list(map(_values, own)), *args, **kwargs)  # type: ignore[arg-type]
        results[owner] = iter(result or own)
    return list(map(next, [results[owner] for owner in owners]))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "mul_": _scale,
    "div_": _divide,
    "__idiv__": _divide,
    "clamp_": _clamp,
    "clip_": _clamp,
    "zero_": _zero,
    "isnan": _test(False),
    "isinf": _test(False),
    "isfinite": _test(True),
}
_ON_LISTS: dict[str, Callable[..., Any]] = {
    "_foreach_norm": _norms,
    "_foreach_mul_": _scale_all,
    "_foreach_clamp_min_": _clamp_all,
    "_foreach_clamp_max_": _clamp_all,
    "_foreach_zero_": lambda grads: list(map(_zero, grads)),
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}
