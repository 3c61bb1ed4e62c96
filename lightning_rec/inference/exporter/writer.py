"""Writes a trace as a stored graph, and sorts the model's tensors into tables and constants."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from lightning_rec.inference.analysis.independence import ShapedGraph
from lightning_rec.inference.exporter.stand_ins import ops
from lightning_rec.inference.exporter.tracing import Trace, named_arguments, place_of
from lightning_rec.inference.exporter.views import table_modules
from lightning_rec.inference.format.errors import ExportError
from lightning_rec.inference.format.graph import StoredNode, dtype_name, encode, operator_name

aten = torch.ops.aten
_EMBEDDING_BAG = (aten.embedding_bag.default, aten.embedding_bag.padding_idx)
_MEAN, _MAX = 1, 2


class Weights:
    """The tensors that the graphs of one export share."""

    def __init__(self, model: nn.Module) -> None:
        self.tables: dict[str, Tensor] = {}
        """The weights that the graphs look up, by name, in the order in which they number them."""
        self.ordinary_tables: dict[str, str] = {}
        self.constants: dict[str, Tensor] = {}
        self.table_names: dict[int, str] = {}
        for name, (_, module) in table_modules(model).items():
            self.table_names.setdefault(id(module.weight), name)

    def find_ordinary_tables(self, trace: Trace) -> None:
        for node, weight in trace.weights.items():
            if id(weight) in self.table_names:
                for reason in filter(None, (_why_ordinary(node, user) for user in node.users)):
                    self.ordinary_tables.setdefault(self.table_names[id(weight)], reason)

    def constant(self, tensor: Tensor) -> str:
        for name, known in self.constants.items():
            # Each trace has its own copy of a tensor that forward() makes.
            if known is tensor or (not isinstance(tensor, nn.Parameter) and _same_values(known, tensor)):
                return name
        self.constants[name := str(len(self.constants))] = tensor
        return name


def _same_values(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.device) == (other.dtype, other.device) and torch.equal(one, other)


def _is_search(node: fx.Node) -> bool:
    """By name, since the operator exists only once `lightning_rec.retrieval` has been imported."""
    return str(node.target) == "lightning_rec_trace.top_k.default"


def _why_ordinary(weight: fx.Node, user: fx.Node) -> str | None:
    """Why this use of a table's weight is more than a lookup that the kernel can do."""
    if user.target in (ops.pooled.default, ops.sequence.default):
        return None
    if _is_search(user):
        return "top_k scores all of its rows"
    if user.target not in (aten.embedding.default, *_EMBEDDING_BAG):
        return "its weight is tied to another layer or read directly"
    if named_arguments(user).get("mode") == _MAX:
        return "it pools by maximum"
    if weight.meta["val"].dtype == torch.float64:
        return "it holds float64"
    return None


class GraphWriter:
    def __init__(self, trace: Trace, shared: Weights) -> None:
        self._trace, self._shared = trace, shared
        self._weights, self._names = trace.weights, shared.table_names
        self._nodes: list[StoredNode] = []
        self._references: dict[fx.Node, dict[str, Any]] = {node: {"input": name} for name, node in trace.given.items()}

    def write(self) -> ShapedGraph:
        values: list[Any] = []
        places: list[str] = []
        for node in self._trace.graph.nodes:
            if node.op == "call_function":
                self._references[node] = self._call(node)
                # A check of its ids may have come before a lookup.
                if len(self._nodes) - len(values) == 2:
                    values.append(named_arguments(node)["indices"].meta["val"])
                values.append(node.meta.get("val"))
                places += [place_of(node)] * (len(values) - len(places))
        graph = {"nodes": self._nodes, "outputs": encode(self._trace.graph.output_node().args[0], self._refer)}
        return ShapedGraph(graph, self._trace.fakes, values, self._shared.constants, places)

    def _call(self, node: fx.Node) -> dict[str, Any]:
        if node.target in (ops.select.default, ops.pooled.default, ops.sequence.default):
            given = named_arguments(node)
            options = {name: list(given[name]) for name in given if name in ("keys", "features", "means")}
            if "tables" in given:
                options["tables"] = [self._table(weight) for weight in given["tables"]]
            return self._add(f"rec.{str(node.target).split('.')[1]}", node.args[:3], options)
        if node.target in (aten.embedding.default, *_EMBEDDING_BAG):
            return self._lookup(node)
        if _is_search(node):
            return self._add("rec.top_k", node.args, {})
        name = "rec.all_in_request" if node.target is ops.all_in_request.default else operator_name(node.target)
        if name is None:
            raise ExportError(
                f"The model uses '{getattr(node.target, '__name__', node.target)}'{place_of(node)}. "
                "An export holds only the tensor operators of PyTorch and FBGEMM, so that it runs without "
                "your code: no custom operator, torch.cond, autocast region or change of grad mode."
            )
        return self._add(name, node.args, {key: encode(value, self._refer) for key, value in node.kwargs.items()})

    def _lookup(self, node: fx.Node) -> dict[str, Any]:
        given = named_arguments(node)
        weight, ids = given["weight"], given["indices"]
        table = self._names.get(id(self._weights.get(weight)))
        name = self._origin(ids) or table
        if table is None or table in self._shared.ordinary_tables:
            if table is not None:
                options = {"name": name, "table": table, "rows": len(self._weights[weight])}
                checked = self._add("rec.check_ids", [ids], options)
                return self._add(str(node.target), [weight, checked, *node.args[2:]], dict(node.kwargs))
            return self._add(str(node.target), node.args, dict(node.kwargs))

        options = {"name": name, "table": self._table(weight), "dtype": dtype_name(weight.meta["val"].dtype)}
        if node.target is aten.embedding.default:
            return self._add("rec.embedding", [ids], options)
        padding = given.get("padding_idx")
        options |= {
            "mean": given["mode"] == _MEAN,
            "include_last_offset": given["include_last_offset"],
            "padding_idx": None if padding is None else padding % len(self._weights[weight]),
        }
        if any(user.target is not operator.getitem or user.args[1] for user in node.users):
            raise ExportError(f"The model reads the internal results of torch.embedding_bag{place_of(node)}.")
        return self._add("rec.embedding_bag", [ids, given["offsets"], given["per_sample_weights"]], options)

    def _origin(self, ids: fx.Node) -> str | None:
        """The input that some ids were computed from, to name in an error."""
        while "input" not in self._references.get(ids, {}):
            if ids.target is ops.select.default:
                given = named_arguments(ids)
                return ", ".join(given["keys"][feature] for feature in given["features"])
            if not ids.all_input_nodes:
                return None
            ids = ids.all_input_nodes[0]
        return str(self._references[ids]["input"])

    def _table(self, weight: fx.Node) -> int:
        name = self._names.get(id(self._weights.get(weight)))
        if name is None:
            raise ExportError(f"A collection's table is computed{place_of(weight)}, and not a parameter.")
        self._shared.tables[name] = self._weights[weight]
        return list(self._shared.tables).index(name)

    def _add(self, op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        encoded = [arg if isinstance(arg, dict) and "node" in arg else encode(arg, self._refer) for arg in args]
        self._nodes.append({"op": op, "args": encoded, "kwargs": kwargs})
        return {"node": len(self._nodes) - 1}

    def _refer(self, node: fx.Node) -> dict[str, Any]:
        if node in self._references:
            return self._references[node]
        tensor = self._weights.get(node)
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise ExportError(f"The model holds '{node.name}', which is no dense tensor and cannot be exported.")
        return {"constant": self._shared.constant(tensor)}
