"""The stored form of a graph: JSON that names operators, and nothing that is unpickled or evaluated.

``torch.export.save`` is of no use here: its schema makes no promise between releases, and loading it
unpickles. This depends on torch only through the schemas of ATen operators, which torch keeps compatible.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from lightning_rec.inference import checks
from lightning_rec.inference.builder import DTYPES, Value, dtype_name
from lightning_rec.inference.errors import ExportError
from lightning_rec.inference.lookups import Buckets, Lookups

StoredGraph = dict[str, Any]
StoredNode = dict[str, Any]

_SIZE_ARITHMETIC: dict[str, Callable[..., Any]] = {
    f"python.{name}": getattr(module, name)
    for module, names in (
        (operator, "getitem add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ not_"),
        (math, "floor ceil trunc sqrt"),
        (torch, "sym_int sym_float sym_min sym_max sym_not sym_ite sym_sum"),
    )
    for name in names.split()
}
_NAMES = {function: name for name, function in _SIZE_ARITHMETIC.items()} | {torch.sym_sqrt: "python.sqrt"}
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


def _operator(node: StoredNode) -> Callable[..., Any]:
    name = node["op"]
    target: Any = _SIZE_ARITHMETIC.get(name)
    if target is None and name.count(".") == 2:
        namespace, packet, overload = name.split(".")
        target = getattr(getattr(getattr(torch.ops, namespace, None), packet, None), overload, None)
    if target is None or not (name in _SIZE_ARITHMETIC or operator_name(target) == name):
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


def takes_features_directly(node: StoredNode) -> bool:
    """Whether a node looks up the ids of a ``KeyedJaggedTensor`` as the request gives them."""
    return node["op"] in ("rec.pooled", "rec.sequence") and all(
        argument is None or "input" in argument for argument in node["args"]
    )


class Expansion:
    """Adds the nodes of a stored graph to a graph under construction."""

    def __init__(self, lookups: Lookups, constants: Mapping[str, Tensor]) -> None:
        self.lookups = lookups
        self.inputs: dict[str, Value] = {}
        self._constants = constants
        self._values: list[Value] = []

    def input(self, name: str) -> Value:
        if name not in self.inputs:
            self.inputs[name] = self.lookups.builder.input(name)
        return self.inputs[name]

    def run(self, graph: StoredGraph, ready: Mapping[int, Buckets]) -> tuple[Value, ...]:
        """Return the outputs. ``ready`` holds, by node, the ids that arrive already bucketized."""
        for index, node in enumerate(graph["nodes"]):
            self._values.append(self._expand(node, ready.get(index)))
        return tuple(self._decode(graph["outputs"]))

    def bucketize(self, node: StoredNode) -> Buckets:
        options = node["kwargs"]
        lengths, ids, weights = self._decode(node["args"])
        bags = self.lookups.select(lengths, ids, weights, options["keys"], options["features"])
        names = [options["keys"][feature] for feature in options["features"]]
        return self.lookups.bucketize(bags, names, options["tables"], sequence=node["op"] == "rec.sequence")

    def _expand(self, node: StoredNode, buckets: Buckets | None) -> Value:
        lookups, options = self.lookups, node["kwargs"]
        if node["op"] == "rec.pooled":
            return lookups.pooled(buckets or self.bucketize(node), options["tables"], options["means"])
        if node["op"] == "rec.sequence":
            return lookups.sequence(buckets or self.bucketize(node), options["tables"])
        args = self._decode(node["args"])
        if node["op"] == "rec.select":
            return lookups.select(*args, **options)
        if node["op"] == "rec.embedding":
            return lookups.embedding(*args, **options)
        if node["op"] == "rec.embedding_bag":
            return (lookups.embedding_bag(*args, **options),)
        if node["op"] == "rec.check_ids":
            names = [options["name"]], [options["table"]], [options["rows"]]
            return lookups.builder.call(checks.checked_ids, *args, None, *names)
        if node["op"] == "python.getitem" and isinstance(args[0], tuple):
            return args[0][args[1]]
        kwargs = {name: self._decode(value) for name, value in options.items()}
        return lookups.builder.call(_operator(node), *args, **kwargs)

    def _decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        decoders: dict[str, Callable[[Any], Any]] = {
            "node": self._values.__getitem__,
            "input": self.input,
            "constant": lambda name: self.lookups.builder.constant(self._constants[name]),
            "float": float,
            "device": lambda _: self.lookups.store.devices[0],
            "torch": _TORCH_VALUES.__getitem__,
        }
        return decoders[kind](content)
