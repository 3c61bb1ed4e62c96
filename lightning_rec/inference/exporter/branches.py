"""Traces a model for the example's sizes, and again for the smaller ones that this first trace does not cover.

So an empty history or a single candidate gets the graph that the model runs for it. Most such traces repeat an
earlier one's operations. They then add only a case to it, and their requests can share its calls.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

import sympy
from torch import Tensor, nn

from lightning_rec.inference.analysis.axes import BATCH, Axes, Obstacle, Size, expression, role_size
from lightning_rec.inference.analysis.independence import Independence, ShapedGraph
from lightning_rec.inference.exporter import sizes as traced_sizes
from lightning_rec.inference.exporter.tracing import Trace, example_tensors, trace
from lightning_rec.inference.exporter.writer import GraphWriter, Weights
from lightning_rec.inference.format.conditions import Place, holds
from lightning_rec.inference.format.errors import ExportError
from lightning_rec.inference.format.graph import StoredGraph, dtype_name
from lightning_rec.inference.format.manifest import Branch, Case, Input, Output

_MAX_TRACES = 32
_LARGEST_TRIED = 64
_MAX_POINTS = 4096

_Point = dict[Size, int]
"""The variables that differ from the first trace's, with their values."""


@dataclass(frozen=True)
class TracedModel:
    inputs: list[Input]
    branches: list[Branch]
    cases: list[Case]
    graphs: list[StoredGraph]
    weights: Weights
    sizes: list[dict[Place, int]]
    """Those with which each case was traced."""


@dataclass(frozen=True)
class _Traced:
    trace: Trace
    shaped: ShapedGraph
    case: Case


class BranchSearch:
    def __init__(self, model: nn.Module, example: Sequence[Any], inputs: list[Input], unmergeable: str | None) -> None:
        self._model, self._example, self._unmergeable = model, example, unmergeable
        self._weights = Weights(model)
        self._branches: list[tuple[_Traced, Branch]] = []
        self._cases: list[_Traced] = []
        items = {name: item for item in inputs for name in item.dtypes}
        sizes, self._least = {}, {}
        for name, tensor in example_tensors(inputs, example).items():
            for dim, size in enumerate(tensor.shape):
                role = role_size(items[name], name, dim)
                if role is not None and role.has(BATCH):
                    self._least[name, dim] = int(role.subs(BATCH, 1))
                # The batch size and the numbers of ids stay dynamic, however small the example.
                sizes[name, dim] = size if role is None else max(size, 2 + items[name].include_last_offset)
        keys = [(f"{item.name}.lengths", 0) for item in inputs if item.role == "features"]
        first = trace(model, example, inputs, sizes, {*keys, *(place for place in sizes if sizes[place] < 2)})

        self._sizes = first.symbolic_sizes
        if self._least and all(self._sizes[place].is_Integer for place in self._least):
            raise ExportError(
                "The model works for one batch size only. Look for int(x.shape[0]), which turns the size "
                "into a fixed number, and for loops over the samples."
            )
        axes = Axes(inputs, first.fakes)
        names = traced_sizes.SizeNames(axes)
        self._inputs = [
            replace(item, shape=names.shape(first.fakes[item.name])) if item.name in first.given else item
            for item in inputs
        ]
        self._add(first)
        self._read = traced_sizes.reader(first, inputs, self._same_samples)
        self._typical: _Point = {}
        for place, size in self._sizes.items():
            offset, variable = self._read(size).as_coeff_Add()
            if variable.is_Symbol:
                self._typical.setdefault(variable, sizes[place] - int(offset))

    @property
    def _same_samples(self) -> bool:
        return not self._branches[0][1].unmergeable

    def run(self) -> TracedModel:
        failed: list[_Point] = []
        tried: list[_Point] = []
        with _quiet_torch():
            while len(tried) < _MAX_TRACES and (point := next(self._uncovered(tried, failed), None)):
                tried.append(point)
                sizes, small = self._sizes_at(point), {variable for variable in point if point[variable] < 2}
                fixed = {p for p, size in self._sizes.items() if sizes[p] < 2 or self._read(size).free_symbols <= small}
                try:
                    self._add(trace(self._model, self._example, self._inputs, sizes, fixed))
                except ExportError:
                    # Mostly the eager model fails there too. Such a request is refused.
                    failed.append(point)

        inputs = traced_sizes.needed_inputs([traced.trace for traced in self._cases], self._inputs, self._same_samples)
        cases = [
            replace(
                traced.case, conditions=traced_sizes.conditions(traced.trace, self._inputs, inputs, self._same_samples)
            )
            for traced in self._cases
        ]
        # Anew, since a later trace may have found a table to be ordinary, and a failed one may have left weights.
        weights = Weights(self._model)
        for traced, _ in self._branches:
            weights.find_ordinary_tables(traced.trace)
        graphs = [GraphWriter(traced.trace, weights).write().graph for traced, _ in self._branches]
        branches = [branch for _, branch in self._branches]
        return TracedModel(inputs, branches, cases, graphs, weights, [dict(each.trace.sizes) for each in self._cases])

    def _add(self, new: Trace) -> None:
        self._weights.find_ordinary_tables(new)
        shaped = GraphWriter(new, self._weights).write()
        index = next((i for i, (known, _) in enumerate(self._branches) if _repeats(new, shaped, known)), None)
        conditions = traced_sizes.conditions(new, self._inputs, self._inputs, same_samples=False)
        traced = _Traced(new, shaped, Case(len(self._branches) if index is None else index, conditions))
        if index is None:
            self._branches.append((traced, self._branch(new, shaped)))
        self._cases.append(traced)

    def _branch(self, new: Trace, shaped: ShapedGraph) -> Branch:
        analysis = Independence(shaped, self._inputs)
        results = [node.meta["val"] for node in new.graph.output_node().args[0]]  # type: ignore[union-attr]

        def shaped_like_results(outputs: list[Output]) -> list[Output]:
            names = traced_sizes.SizeNames(analysis.axes)
            for item in self._inputs:
                if item.name in new.given:
                    names.shape(new.fakes[item.name])
            return [replace(output, shape=names.shape(result)) for output, result in zip(outputs, results, strict=True)]

        outputs = [Output(n, dtype_name(result.dtype), []) for n, result in zip(new.output_names, results, strict=True)]
        why = self._branches[0][1].unmergeable if self._branches else self._unmergeable
        try:
            outputs = outputs if why else analysis.divide(shaped_like_results(outputs))
        except Obstacle as obstacle:
            why = str(obstacle)
        # Again, as the analysis has named the numbers of ids.
        return Branch(shaped_like_results(outputs), new.result, why)

    def _sizes_at(self, point: _Point) -> dict[Place, int]:
        values = {variable: sympy.Integer(value) for variable, value in (self._typical | point).items()}
        found = {place: self._read(size).xreplace(values) for place, size in self._sizes.items()}
        return {p: int(size) if size.is_Integer else self._cases[0].trace.sizes[p] for p, size in found.items()}

    def _covered(self, point: _Point, cases: Sequence[_Traced]) -> bool:
        """Whether one of these cases takes such a request, or none needs to."""
        sizes = self._sizes_at(point)
        if any(size < self._least.get(place, 0) for place, size in sizes.items()):
            return True
        return any(all(holds(term, sizes) for term in traced.case.conditions.values()) for traced in cases)

    def _uncovered(self, tried: list[_Point], failed: list[_Point]) -> Iterator[_Point]:
        """Sizes of 0 and 1 come first, alone and together."""
        variables: set[Size] = set()
        for traced in self._cases:
            guarded = {symbol for test in traced_sizes.guards(traced.trace) for symbol in test.free_symbols}
            for place, size in traced.trace.symbolic_sizes.items():
                variables |= self._read(self._sizes[place]).free_symbols if size.free_symbols & guarded else set()
        choices: dict[Size, list[int | None]] = defaultdict(lambda: [None, 1, 0])
        for variable in sorted(variables & self._typical.keys(), key=str):
            smaller = range(2, min(self._typical[variable], _LARGEST_TRIED + 1))
            choices[variable] += [
                size for size in smaller if size == 2 or not self._covered({variable: size}, self._cases[:1])
            ]
        points = [
            {variable: value for variable, value in zip(choices, values, strict=True) if value is not None}
            for values in islice(product(*choices.values()), _MAX_POINTS)
        ]
        for point in sorted(filter(None, points), key=lambda point: (max(1, *point.values()), len(point))):
            hopeless = point in tried or any(failure.items() <= point.items() for failure in failed)
            if not hopeless and not self._covered(point, self._cases):
                yield point


