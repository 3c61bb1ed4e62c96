"""Runs ``torch.export`` on the model behind a front of plain tensors, and stores what comes out."""

import operator
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from lightning_rec.inference.exporter import sizes
from lightning_rec.inference.exporter.roles import feature_tensors, value_of
from lightning_rec.inference.exporter.stand_ins import FlatBags, TracedFeatures, dynamic_len, ops, stand_ins
from lightning_rec.inference.exporter.views import table_modules
from lightning_rec.inference.format.errors import ExportError
from lightning_rec.inference.format.graph import StoredGraph, StoredNode, dtype_name, encode, operator_name
from lightning_rec.inference.format.manifest import Input, Output
from lightning_rec.inference.format.structure import Template, flatten_result, replace_leaves

aten = torch.ops.aten
_EMBEDDING_BAG = (aten.embedding_bag.default, aten.embedding_bag.padding_idx)
_MEAN, _MAX = 1, 2


@dataclass
class Trace:
    inputs: list[Input]
    outputs: list[Output]
    result: Template
    unmergeable: str | None
    graph: StoredGraph = field(default_factory=dict)
    constants: dict[str, Tensor] = field(default_factory=dict)
    tables: dict[str, Tensor] = field(default_factory=dict)
    """The weights that the graph looks up, by name, in the order in which it numbers them."""
    ordinary_tables: dict[str, str] = field(default_factory=dict)


def trace(model: nn.Module, example: Sequence[Any], inputs: list[Input], unmergeable: str | None) -> Trace:
    tensors = {name: tensor for item in inputs for name, tensor in _blanks(item, example).items()}
    outputs: dict[str, Tensor] = {}
    result: Template = {}

    class Front(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, flat: list[Tensor]) -> tuple[Tensor, ...]:
            named = dict(zip(tensors, flat, strict=True))
            leaves = {
                item.path: TracedFeatures.from_tensors(item.keys, *(named[name] for name in item.dtypes))
                if item.role == "features"
                else named[item.name]
                for item in inputs
                if item.dtypes
            }
            with FlatBags(), dynamic_len():
                result.update(flatten_result(self.model(*replace_leaves(tuple(example), leaves)), outputs))
            return tuple(outputs.values())

    dynamic = [dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO) for tensor in tensors.values()]
    for item in inputs:
        if item.role == "features":
            del dynamic[list(tensors).index(f"{item.name}.lengths")][0]
    try:
        with stand_ins(model):
            program = torch.export.export(Front(), (list(tensors.values()),), dynamic_shapes=(dynamic,))
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(_explain(error)) from error

    graph = program.graph
    placeholders = {node.name: node for node in graph.find_nodes(op="placeholder")}
    given = {name: placeholders[arg] for name, arg in zip(tensors, program.graph_signature.user_inputs, strict=True)}
    state = {**program.state_dict, **program.constants}
    weights = {
        placeholders[spec.arg.name]: state[spec.target] for spec in program.graph_signature.input_specs if spec.target
    }
    found = sizes.TracedSizes(graph, inputs, given)
    _prune(graph, found.feature_symbols)
    inputs = found.settle_inputs()
    described = [found.output(name, node) for name, node in zip(outputs, graph.output_node().args[0], strict=True)]
    traced = Trace(inputs, described, result, unmergeable or found.why_unmergeable(described))
    _GraphWriter(traced, model, given, weights).write(graph)
    return traced


def _blanks(item: Input, example: Sequence[Any]) -> dict[str, Tensor]:
    """Tensors like the example's, but for sizes of 0 or 1 that must stay dynamic: a trace would fix those."""
    if item.role == "constant":
        return {}
    value = value_of(item, example)
    if item.role == "features":
        parts = feature_tensors(item.name, value).items()
        return {name: tensor.new_zeros(*tensor.shape[:-1], max(tensor.shape[-1], 2)) for name, tensor in parts}
    if item.role == "whole":
        return {item.name: value.new_zeros(value.shape)}
    return {item.name: value.new_zeros(max(len(value), 2 + item.include_last_offset), *value.shape[1:])}


def _explain(error: Exception) -> str:
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    place = f" at {frames[-1].filename}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""
    cause = next(iter(str(error).strip().splitlines()), "")
    return (
        f"torch.export cannot trace the model{place}: {type(error).__name__}: {cause}\n"
        "A graph cannot branch or loop on the values in a tensor, leave torch for NumPy or Python, "
        "or count on one batch size. Use tensor operations such as torch.where there."
    )


