"""Walks a stored graph, and shows for each tensor that every request's part of it depends on that request alone.

No values are tried. It goes by the operators and by the symbolic shapes of their results.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_rec.inference.analysis import bags
from lightning_rec.inference.analysis.axes import (
    BATCH,
    Axes,
    Obstacle,
    Offsets,
    Size,
    Split,
    ids_of,
    require,
    role_size,
)
from lightning_rec.inference.analysis.rules import RULES, Call, Known, by_shape, is_elementwise
from lightning_rec.inference.format.graph import StoredGraph, StoredNode, decode, operator_of
from lightning_rec.inference.format.manifest import Input, Output, shape_text

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_READ_SIZES = frozenset({"sym_size", "sym_numel", "sym_constrain_range_for_size"})
# Where a size that grows says how large the result is, and so has no bearing on its values.
_SHAPE_ARGUMENTS = frozenset({"size", "shape", "sizes", "repeats", "output_size"})
# Operands that give only their type and device, or their shape.
_TEMPLATES = {"type_as": "other", "to": "other", "view_as": "other", "reshape_as": "other"}


@dataclass(frozen=True)
class ShapedGraph:
    """A stored graph with fake tensors and symbolic sizes for its inputs and for the result of each node."""

    graph: StoredGraph
    given: Mapping[str, Tensor]
    values: Sequence[Any]
    constants: Mapping[str, Tensor]
    places: Sequence[str] = ()
    """For each node, where in the user's code it was made."""


