"""Turns a stored graph into an FX graph that runs."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from lightning_rec.inference.format.graph import TORCH_VALUES, StoredGraph, StoredNode, operator_of
from lightning_rec.inference.runtime import checks
from lightning_rec.inference.runtime.builder import Value
from lightning_rec.inference.runtime.lookups import Buckets, LookupBuilder


class Expansion:
    """Adds the nodes of a stored graph to a graph under construction."""

    def __init__(self, lookups: LookupBuilder, constants: Mapping[str, Tensor]) -> None:
        self.lookups = lookups
        self.inputs: dict[str, Value] = {}
        self._constants = constants
        self._values: list[Value] = []

    def input(self, name: str) -> Value:
        if name not in self.inputs:
            self.inputs[name] = self.lookups.builder.input(name)
        return self.inputs[name]

    def run(self, graph: StoredGraph) -> tuple[Value, ...]:
        """Return the outputs."""
        for node in graph["nodes"]:
            self._values.append(self._expand(node))
        return tuple(self._decode(graph["outputs"]))

    def _bucketize(self, node: StoredNode) -> Buckets:
        options = node["kwargs"]
        lengths, ids, weights = self._decode(node["args"])
        bags = self.lookups.select(lengths, ids, weights, options["keys"], options["features"])
        names = [options["keys"][feature] for feature in options["features"]]
        return self.lookups.bucketize(bags, names, options["tables"], sequence=node["op"] == "rec.sequence")

    def _expand(self, node: StoredNode) -> Value:
        lookups, options = self.lookups, node["kwargs"]
        if node["op"] == "rec.pooled":
            return lookups.pooled(self._bucketize(node), options["tables"], options["means"])
        if node["op"] == "rec.sequence":
            return lookups.sequence(self._bucketize(node), options["tables"])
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
        return lookups.builder.call(operator_of(node), *args, **kwargs)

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
            "torch": TORCH_VALUES.__getitem__,
        }
        return decoders[kind](content)