def _prune(graph: fx.Graph, id_counts: Any) -> None:
    """Remove what only served the trace."""
    for node in list(graph.nodes):
        if node.target is ops.sequence.default:
            node.update_arg(6, [])
        elif node.target is aten._assert_tensor_metadata.default or sizes.asserts_a_count(node, id_counts):
            graph.erase_node(node)
    graph.eliminate_dead_code()


def _arguments(node: fx.Node) -> dict[str, Any]:
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


class _GraphWriter:
    """Fills a trace with its graph, and sorts the model's tensors into tables and constants."""

    def __init__(self, trace: Trace, model: nn.Module, given: dict[str, fx.Node], weights: dict[fx.Node, Any]):
        self._trace = trace
        self._weights = weights
        self._nodes: list[StoredNode] = []
        self._references: dict[fx.Node, dict[str, Any]] = {node: {"input": name} for name, node in given.items()}
        self._constants: dict[int, str] = {}
        self._names: dict[int, str] = {}
        for name, (_, module) in table_modules(model).items():
            self._names.setdefault(id(module.weight), name)
        for node, weight in weights.items():
            if id(weight) in self._names:
                for reason in filter(None, (self._obstacle(node, user) for user in node.users)):
                    trace.ordinary_tables.setdefault(self._names[id(weight)], reason)

    def write(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            if node.op == "call_function":
                self._references[node] = self._call(node)
        self._trace.graph = {"nodes": self._nodes, "outputs": encode(graph.output_node().args[0], self._refer)}

    def _obstacle(self, weight: fx.Node, user: fx.Node) -> str | None:
        """Why this use of a table's weight is more than a lookup that the kernel can do."""
        if user.target in (ops.pooled.default, ops.sequence.default):
            return None
        if user.target not in (aten.embedding.default, *_EMBEDDING_BAG):
            return "its weight is tied to another layer or read directly"
        if _arguments(user).get("mode") == _MAX:
            return "it pools by maximum"
        if weight.meta["val"].dtype == torch.float64:
            return "it holds float64"
        return None

    def _call(self, node: fx.Node) -> dict[str, Any]:
        if node.target in (ops.select.default, ops.pooled.default, ops.sequence.default):
            given = _arguments(node)
            options = {name: list(given[name]) for name in given if name in ("keys", "features", "means")}
            if "tables" in given:
                options["tables"] = [self._table(weight) for weight in given["tables"]]
            return self._add(f"rec.{str(node.target).split('.')[1]}", node.args[:3], options)
        if node.target in (aten.embedding.default, *_EMBEDDING_BAG):
            return self._lookup(node)
        name = operator_name(node.target)
        if name is None:
            raise ExportError(
                f"The model uses '{getattr(node.target, '__name__', node.target)}'{sizes.place_of(node)}. "
                "An export holds only the tensor operators of PyTorch and FBGEMM, so that it runs without "
                "your code: no custom operator, torch.cond, autocast region or change of grad mode."
            )
        return self._add(name, node.args, {key: encode(value, self._refer) for key, value in node.kwargs.items()})

    def _lookup(self, node: fx.Node) -> dict[str, Any]:
        given = _arguments(node)
        weight, ids = given["weight"], given["indices"]
        table = self._names.get(id(self._weights.get(weight)))
        name = self._origin(ids) or table
        if table is None or table in self._trace.ordinary_tables:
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
            raise ExportError(f"The model reads the internal results of torch.embedding_bag{sizes.place_of(node)}.")
        return self._add("rec.embedding_bag", [ids, given["offsets"], given["per_sample_weights"]], options)

    def _origin(self, ids: fx.Node) -> str | None:
        """The input that some ids were computed from, to name in an error."""
        while "input" not in self._references.get(ids, {}):
            if ids.target is ops.select.default:
                given = _arguments(ids)
                return ", ".join(given["keys"][feature] for feature in given["features"])
            if not ids.all_input_nodes:
                return None
            ids = ids.all_input_nodes[0]
        return str(self._references[ids]["input"])

    def _table(self, weight: fx.Node) -> int:
        name = self._names.get(id(self._weights.get(weight)))
        if name is None:
            raise ExportError(f"A collection's table is computed{sizes.place_of(weight)}, and not a parameter.")
        self._trace.tables[name] = self._weights[weight]
        return list(self._trace.tables).index(name)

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
        name = self._constants.setdefault(id(tensor), str(len(self._constants)))
        self._trace.constants[name] = tensor
        return {"constant": name}