@contextmanager
def _quiet_torch() -> Iterator[None]:
    """torch logs the traceback of an operator that refuses its sizes, which here is an ordinary answer."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.disabled, before = True, logger.disabled
    try:
        yield
    finally:
        logger.disabled = before


def _repeats(new: Trace, shaped: ShapedGraph, known: _Traced) -> bool:
    """Whether a known graph, at the new trace's sizes, runs just the operations that the new one does."""
    theirs, ours = known.trace.symbolic_sizes, new.symbolic_sizes
    values = {size: ours[place] for place, size in theirs.items() if size.is_Symbol}
    if new.result != known.trace.result or any(size.xreplace(values) != ours[p] for p, size in theirs.items()):
        return False
    return _operations(known.shaped, values) == _operations(shaped, {})


def _operations(shaped: ShapedGraph, values: dict[Size, Size]) -> list[Any]:
    """The graph with its sizes written out, and without the copies and slices that a trace skips where it can."""
    operations: list[Any] = []
    results: list[Any] = []

    def written(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(written, argument))
        return results[argument["node"]] if isinstance(argument, dict) and "node" in argument else argument

    def shape(tensor: Tensor) -> list[Size]:
        return [expression(size).xreplace(values) for size in tensor.shape]

    def takes_all(source: dict[str, Any], result: Tensor) -> bool:
        ((kind, name),) = source.items()
        tensors: Any = {"node": shaped.values, "input": shaped.given, "constant": shaped.constants}[kind]
        return shape(tensors[name]) == shape(result)

    for node, value in zip(shaped.graph["nodes"], shaped.values, strict=True):
        op, args = node["op"], written(node["args"])
        if (
            op.startswith(("python.", "aten.sym_size", "aten.sym_numel"))
            and op != "python.getitem"
            and value is not None
        ):
            size = expression(value).xreplace(values)
            results.append(int(size) if size.is_Integer else float(size) if size.is_number else size)
        elif op in ("aten.contiguous.default", "aten.alias.default") or (
            op == "aten.slice.Tensor" and takes_all(node["args"][0], value)
        ):
            results.append(args[0])
        else:
            results.append({"node": len(operations)})
            operations.append((op, args, {name: written(argument) for name, argument in node["kwargs"].items()}))
    return [*operations, written(shaped.graph["outputs"])]
