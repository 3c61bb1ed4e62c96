"""Builds FX graphs from code that is written as if on tensors."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

Value = Any
"""An ``fx.Proxy``, which records what is done with it."""


class GraphBuilder:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self._root = nn.Module()
        self._constants: dict[int, Value] = {}
        self._inputs: list[fx.Node] = []

    def input(self, name: str) -> Value:
        # The name becomes a parameter in generated source, and comes from a file.
        identifier = f"{re.sub(r'[^A-Za-z0-9]+', '_', name).strip('_')}_{len(self._inputs)}"
        with self.graph.inserting_after(self._inputs[-1]) if self._inputs else self.graph.inserting_before():
            self._inputs.append(self.graph.placeholder(identifier if name[:1].isalpha() else f"_{identifier}"))
        return fx.Proxy(self._inputs[-1], self._tracer)

    def constant(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._constants:
            name = f"constant_{len(self._constants)}"
            self._root.register_buffer(name, tensor)
            self._constants[id(tensor)] = fx.Proxy(self.graph.get_attr(name), self._tracer)
        return self._constants[id(tensor)]

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Value:
        return self._tracer.create_proxy("call_function", function, args, kwargs)

    def finish(self, outputs: Any) -> fx.GraphModule:
        self.graph.output(self._tracer.create_arg(outputs))
        module = fx.GraphModule(self._root, self.graph)
        # That cycle would keep the tables until Python's next full collection.
        module.graph.owning_module = None
        return module
