"""An export made ready to run: merge, one call of the graph, split."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_rec.inference.format.archive import ExportContents
from lightning_rec.inference.format.manifest import Output
from lightning_rec.inference.format.structure import result_builder
from lightning_rec.inference.runtime.builder import GraphBuilder
from lightning_rec.inference.runtime.expansion import Expansion
from lightning_rec.inference.runtime.lookups import KernelRows, LookupBuilder
from lightning_rec.inference.runtime.merging import Merged, Merger, Request
from lightning_rec.inference.runtime.pieces import Extents


@dataclass(frozen=True)
class Bucketized:
    """A request that has been checked. It can be pickled."""

    args: tuple[Any, ...]


def as_request(request: Any) -> Request:
    """The arguments of a request. A lone argument needs no tuple."""
    if isinstance(request, Bucketized):
        return request.args
    return request if isinstance(request, tuple | list) else (request,)


class LoadedExport:
    def __init__(self, contents: ExportContents, devices: Sequence[torch.device]) -> None:
        self.manifest = manifest = contents.manifest
        rows = KernelRows(manifest.tables, contents.read_table, manifest.shards, devices)
        constants = {name: tensor.to(devices[0]) for name, tensor in contents.constants.items()}
        self._rebuild = result_builder(manifest.result)
        expansion = Expansion(LookupBuilder(GraphBuilder(), rows), constants)
        for item in manifest.inputs:
            for name in item.dtypes:
                expansion.input(name)
        self.graph = expansion.lookups.builder.finish(expansion.run(contents.graph))
        self._inputs = list(expansion.inputs)
        self.merger = Merger(manifest.arguments, manifest.inputs, not manifest.unmergeable, devices[0])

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
            groups[self.merger.kind(as_request(request))].append(index)
        half = len(requests) // 2
        parts = list(groups.values()) if len(groups) > 1 else [list(range(half)), list(range(half, len(requests)))]
        results: list[Any] = [None] * len(requests)
        for part in parts:
            for index, result in zip(part, self.run([requests[index] for index in part]), strict=True):
                results[index] = result
        return results

    def run_merged(self, requests: Sequence[Any]) -> list[Any]:
        if set(map(type, requests)) != {tuple}:
            requests = list(map(as_request, requests))
        with torch.no_grad():
            merged = self.merger(requests)
            outputs = self.graph.forward(*[merged.tensors[name] for name in self._inputs])
            shares = {
                output.name: self._split(output, tensor, merged)
                for output, tensor in zip(self.manifest.outputs, outputs, strict=True)
            }
        return list(self._rebuild(shares, len(requests)))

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
