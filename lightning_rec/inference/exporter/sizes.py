"""Reads a trace's symbolic sizes: what it assumes of its inputs, which inputs it needs, and what to call the sizes."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import sympy
import torch
from torch import Tensor, fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from lightning_rec.inference.analysis.axes import Axes, Size, expression, role_size
from lightning_rec.inference.exporter.tracing import Trace
from lightning_rec.inference.format.conditions import Place, Term, place_text
from lightning_rec.inference.format.errors import ExportError
from lightning_rec.inference.format.graph import operator_name
from lightning_rec.inference.format.manifest import Input, Shape

aten = torch.ops.aten


def guards(trace: Trace) -> list[Any]:
    """What the trace decided by the sizes that it was given. ``torch.export`` keeps this beside the graph."""
    symbols = {symbol for size in trace.symbolic_sizes.values() for symbol in size.free_symbols}
    environment = next(iter(trace.fakes.values())).fake_mode.shape_env
    found = [environment.replace(guard.expr) for guard in environment.guards]
    for symbol in sorted(symbols, key=str):
        bounds = environment.var_to_range[symbol]
        found += [symbol >= bounds.lower] if bounds.lower > 0 else []
        found += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
    squeezed = map(expression, trace.squeezed)
    found += [sympy.Ne(size, 1) for size in squeezed if size.free_symbols and size.free_symbols <= symbols]
    return [test for test in dict.fromkeys(found) if test is not sympy.true]


def reader(trace: Trace, inputs: list[Input], same_samples: bool) -> Callable[[Size], Size]:
    """Where the merger demands one batch size, all inputs have it, whether or not the trace found that out."""
    meanings = Axes(inputs, trace.fakes).meanings if same_samples else {}
    return lambda size: size.xreplace(meanings)


def conditions(trace: Trace, inputs: list[Input], kept: list[Input], same_samples: bool) -> dict[str, Term]:
    """All that the trace assumed of the kept inputs, but for what the merger checks of every request."""
    read, items = reader(trace, inputs, same_samples), {name: item for item in kept for name in item.dtypes}
    places: dict[Size, Place] = {}
    solved: dict[Size, Size] = {}
    assumed = []
    for (name, dim), size in trace.symbolic_sizes.items():
        if name in items and not _is_declared(items[name], name, dim):
            symbol = sympy.Symbol(place_text((name, dim)), integer=True)
            places[symbol] = name, dim
            offset, variable = read(size).as_coeff_Add()
            if variable.is_Symbol:
                solved.setdefault(variable, symbol - offset)
            if not (same_samples and read(size) == role_size(items[name], name, dim)):
                assumed.append(sympy.Eq(symbol, read(size)))
    tests = [test.xreplace(solved) for test in [*assumed, *map(read, guards(trace))]]
    for test in tests:
        if not test.free_symbols <= places.keys():
            raise ExportError(f"The trace assumes {_in_words(test)}, which no request could show.")
    return {_in_words(test): _term(test, places) for test in tests if test is not sympy.true}


def _is_declared(item: Input, name: str, dim: int) -> bool:
    if item.role == "features":
        return name == f"{item.name}.lengths" and dim == 0
    return isinstance(item.shape[dim], int)


def _in_words(test: Any) -> str:
    return f"{test.lhs} {test.rel_op} {test.rhs}" if test.is_Relational else str(test)


def _term(test: Any, places: dict[Any, Place]) -> Term:
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {symbol: fx.Proxy(graph.placeholder("size"), tracer) for symbol in test.free_symbols}
    leaves = {proxy.node: {"size": list(places[symbol])} for symbol, proxy in proxies.items()}

    def written(value: Any) -> Term:
        if not isinstance(value, fx.Node):
            return value
        if value not in leaves and not (operator_name(value.target) or "").startswith("python."):
            raise ExportError(f"The model decides by {test}, with {value.target}, which an export cannot hold.")
        return leaves.get(value) or {"op": operator_name(value.target), "args": list(map(written, value.args))}

    result = sympy_interp(PythonReferenceAnalysis, proxies, test)
    return written(getattr(result, "node", result))


def needed_inputs(traces: Sequence[Trace], inputs: list[Input], same_samples: bool) -> list[Input]:
    """Leave out labels and the like, even if a trace happened to read the batch size from them."""
    needed = {
        name
        for trace in traces
        for name, node in trace.given.items()
        if any(user.target is not aten.sym_size.int for user in node.users)
    }
    # The model may have decided by a size that is fixed, and that leaves no guard.
    needed |= {
        item.name
        for item in inputs
        if any(isinstance(size, int) for size in item.shape) and any(item.name in trace.touched for trace in traces)
    }
    readers = [(trace, reader(trace, inputs, same_samples)) for trace in traces]
    while more := {name for trace, read in readers for name in _size_sources(trace, read, needed)} - needed:
        needed |= more
    runs = {item.run for item in inputs if item.run and item.name in needed}

    kept = []
    for item in inputs:
        if item.role == "features" and needed & item.dtypes.keys():
            unused = {f"{item.name}.weights"} - needed
            kept.append(replace(item, dtypes={k: v for k, v in item.dtypes.items() if k not in unused}))
        elif item.role == "constant" or item.name in needed | runs or (item.run in runs and item.role != "entries"):
            kept.append(item)
    return kept


def _size_sources(trace: Trace, read: Callable[[Size], Size], needed: Collection[str]) -> Iterator[str]:
    """The inputs whose sizes the graph and its guards read. Where it can, this turns them to the needed ones."""
    sizes = {place: read(size) for place, size in trace.symbolic_sizes.items()}
    sources: dict[Size, Place] = {}
    for place in sorted(sizes, key=lambda place: place[0] not in needed):
        sources.setdefault(sizes[place], place)
    for name, node in trace.given.items():
        for user in list(node.users) if name not in needed else []:
            source, dim = sources[sizes[name, cast(int, user.args[1])]]
            user.args = (trace.given[source], dim)
            yield source
    for size in [*map(read, guards(trace)), *(size for (name, _), size in sizes.items() if name in needed)]:
        yield from (sources[symbol][0] for symbol in size.free_symbols if symbol in sources)


class SizeNames:
    def __init__(self, axes: Axes) -> None:
        self._axes = axes
        self._names: dict[Size, Size] = {}
        self._numbers = itertools.count(1)

    def shape(self, tensor: Tensor) -> Shape:
        sizes = self._axes.shape(tensor)
        for size in sizes:
            for symbol in sorted(size.free_symbols - self._axes.growing - self._names.keys(), key=str):
                self._names[symbol] = sympy.Symbol(f"size{next(self._numbers)}", integer=True)
        return [int(size) if size.is_Integer else str(size.xreplace(self._names)) for size in sizes]
