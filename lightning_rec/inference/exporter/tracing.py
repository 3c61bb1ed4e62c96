"""Runs ``torch.export`` on the model behind a front of plain tensors, for one choice of sizes."""

import operator
import re
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from lightning_rec.inference.analysis.axes import Size, expression
from lightning_rec.inference.exporter.encoders import WholeRecurrences, encoder_stand_ins, restore_recurrences
from lightning_rec.inference.exporter.roles import feature_tensors, value_of
from lightning_rec.inference.exporter.stand_ins import FlatBags, TracedFeatures, dynamic_len, ops, stand_ins
from lightning_rec.inference.format.conditions import Place
from lightning_rec.inference.format.errors import ExportError
from lightning_rec.inference.format.manifest import Input
from lightning_rec.inference.format.structure import Template, flatten_result, replace_leaves

aten = torch.ops.aten
_LIBRARIES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", "<"


@dataclass(frozen=True)
class Trace:
    graph: fx.Graph
    given: dict[str, fx.Node]
    """The placeholder of each input."""
    weights: dict[fx.Node, Any]
    output_names: list[str]
    result: Template
    touched: set[str]
    """The inputs that the model looked at, if only at their shapes."""
    squeezed: list[Any]
    """The sizes that the model asked to drop if they are 1. The trace takes those that are dynamic not to be."""
    sizes: Mapping[Place, int]
    """Those of the inputs with which it was made."""

    @property
    def fakes(self) -> dict[str, Any]:
        return {name: node.meta["val"] for name, node in self.given.items()}

    @property
    def symbolic_sizes(self) -> dict[Place, Size]:
        return {(name, dim): expression(self.given[name].meta["val"].shape[dim]) for name, dim in self.sizes}


def example_tensors(inputs: list[Input], example: Sequence[Any]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for item in inputs:
        if item.role == "features":
            tensors |= feature_tensors(item.name, value_of(item, example))
        elif item.role != "constant":
            tensors[item.name] = value_of(item, example)
    return tensors


def trace(
    model: nn.Module, example: Sequence[Any], inputs: list[Input], sizes: Mapping[Place, int], fixed: Collection[Place]
) -> Trace:
    """Trace on tensors like the example's but of these sizes, of which all are dynamic that are not ``fixed``."""
    tensors = {
        name: tensor.new_zeros([sizes[name, dim] for dim in range(tensor.dim())])
        for name, tensor in example_tensors(inputs, example).items()
    }
    outputs: dict[str, Tensor] = {}
    result: Template = {}
    reads = _ShapeReads()

    class Front(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, flat: list[Tensor]) -> tuple[Tensor, ...]:
            named = dict(zip(tensors, flat, strict=True))
            reads.names = {id(tensor): name for name, tensor in named.items()}
            leaves = {
                item.path: TracedFeatures.from_tensors(item.keys, *(named[name] for name in item.dtypes))
                if item.role == "features"
                else named[item.name]
                for item in inputs
                if item.dtypes
            }
            with FlatBags(), WholeRecurrences(), reads, dynamic_len():
                result.update(flatten_result(self.model(*replace_leaves(tuple(example), leaves)), outputs))
            return tuple(outputs.values())

    dynamic = [
        {dim: torch.export.Dim.AUTO for dim in range(tensor.dim()) if (name, dim) not in fixed}
        for name, tensor in tensors.items()
    ]
    try:
        with stand_ins(model), encoder_stand_ins(model), _sizes_from_zero():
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
    _prune(graph)
    restore_recurrences(graph)
    return Trace(graph, given, weights, list(outputs), result, reads.touched, reads.squeezed, sizes)


@contextmanager
def _sizes_from_zero() -> Iterator[None]:
    """Left alone, a trace takes every dynamic size to be 2 or more, and decides ``if size > 1`` without a guard.

    The setting mends that for 1. For 0, the symbols themselves must not be declared positive.
    """
    create = ShapeEnv.create_symbol

    def create_symbol(self: ShapeEnv, *args: Any, **options: Any) -> Any:
        if not options.get("do_not_specialize_zero_one") or "positive" in options:
            return create(self, *args, **options)
        options["positive"] = None
        symbol = create(self, *args, **options)
        if symbol.is_Symbol:
            self.var_to_range[symbol] &= ValueRanges(0, int_oo)
        return symbol

    with shape_config.patch(backed_size_oblivious=True), patch.object(ShapeEnv, "create_symbol", create_symbol):  # type: ignore[attr-defined]
        yield


class _ShapeReads(TorchFunctionMode):
    """Notes what may decide the model's course and yet leave neither a node nor a guard."""

    def __init__(self) -> None:
        super().__init__()
        self.names: dict[int, str] = {}
        self.touched: set[str] = set()
        self.squeezed: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        self.touched.update(self.names[id(leaf)] for leaf in leaves if id(leaf) in self.names)
        if func in (torch.squeeze, Tensor.squeeze, Tensor.squeeze_):
            shape = next(leaf for leaf in leaves if isinstance(leaf, Tensor)).shape
            dims = [leaf for leaf in leaves if isinstance(leaf, int)]
            self.squeezed += [shape[dim] for dim in dims] if dims and shape else shape
        return func(*args, **kwargs)


def _explain(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    place = f" at {frames[-1].filename}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""
    cause = next(iter(str(error).strip().splitlines()), "")
    return (
        f"torch.export cannot trace the model{place}: {type(error).__name__}: {cause}\n"
        "A graph cannot branch or loop on the values in a tensor, leave torch for NumPy or Python, "
        "or count on one batch size. Use tensor operations such as torch.where there."
    )


def place_of(node: fx.Node) -> str:
    """Where in the user's code a node was made, as the end of a sentence."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [f" at {file}:{line}" for file, line in frames if not file.startswith(_LIBRARIES)]
    return own[-1] if own else ""


def _prune(graph: fx.Graph) -> None:
    """Remove what only served the trace."""
    selections = graph.find_nodes(op="call_function", target=ops.select.default)
    counts = {expression(node.meta["val"][1].shape[0]) for node in selections}
    for node in list(graph.nodes):
        if node.target is ops.sequence.default:
            node.update_arg(6, [])
        elif node.target is aten._assert_tensor_metadata.default or _asserts_a_count(node, counts):
            graph.erase_node(node)
    graph.eliminate_dead_code()


def _asserts_a_count(node: fx.Node, counts: Collection[Size]) -> bool:
    """Whether a node only asserts that a number of ids is not negative."""
    if node.target is not aten._assert_scalar.default or not isinstance(node.args[0], fx.Node):
        return False
    test = node.args[0]
    if test.target is not operator.ge or test.args[1] != 0 or not isinstance(test.args[0], fx.Node):
        return False
    count = test.args[0].meta.get("val")
    return isinstance(count, torch.SymInt) and count.node.expr in counts


def named_arguments(node: fx.Node) -> dict[str, Any]:
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
