"""Turns a stored graph into an FX graph that runs."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightning_rec.inference.format.graph import StoredGraph, StoredNode, decode, operator_of
from lightning_rec.inference.runtime import checks
from lightning_rec.inference.runtime.builder import Value
from lightning_rec.inference.runtime.lookups import Buckets, LookupBuilder
from lightning_rec.inference.runtime.merging import SAMPLE_STARTS
from lightning_rec.tbe import search
from lightning_rec.tbe.scoring import Catalogue, Span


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
        if node["op"] == "rec.top_k":
            return lookups.builder.call(_top_k, *args)
        if node["op"] == "rec.all_in_request":
            return lookups.builder.call(_all_in_request, *args, self.input(SAMPLE_STARTS))
        if node["op"] == "aten._pack_padded_sequence.default":
            # It takes its lengths on the CPU, and a stored graph knows only one device.
            args[1] = args[1].cpu()
        if node["op"] == "python.getitem" and isinstance(args[0], tuple):
            return args[0][args[1]]
        kwargs = {name: self._decode(value) for name, value in options.items()}
        return lookups.builder.call(operator_of(node), *args, **kwargs)

    def _decode(self, value: Any) -> Any:
        return decode(value, self._follow, self.lookups.store.devices[0])

    def _follow(self, kind: str, name: Any) -> Value:
        if kind == "constant":
            return self.lookups.builder.constant(self._constants[name])
        return self.input(name) if kind == "input" else self._values[name]


def _all_in_request(flags: Tensor, sample_starts: Tensor) -> Tensor:
    """For each flag, whether all those of its request are set."""
    edges = sample_starts * len(flags) // sample_starts[-1]
    unset = F.pad(flags.logical_not().cumsum(0), (1, 0))[edges].diff()
    return (unset == 0).repeat_interleave(edges.diff().to(flags.device))


def _top_k(
    queries: Tensor, weight: Tensor, k: int, excluded: Tensor | None, ids: Tensor | None, runs: list[int]
) -> tuple[Tensor, Tensor]:
    """For raw ids: ``runs`` has the first row and the length of each run of rows in use, and ``ids`` has theirs."""
    if ids is None:
        if excluded is not None:
            checks.checked_ids(excluded.where(excluded != search.NO_ID, 0), None, ["exclude"], ["top_k"], [len(weight)])
        spans = [Span(0, len(weight))]
    else:
        spans = [Span(s, s + len(own), own) for s, own in zip(runs[::2], ids.split(list(runs[1::2])), strict=True)]
    return search.top_k(queries, Catalogue(weight, spans), k, excluded)