class Independence:
    def __init__(self, shaped: ShapedGraph, inputs: list[Input]) -> None:
        self._shaped = shaped
        self._inputs = {name: item for item in inputs for name in item.dtypes}
        self.axes = Axes(inputs, shaped.given)
        self._runs: dict[Size, tuple[str, str | None]] = {
            ids_of(item.run): (item.run, None) for item in inputs if item.run
        }
        self._counts: dict[str, Size] = {}
        self._known: list[Any] = []
        self._written = _written(shaped.graph["nodes"])

    def divide(self, outputs: list[Output]) -> list[Output]:
        """Return the outputs with the way in which requests share them, or raise the ``Obstacle``."""
        for index, node in enumerate(self._shaped.graph["nodes"]):
            try:
                self._known.append(self._follow(node, self._shaped.values[index], ("node", index) in self._written))
            # A rule may also stumble over an overload that it does not foresee.
            except (Obstacle, AttributeError, LookupError, TypeError, ValueError) as error:
                place = self._shaped.places[index] if self._shaped.places else ""
                if isinstance(error, Obstacle) and error.args:
                    raise
                raise Obstacle(f"{node['op']}{place} may give a result that depends on the other samples") from error
        known = self._decode(self._shaped.graph["outputs"])
        return [self._divided(output, result) for output, result in zip(outputs, known, strict=True)]

    def _divided(self, output: Output, known: Known) -> Output:
        layout = known.layout
        if isinstance(layout, Split) and layout.outer == 1:
            if layout.axis == BATCH:
                return replace(output, dim=layout.dim, run=None, feature=None)
            if run := self._runs.get(self.axes.read(known.tensor.shape[layout.dim])):
                return replace(output, dim=layout.dim, run=run[0], feature=run[1])
        raise Obstacle(f"{output.name} has the shape {shape_text(output.shape)}, with no part per request")

    def _decode(self, value: Any) -> Any:
        return decode(value, self._refer, torch.device("cpu"))

    def _refer(self, kind: str, name: Any) -> Any:
        if kind == "constant":
            tensor = self._shaped.constants[name]
            return Known(tensor, zero=tensor.shape == (1,) and not tensor.any())
        return self._known[name] if kind == "node" else self._input(name)

    def _input(self, name: str) -> Known:
        item, tensor = self._inputs[name], self._shaped.given[name]
        for dim, size in enumerate(self.axes.shape(tensor)):
            meaning = role_size(item, name, dim)
            if self.axes.grows(size) if meaning is None else size != meaning:
                raise Obstacle(f"the model needs {name}.shape[{dim}] to be {size}, which merging would change")
        # Lengths and offsets that the model overwrites no longer cut the ids.
        cut = None if ("input", name) in self._written else ids_of(item.run or item.name)
        if item.role == "offsets":
            return Known(tensor, Offsets(Split(0, BATCH, bags=cut), True, item.include_last_offset))
        cuts = item.role == "lengths" or (item.role == "features" and name == f"{item.name}.lengths")
        return Known(tensor, replace(self.axes.find(tensor), bags=cut if cuts else None))

    def _follow(self, node: StoredNode, value: Any, written: bool) -> Any:
        namespace, name = node["op"].split(".")[:2]
        if name in _READ_SIZES:
            return value
        args = self._decode(node["args"])
        if namespace == "python":
            require(name == "getitem" or value is not None)
            return args[0][args[1]] if name == "getitem" else value
        if namespace == "rec":
            known = self._lookup(name, node, args, value)
            require(not written or name != "select")
            return known

        schema = operator_of(node)._schema.arguments  # type: ignore[attr-defined]
        named = {argument.name: argument.default_value for argument in schema}
        named |= dict(zip(named, args, strict=False)) | {k: self._decode(v) for k, v in node["kwargs"].items()}
        name = name if name.endswith("__") else name.removesuffix("_")
        named.pop("self" if name.startswith("new_") else _TEMPLATES.get(name, ""), None)
        growing = {
            key
            for key, argument in named.items()
            if any(
                isinstance(leaf, _SYMBOLIC) and self.axes.grows(self.axes.read(leaf)) for leaf in tree_leaves(argument)
            )
        }
        operands = [leaf for leaf in tree_leaves(named) if isinstance(leaf, Known)]
        if not growing and all(known.layout is None for known in operands):
            zero = name in ("zeros", "new_zeros") or (name in ("lift_fresh_copy", "detach", "to") and operands[0].zero)
            return _shared(value, zero and not written and [*map(self.axes.read, value.shape)] == [1])
        require((growing <= _SHAPE_ARGUMENTS or name == "arange") and "out" not in named)
        if name == "embedding_bag":
            return [self._result(Call(name, named, value[0], self.axes), written)]
        results = value if isinstance(value, list | tuple) else [value]
        require(results and all(isinstance(result, Tensor) for result in results))
        known = [self._result(Call(name, named, result, self.axes), written) for result in results]
        return known if results is value else known[0]

    def _result(self, call: Call, written: bool) -> Known:
        if (layout := bags.layout_of(call)) is not None:
            require(isinstance(layout, Split) or not written)
            return Known(call.result, replace(layout, bags=None) if written else layout)
        rule = RULES.get(call.name) or (by_shape if is_elementwise(call.name) else None)
        require(rule)
        assert rule
        layout = rule(call)
        # A size that no operand has was read from values, which may be those of any request.
        sizes: list[Any] = [leaf for leaf in tree_leaves(call.args) if isinstance(leaf, _SYMBOLIC)]
        sizes += [size for known in call.tensors() for size in known.tensor.shape]
        require(self._symbols(call.result.shape) <= self._symbols(sizes))
        first = call.tensors()[0].layout if call.tensors() else None
        if isinstance(first, Split) and first.bags is not None and bags.keeps_values(call):
            layout = replace(layout, bags=first.bags)
        if call.name in ("ones_like", "zeros_like"):
            layout = replace(layout, fill=int(call.name == "ones_like"), outer=1)
        layout = replace(layout, squeezed=self._squeezed(call, layout))
        return Known(call.result, replace(layout, fill=None, bags=None) if written else layout)

    def _symbols(self, sizes: Sequence[Any]) -> set[Size]:
        return {symbol for size in sizes if not isinstance(size, int) for symbol in self.axes.read(size).free_symbols}

    def _squeezed(self, call: Call, layout: Split) -> bool:
        """``squeeze`` takes a lone sample's dimension away. Only what counts from the last cannot tell."""
        operands = [known for known in call.tensors() if isinstance(known.layout, Split)]
        if any(known.layout.squeezed for known in operands):
            if call.name in ("view", "reshape"):
                return False
            from_last = all(isinstance(dim, int) and dim < 0 for dim in tree_leaves([call.args.get("dim") or 0]))
            require(is_elementwise(call.name) or call.name in ("linear", "layer_norm") or from_last)
            return layout.dim == 0
        if call.name != "squeeze":
            return False
        shape = self.axes.shape(operands[0].tensor)
        dynamic = {dim for dim in call.dims(operands[0]) if not shape[dim].is_Integer}
        require(not dynamic or (dynamic == {operands[0].layout.dim} and layout.dim == 0))
        return bool(dynamic)

    def _lookup(self, name: str, node: StoredNode, args: list[Any], value: Any) -> Any:
        options = node["kwargs"]
        if all(not isinstance(known, Known) or known.layout is None for known in args):
            return _shared(value, zero=False)
        if name == "top_k":
            return self._search(args, value)
        if name == "embedding_bag":
            return [Known(value[0], bags.pooled(self.axes, *args, options["include_last_offset"]))]  # type: ignore[call-arg]
        if name in ("embedding", "check_ids", "all_in_request"):
            layout = args[0].layout
            require(isinstance(layout, Split))
            require(name != "all_in_request" or (layout.axis == BATCH and layout.outer == 1))
            return Known(value, replace(layout, fill=None, bags=None))

        bags.require_features(self.axes, *args)
        batch = args[0].layout.axis
        if name == "pooled":
            return Known(value, Split(0, batch))
        if name == "sequence":
            pairs = zip(value, options["features"], strict=True)
            return [Known(rows, Split(0, self._count(node, [feature], rows))) for rows, feature in pairs]
        axis = self._count(node, options["features"], value[1])
        return [Known(value[0], Split(1, batch, bags=axis)), *(Known(each, Split(0, axis)) for each in value[1:])]

    def _search(self, args: list[Any], value: Any) -> list[Known]:
        queries, weight, _, excluded, *_ = args
        layout = queries.layout
        require(isinstance(layout, Split) and layout.dim == 0 and weight.layout is None)
        plain = replace(layout, fill=None, bags=None)
        other = layout if excluded is None else excluded.layout
        require(isinstance(other, Split) and replace(other, fill=None, bags=None) == plain)
        return [Known(tensor, plain) for tensor in value]

    def _count(self, node: StoredNode, features: list[int], per_id: Tensor) -> Size:
        """The axis of the ids of some features."""
        source, keys = node["args"][0], [node["kwargs"]["keys"][feature] for feature in features]
        if (key := json.dumps([source, features])) not in self._counts:
            name = ", ".join(keys)
            while ids_of(name) in self.axes.growing:
                name += "'"
            self._counts[key] = ids_of(name)
            if len(features) == 1 and "input" in source:
                self._runs[ids_of(name)] = self._inputs[source["input"]].name, keys[0]
        self.axes.add(per_id.shape[0], self._counts[key])
        return self._counts[key]


def _shared(value: Any, zero: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_shared(part, zero) for part in value]
    return Known(value, zero=zero) if isinstance(value, Tensor) else value


def _written(nodes: list[StoredNode]) -> set[tuple[str, Any]]:
    """The nodes and inputs whose memory some operator overwrites. What is known of their values does not last."""
    written: set[tuple[str, Any]] = set()
    for index, node in reversed(list(enumerate(nodes))):
        schema = getattr(operator_of(node), "_schema", None) if node["op"].startswith("aten.") else None
        view = node["op"] == "python.getitem" or (schema and any(result.alias_info for result in schema.returns))
        writes = schema and schema.is_mutable and schema.name != "aten::detach_"
        if writes or (view and ("node", index) in written):
            written |= {item for first in node["args"][:1] if isinstance(first, dict) for item in first.items()}
    return written
