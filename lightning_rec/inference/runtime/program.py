"""An export made ready to run: merge, one call of the graph, split."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from lightning_rec.inference.format.archive import ExportContents
from lightning_rec.inference.format.manifest import Input, Output
from lightning_rec.inference.format.structure import result_builder
from lightning_rec.inference.runtime.builder import GraphBuilder
from lightning_rec.inference.runtime.expansion import Expansion, takes_features_directly
from lightning_rec.inference.runtime.lookups import BagNodes, KernelRows, LookupBuilder
from lightning_rec.inference.runtime.merging import Merged, Merger, Request
from lightning_rec.inference.runtime.pieces import Extents


@dataclass(frozen=True)
class Bucketized:
    """A request whose ids have been sorted by shard. It can be pickled, and serves only its own export."""

    args: tuple[Any, ...]
    buckets: dict[str, KeyedJaggedTensor]
    layout: str


@dataclass(frozen=True)
class Route:
    """The way of one form of request through the model."""

    merger: Merger
    graph: fx.GraphModule
    inputs: list[str]


def as_request(request: Any) -> Request:
    """The arguments of a request. A lone argument needs no tuple."""
    return request if isinstance(request, tuple | list) else (request,)


class LoadedExport:
    def __init__(self, contents: ExportContents, devices: Sequence[torch.device]) -> None:
        self.manifest = manifest = contents.manifest
        self._stored = contents.graph
        self._store = KernelRows(manifest.tables, contents.read_table, manifest.shards, devices)
        self._constants = {name: tensor.to(devices[0]) for name, tensor in contents.constants.items()}
        self._rebuild = result_builder(manifest.result)
        self._sites = {i: node for i, node in enumerate(self._stored["nodes"]) if takes_features_directly(node)}
        self._layout = f"{manifest.shards} shards of tables of {[table.rows for table in manifest.tables]} rows"

        expansion = self._expansion()
        for item in manifest.inputs:
            for name in item.dtypes:
                expansion.input(name)
        graph = expansion.lookups.builder.finish(expansion.run(self._stored, {}))
        self.plain = Route(self._merger(manifest.arguments, manifest.inputs), graph, list(expansion.inputs))

    def run(self, requests: Sequence[Any]) -> list[Any]:
        """Each request's result, or the exception that it alone causes."""
        if self.manifest.unmergeable and len(requests) > 1:
            return [self.run([request])[0] for request in requests]
        try:
            return self.run_merged(requests) if requests else []
        except Exception as error:
            if len(requests) == 1:
                return [error]

        # Well-formed batches of one shape are the rule, so only a failure pays for sorting them out.
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            route, arguments = self._route(request)
            groups[route is self.plain, route.merger.kind(arguments)].append(index)
        half = len(requests) // 2
        parts = list(groups.values()) if len(groups) > 1 else [list(range(half)), list(range(half, len(requests)))]
        results: list[Any] = [None] * len(requests)
        for part in parts:
            for index, result in zip(part, self.run([requests[index] for index in part]), strict=True):
                results[index] = result
        return results

    def run_merged(self, requests: Sequence[Any]) -> list[Any]:
        route, arguments = self.plain, requests
        if set(map(type, requests)) != {tuple}:
            routes, arguments = zip(*map(self._route, requests), strict=True)
            route = routes[0]
            if any(other is not route for other in routes):
                raise ValueError("Bucketized and plain requests cannot share a call.")
        with torch.no_grad():
            merged = route.merger(arguments)
            outputs = route.graph.forward(*[merged.tensors[name] for name in route.inputs])
            shares = {
                output.name: self._split(output, tensor, merged)
                for output, tensor in zip(self.manifest.outputs, outputs, strict=True)
            }
        return list(self._rebuild(shares, len(requests)))

    def measure(self, request: Any) -> tuple[int, int]:
        """A request's number of samples and of ids."""
        return self.plain.merger.measure(request.args if isinstance(request, Bucketized) else as_request(request))

    def bucketize(self, args: tuple[Any, ...]) -> Bucketized:
        graph, names = self._bucketizer
        with torch.no_grad():
            tensors = self.plain.merger([args]).tensors
            parts = graph.forward(*[tensors[name] for name in names])
        buckets = {
            name: KeyedJaggedTensor(_numbered(len(lengths)), ids, weights, lengths.flatten())
            for name, (lengths, ids, weights) in parts.items()
        }
        return Bucketized(args, buckets, self._layout)

    def _route(self, request: Any) -> tuple[Route, Request]:
        if isinstance(request, Bucketized):
            return self.bucketized, (*request.args, request.layout, request.buckets)
        return self.plain, as_request(request)

    def _split(self, output: Output, tensor: Tensor, merged: Merged) -> Sequence[Tensor]:
        # Copies, since a view would keep, and pickle, the results of all other requests, or a weight.
        if self.manifest.unmergeable or output.dim is None:
            return [tensor.clone()]
        for dim, size in enumerate(output.shape):
            # A model that ends in squeeze() would give a lone sample another shape than a merged one.
            if tensor.dim() < len(output.shape) and (size == 1 or dim == output.dim):
                tensor = tensor.unsqueeze(dim)
        if output.run is None:
            each = tensor.shape[output.dim] // sum(merged.samples)
            sizes = merged.samples if each == 1 else [count * each for count in merged.samples]
        elif output.feature is None:
            sizes = merged.ids[output.run]
        else:
            keys = next(item.keys for item in self.manifest.inputs if item.name == output.run)
            lengths = merged.tensors[f"{output.run}.lengths"][keys.index(output.feature)].cpu()
            sizes = (
                torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)[Extents.of(merged.samples).starts]
                .diff()
                .tolist()
            )
        shares: list[Tensor] = torch.ops.aten.split_with_sizes_copy.default(tensor, sizes, output.dim)
        return shares

    def _expansion(self) -> Expansion:
        return Expansion(LookupBuilder(GraphBuilder(), self._store), self._constants)

    def _merger(self, arguments: list[str], inputs: list[Input]) -> Merger:
        return Merger(arguments, inputs, not self.manifest.unmergeable, self._store.devices[0])

    @cached_property
    def _bucketizer(self) -> tuple[fx.GraphModule, list[str]]:
        expansion, parts = self._expansion(), {}
        for index, node in self._sites.items():
            buckets = expansion.bucketize(node)
            parts[f"buckets_{index}"] = tuple(buckets.bags)
            if buckets.shard_of_id is not None:
                whole = expansion.lookups.whole_lengths(buckets.bags, node["kwargs"]["tables"])
                parts[f"shards_{index}"] = (whole, buckets.shard_of_id.long(), None)
        return expansion.lookups.builder.finish(parts), list(expansion.inputs)

    @cached_property
    def bucketized(self) -> Route:
        """Bucketized bags merge as a ``KeyedJaggedTensor`` with a key for each shard and feature."""
        manifest, expansion = self.manifest, self._expansion()
        place = len(manifest.arguments)
        extra = [Input("layout", (place,), "constant", value=self._layout)]

        def bags(name: str, keys: int, weighted: bool) -> BagNodes:
            dtypes = {f"{name}.lengths": "int64", f"{name}.values": "int64"}
            dtypes |= {f"{name}.weights": "float32"} if weighted else {}
            extra.append(Input(name, (place + 1, name), "features", dtypes, keys=_numbered(keys)))
            return BagNodes(*map(expansion.input, dtypes))

        ready = {}
        for index, node in self._sites.items():
            features = len(node["kwargs"]["features"])
            ids = bags(f"buckets_{index}", manifest.shards * features, weighted=node["args"][2] is not None)
            needs_order = node["op"] == "rec.sequence" and manifest.shards > 1
            shard_of_id = bags(f"shards_{index}", features, weighted=False).ids if needs_order else None
            ready[index] = expansion.lookups.rejoin(ids, shard_of_id)
        graph = expansion.lookups.builder.finish(expansion.run(self._stored, ready))

        def still_needed(item: Input) -> Input:
            kept = {k: v for k, v in item.dtypes.items() if k in expansion.inputs or k == f"{item.name}.lengths"}
            return replace(item, dtypes=kept) if item.role == "features" else item

        inputs = [*extra, *map(still_needed, manifest.inputs)]
        return Route(self._merger([*manifest.arguments, "layout", "buckets"], inputs), graph, list(expansion.inputs))


def _numbered(count: int) -> list[str]:
    return [str(index) for index in range(count)]
