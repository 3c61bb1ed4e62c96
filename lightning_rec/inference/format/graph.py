"""The stored form of a graph: JSON that names operators, and nothing that is unpickled or evaluated.

``torch.export.save`` is of no use here: its schema makes no promise between releases, and loading it
unpickles. This depends on torch only through the schemas of ATen operators, which torch keeps compatible.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from lightning_rec.inference.format.errors import ExportError

StoredGraph = dict[str, Any]
StoredNode = dict[str, Any]


def dtype_name(dtype: torch.dtype | torch.layout | torch.memory_format) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {dtype_name(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}

SIZE_ARITHMETIC: dict[str, Callable[..., Any]] = {
    f"python.{name}": getattr(module, name)
    for module, names in (
        (operator, "getitem add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ not_"),
        (math, "floor ceil trunc sqrt"),
        (torch, "sym_int sym_float sym_min sym_max sym_not sym_ite sym_sum"),
    )
    for name in names.split()
}
_NAMES = {function: name for name, function in SIZE_ARITHMETIC.items()} | {torch.sym_sqrt: "python.sqrt"}
_REACH_OUTSIDE = frozenset({"aten::from_file", "aten::_print"})
_TORCH_VALUES = {
    **DTYPES,
    **{name: getattr(torch, name) for name in ("strided", "contiguous_format", "preserve_format", "channels_last")},
}


def operator_name(target: Any) -> str | None:
    """The name under which a node's target is stored, or None if an export cannot hold it."""
    if isinstance(target, torch._ops.OpOverload):
        # TorchScript's builtins share ATen's namespace, and some write files. The dispatcher has none.
        allowed = target.namespace in ("aten", "fbgemm") and torch._C._dispatch_has_kernel(target.name())
        return str(target) if allowed and target.name() not in _REACH_OUTSIDE else None
    return _NAMES.get(target)


def operator_of(node: StoredNode) -> Callable[..., Any]:
    name = node["op"]
    target: Any = SIZE_ARITHMETIC.get(name)
    if target is None and name.count(".") == 2:
        namespace, packet, overload = name.split(".")
        target = getattr(getattr(getattr(torch.ops, namespace, None), packet, None), overload, None)
    if target is None or not (name in SIZE_ARITHMETIC or operator_name(target) == name):
        raise ExportError(f"it uses the operator '{name}', which this installation lacks or does not allow")
    # Keywords become part of generated source.
    known = {argument.name for argument in target._schema.arguments} if hasattr(target, "_schema") else set()
    if unknown := set(node["kwargs"]) - known:
        raise ExportError(f"it gives the operator '{name}' the unknown arguments {sorted(unknown)}")
    function: Callable[..., Any] = target
    return function


def encode(value: Any, refer: Callable[[fx.Node], dict[str, Any]]) -> Any:
    """An argument of a node as JSON."""
    if isinstance(value, fx.Node):
        return refer(value)
    if isinstance(value, list | tuple):
        return [encode(item, refer) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, torch.device):
        return {"device": None}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format) and dtype_name(value) in _TORCH_VALUES:
        return {"torch": dtype_name(value)}
    raise ExportError(f"The model passes {value!r} to an operator, and an export cannot hold such a value.")


def decode(value: Any, follow: Callable[[str, Any], Any], device: torch.device) -> Any:
    """The reverse of :func:`encode`. ``follow`` gets the kind of each reference, and what it names."""
    if isinstance(value, list):
        return [decode(item, follow, device) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "torch":
        return _TORCH_VALUES[content]
    if kind == "float":
        return float(content)
    return device if kind == "device" else follow(kind, content)
