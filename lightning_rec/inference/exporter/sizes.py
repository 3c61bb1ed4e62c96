"""Reads a trace's symbolic sizes: what it assumes of its inputs, and how its outputs divide by request."""

import itertools
import operator
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, cast

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from lightning_rec.inference.exporter.stand_ins import ops
from lightning_rec.inference.format.errors import ExportError
from lightning_rec.inference.format.graph import dtype_name
from lightning_rec.inference.format.manifest import Input, Output, Shape, shape_text

aten = torch.ops.aten
_BATCH = sympy.Symbol("batch", integer=True, positive=True)


def _shape(node: fx.Node) -> list[Any]:
    return [
        size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in node.meta["val"].shape
    ]


def place_of(node: fx.Node) -> str:
    """Where in the user's code a node was made, as the end of a sentence."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [f" at {file}:{line}" for file, line in frames if not re.search("/(torch|lightning_rec/inference)/", file)]
    return own[-1] if own else ""


def asserts_a_count(node: fx.Node, counts: Collection[sympy.Symbol]) -> bool:
    """Whether a node only asserts that a number of ids is not negative."""
    if node.target is not aten._assert_scalar.default or not isinstance(node.args[0], fx.Node):
        return False
    test = node.args[0]
    if test.target is not operator.ge or test.args[1] != 0 or not isinstance(test.args[0], fx.Node):
        return False
    count = test.args[0].meta.get("val")
    return isinstance(count, torch.SymInt) and count.node.expr in counts


class TracedSizes:
    def __init__(self, graph: fx.Graph, inputs: list[Input], given: dict[str, fx.Node]) -> None:
        self._graph, self._inputs, self._given = graph, inputs, given
        self._meaning: dict[sympy.Symbol, Any] = {}
        """Each symbol of the trace in terms of the batch size and the id counts."""
        self._runs: dict[sympy.Symbol, tuple[str, str | None]] = {}
        self._obstacles: list[str] = []
        self._numbers = itertools.count(1)
        self.feature_symbols: set[sympy.Symbol] = set()

        for item in inputs:
            if item.role == "features":
                self._mean(_shape(given[f"{item.name}.lengths"])[1], _BATCH)
            elif item.role in ("samples", "offsets", "lengths"):
                self._mean(_shape(given[item.name])[0], _BATCH + int(item.include_last_offset))
        for item in inputs:
            if item.role == "entries":
                self._mean(_shape(given[item.name])[0], self._run(item.run or "", None))
        owners = {given[f"{item.name}.lengths"]: item for item in inputs if item.role == "features"}
        for node in graph.find_nodes(op="call_function", target=ops.select.default):
            count = node.meta["val"][1].shape[0].node.expr
            self.feature_symbols.add(count)
            features: Any = node.args[4]
            if node.args[0] in owners and len(features) == 1:
                owner = owners[node.args[0]]
                self._mean(count, self._run(owner.name, owner.keys[features[0]]))

    def _run(self, name: str, feature: str | None) -> sympy.Symbol:
        symbol = sympy.Symbol(f"ids of {feature or name}", integer=True)
        while self._runs.setdefault(symbol, (name, feature)) != (name, feature):
            symbol = sympy.Symbol(f"{symbol} in {name}", integer=True)
        return symbol

    def _mean(self, size: Any, meaning: Any) -> None:
        if size.is_Symbol:
            self._meaning.setdefault(size, meaning)

    def _read(self, size: Any) -> Any:
        return size.xreplace(self._meaning)

    def _readable(self, node: fx.Node) -> Shape:
        for size in _shape(node):
            for symbol in sorted(size.free_symbols - self._meaning.keys(), key=str):
                self._meaning[symbol] = sympy.Symbol(f"size{next(self._numbers)}", integer=True)
        return [int(size) if size.is_Integer else str(self._read(size)) for size in _shape(node)]

    def settle_inputs(self) -> list[Input]:
        """Return the inputs that the graph needs, and make it assert what was assumed of their sizes."""
        needed = {
            name for name, node in self._given.items() if any(u.target is not aten.sym_size.int for u in node.users)
        }
        sources: dict[Any, tuple[str, int]] = {}
        # Labels and the like are dropped, even if the trace happened to read the batch size from them.
        for name in sorted(self._given, key=lambda name: name not in needed):
            node = self._given[name]
            for dim, size in enumerate(_shape(node)):
                sources.setdefault(size, (name, dim))
            for user in list(node.users) if name not in needed else []:
                source, dim = sources[_shape(node)[cast(int, user.args[1])]]
                user.args = (self._given[source], dim)
                needed.add(source)
        runs = {item.run for item in self._inputs if item.run and item.name in needed}

        kept = []
        for item in self._inputs:
            if item.role == "features" and needed & item.dtypes.keys():
                unused = {f"{item.name}.weights"} - needed
                kept.append(replace(item, dtypes={k: v for k, v in item.dtypes.items() if k not in unused}))
            elif item.role == "constant":
                kept.append(item)
            elif item.name in needed or item.name in runs or (item.run in runs and item.role != "entries"):
                kept.append(replace(item, shape=self._readable(self._given[item.name])))
        self._check_batch_is_dynamic(kept)
        self._assert_assumptions([name for item in kept for name in item.dtypes])
        return kept

    def _check_batch_is_dynamic(self, inputs: list[Input]) -> None:
        fixed = {}
        for item in inputs:
            if item.role in ("features", "samples", "offsets", "lengths"):
                shape = _shape(self._given[next(iter(item.dtypes))])
                fixed[item.name] = shape[item.role == "features"].is_Integer
        if fixed and all(fixed.values()):
            raise ExportError(
                "The model works for one batch size only. Look for int(x.shape[0]), which turns the size "
                "into a fixed number, and for loops over the samples."
            )
        self._obstacles += [f"'{name}' has a fixed size" for name in fixed if fixed[name]]

    def _assert_assumptions(self, names: list[str]) -> None:
        """``torch.export`` keeps these beside the graph, where they would be lost."""
        dims = [(name, dim, size) for name in names for dim, size in enumerate(_shape(self._given[name]))]
        dims = [entry for entry in dims if not entry[2].is_Integer]
        if not dims:
            return
        places, assumed = {}, []
        for name, dim, size in dims:
            symbol = size if size.is_Symbol and size not in places else sympy.Dummy(integer=True)
            places[symbol] = (name, dim)
            assumed.append(sympy.Eq(symbol, size))
        name, dim, _ = dims[0]
        environment = self._given[name].meta["val"].shape[dim].node.shape_env
        assumed += [environment.replace(guard.expr) for guard in environment.guards]

        roles = {name: item for item in self._inputs for name in item.dtypes}
        labels = {symbol: sympy.Symbol(f"{name}.shape[{dim}]") for symbol, (name, dim) in places.items()}
        meanings = {symbol: self._role_size(roles[name], name, dim) or symbol for symbol, (name, dim) in places.items()}
        tracer = fx.proxy.GraphAppendingTracer(self._graph)
        with self._graph.inserting_before(next(node for node in self._graph.nodes if node.op != "placeholder")):
            for test in dict.fromkeys(assumed):
                if test is sympy.true or _avoids_0_or_1(test) or not test.free_symbols <= places.keys():
                    continue
                text = _in_words(test.xreplace(labels))
                if self._grows(test.xreplace(meanings)):
                    self._obstacles.append(f"the model needs {text}, which merging could change")
                values = {
                    symbol: fx.Proxy(self._graph.call_function(aten.sym_size.int, (self._given[name], dim)), tracer)
                    for symbol, (name, dim) in places.items()
                    if symbol in test.free_symbols
                }
                holds = sympy_interp(PythonReferenceAnalysis, values, test)
                message = f"The model was exported for inputs with {text}, which this request does not meet."
                self._graph.call_function(aten._assert_scalar.default, (holds.node, message))

    def _role_size(self, item: Input, name: str, dim: int) -> Any:
        """The size that an input's role gives this dimension, if it gives one."""
        if item.role == "features":
            return _BATCH if name == f"{item.name}.lengths" else self._run(item.name, "all features")
        if dim or item.role == "whole":
            return None
        return self._run(item.run or "", None) if item.role == "entries" else _BATCH + int(item.include_last_offset)

    def _grows(self, size: Any) -> bool:
        """Whether a size changes when requests are merged."""
        return bool(self._read(size).free_symbols & {_BATCH, *self._runs})

    def output(self, name: str, node: fx.Node) -> Output:
        output, shape = Output(name, dtype_name(node.meta["val"].dtype), self._readable(node)), _shape(node)
        growing = [dim for dim, size in enumerate(shape) if self._grows(size)]
        if len(growing) != 1 or _read_from_values(node) - self.feature_symbols:
            return output
        size = self._read(shape[growing[0]])
        if size in self._runs:
            return replace(output, dim=growing[0], run=self._runs[size][0], feature=self._runs[size][1])
        return output if self._grows(size / _BATCH) else replace(output, dim=growing[0])

    def why_unmergeable(self, outputs: list[Output]) -> str | None:
        """What the sizes alone show. Trying merged requests finds the rest."""
        for output in outputs:
            if output.dim is None:
                return f"{output.name} has the shape {shape_text(output.shape)}, with no part per request"
        for node in filter(self._reduces_the_batch, self._graph.nodes):
            return f"{node.target}{place_of(node)} combines the values of different samples"
        return self._obstacles[0] if self._obstacles else None

    def _reduces_the_batch(self, node: fx.Node) -> bool:
        """This shows even where the example is too tame to show its effect."""
        if not _holds_floats(node) or re.match(r"aten\.(new_|type_as|to\.)", str(node.target)):
            return False
        if _read_from_values(node) or any(map(self._grows, _shape(node))):
            return False
        inputs = filter(_holds_floats, node.all_input_nodes)
        return any(self._grows(size) for source in inputs for size in _shape(source))


def _holds_floats(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.is_floating_point()


def _read_from_values(node: fx.Node) -> set[sympy.Symbol]:
    """The symbols in a shape that no input's shape decides."""
    return set(free_unbacked_symbols(_shape(node)))


def _in_words(test: Any) -> str:
    return f"{test.lhs} {test.rel_op} {test.rhs}" if test.is_Relational else str(test)


def _avoids_0_or_1(test: Any) -> bool:
    """A trace takes dynamic sizes to be 2 or more. The export's check tries the graph on less."""
    if not test.is_Relational or not all(factor.is_Symbol for factor in sympy.Mul.make_args(test.lhs)):
        return isinstance(test, sympy.Ne) and test.rhs in (0, 1)
    return (test.rel_op, test.rhs) in {("!=", 0), ("!=", 1), (">", 0), (">", 1), (">=", 1), (">=", 2)}
