"""Takes the lookups of fused plain tables out of each graph, so that they do not break it.

A lookup must run eagerly, and a graph break in a loop over tables makes Dynamo give up the whole function. So Dynamo
traces a marker in its place, if the graph so far shows that the lookup could as well come first. The backend turns each
marker into an input, and the lookups are made just before the graph runs. Nothing is guessed: Dynamo's guards, and
whatever ran eagerly before the graph, have had their say by then.
"""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, fx, nn
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.eval_frame import skip_code
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_rec._compat.torch import INTENDED_BREAK
from lightning_rec.strategies.lookup.modules import attachment_of

Backend = Callable[..., Callable[..., Any]]

_STOCK_FORWARDS = nn.Embedding.forward, nn.EmbeddingBag.forward
_DATA_SETTERS = "set_", "shallow_copy_data_"

_tables: WeakValueDictionary[str, Any] = WeakValueDictionary()
"""A graph cannot hold a module, and Dynamo may make a number symbolic, so a marker names its table by a string."""


def hoistable(module: nn.Module, eager: Callable[..., Any]) -> Callable[..., Any]:
    """What the compiled step calls in place of the module's ``forward``."""
    attachment = attachment_of(module)
    # A `forward` of the user's may draw random numbers, or read what the step has set.
    if attachment is None or attachment.plain_class.forward not in _STOCK_FORWARDS or "forward" in vars(module):
        return eager
    key = hex(id(module))
    _tables[key] = module

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return eager(*args, **kwargs)
        rows = _marker(key, torch.is_grad_enabled(), *args, **kwargs)
        with torch._dynamo.error_on_graph_break(False):
            comptime(_break_unless_hoistable)
        # The step may change its embeddings in place, which a graph may not do to every input.
        return rows.clone()

    skip_code(forward.__code__)
    return forward


def hoisting(backend: Backend) -> Backend:
    """A backend that hands each graph, less its lookups, to the given one."""

    def compile_graph(module: fx.GraphModule, example_inputs: list[Any], **options: Any) -> Callable[..., Any]:
        markers = module.graph.find_nodes(op="call_function", target=_marker)
        if not markers:
            return backend(module, example_inputs, **options)
        traced = [marker.meta["example_value"] for marker in markers]
        with detect_fake_mode(example_inputs) or traced[0].fake_mode:
            examples = [
                torch.empty(rows.shape, dtype=rows.dtype, device=rows.device, requires_grad=rows.requires_grad)
                for rows in traced
            ]
        calls = _arguments_of(module, markers).forward
        rest = backend(_with_inputs_for(module, markers), [*example_inputs, *examples], **options)
        return lambda *inputs: rest(*inputs, *[_look_up(*args, **kwargs) for args, kwargs in calls(*inputs)])

    compile_graph.__name__ = getattr(backend, "__name__", repr(backend))
    return compile_graph


def _look_up(key: str, learning: bool, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if isinstance(input, FakeTensor):  # DDP cuts a graph into pieces, and runs them to learn their shapes.
        return _marker(key, learning, input, *args, **kwargs)
    table = _tables[key]
    with torch.set_grad_enabled(learning):
        rows = type(table).forward(table, input, *args, **kwargs).contiguous()
    # One graph serves a table whether or not it is frozen.
    return rows.detach().requires_grad_() if learning and not rows.requires_grad else rows


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _marker(
    key: str, learning: bool, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
) -> Tensor:
    """Has the shape of a lookup's result."""
    table = _tables[key]
    shape = input.shape
    if isinstance(table, nn.EmbeddingBag):
        shape = shape[:1] if offsets is None else torch.Size([offsets.shape[0] - int(table.include_last_offset)])
    return input.new_empty((*shape, table.embedding_dim), dtype=table.weight.dtype, requires_grad=learning)


def _break_unless_hoistable(context: ComptimeContext) -> None:
    """The arguments must be views of the graph's inputs, and the graph must not have touched them or the weight."""
    marker: Any = context.get_local("rows").as_proxy()
    nodes, weight = context.graph().nodes, _tables[marker.node.args[0]].weight
    inputs = [node for node in nodes if node.op == "placeholder" and "grapharg" in node.meta]
    # `.data` has a version of its own, and assigning to it leaves the version as it was.
    assigned = [node.all_input_nodes[0] for node in nodes if getattr(node.target, "__name__", "") in _DATA_SETTERS]
    written = {_storage(node) for node in (*filter(_version, nodes), *assigned)}
    intact = {_storage(node) for node in inputs} - written
    weight_used = any(node.users and node.meta["grapharg"].example is weight for node in inputs)
    ancestors = _with_ancestors(marker.node.all_input_nodes)
    if weight_used or any(
        node.meta.get("unbacked_bindings") or _storage(node) not in {None, *intact} for node in ancestors
    ):
        context.graph_break(INTENDED_BREAK)


def _arguments_of(module: fx.GraphModule, markers: list[fx.Node]) -> fx.GraphModule:
    """The part of the graph that leads from its inputs to the markers' arguments."""
    needed, graph = _with_ancestors(markers) - set(markers), fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        if node.op == "placeholder" or node in needed:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg([(marker.args, marker.kwargs) for marker in markers], copies.__getitem__))
    return fx.GraphModule(module, graph)


def _with_inputs_for(module: fx.GraphModule, markers: list[fx.Node]) -> fx.GraphModule:
    """A copy of the graph that takes the markers' results after its own inputs. Dynamo goes on using the original."""
    graph, copies = fx.Graph(), {}
    for node in (*module.graph.find_nodes(op="placeholder"), *markers):
        copies[node] = graph.placeholder(node.name)
        copies[node].meta.update(node.meta)
        vars(copies[node])["_dynamo_source"] = getattr(node, "_dynamo_source", None)
    graph.output(graph.graph_copy(module.graph, copies))
    rest = fx.GraphModule(module, graph)
    # Backends read Dynamo's notes on the module, to guard against inputs that alias and to find the parameters.
    vars(rest).update({**vars(module), **vars(rest), "meta": module.meta})
    return rest


def _with_ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    found, waiting = set(), list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _storage(node: fx.Node) -> StorageWeakRef | None:
    value = node.meta.get("example_value")
    strided = isinstance(value, Tensor) and value.layout == torch.strided
    return StorageWeakRef(value.untyped_storage()) if strided else None  # type: ignore[union-attr]


def _version(node: fx.Node) -> int:
    return getattr(node.meta.get("example_value"), "_version", 0)
