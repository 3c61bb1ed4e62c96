"""An export made ready to run: merge, choose the branch, one call of its graph, split."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx

from lightning_rec.inference.format.archive import ExportContents
from lightning_rec.inference.format.conditions import Place, holds, place_text, places_in
from lightning_rec.inference.format.errors import SizeError
from lightning_rec.inference.format.manifest import Case, Output
from lightning_rec.inference.format.structure import result_builder
from lightning_rec.inference.format.tables import Allocate, in_memory
from lightning_rec.inference.runtime.builder import GraphBuilder
from lightning_rec.inference.runtime.expansion import Expansion
from lightning_rec.inference.runtime.kernel_rows import KernelRows
from lightning_rec.inference.runtime.lookups import LookupBuilder
from lightning_rec.inference.runtime.merging import Load, Merged, Merger, Request
from lightning_rec.inference.runtime.pieces import starts_of


@dataclass(frozen=True)
class Bucketized:
    """A request that has been checked. It can be pickled."""

    args: tuple[Any, ...]


def as_request(request: Any) -> Request:
    """The arguments of a request. A lone argument needs no tuple."""
    if isinstance(request, Bucketized):
        return request.args
    return request if isinstance(request, tuple | list) else (request,)


class ApartError(Exception):
    """Some well-formed requests cannot share a call. Those with equal ``groups`` may."""

    def __init__(self, groups: Sequence[Hashable]) -> None:
        self.groups = groups


class LoadedExport:
    def __init__(
        self,
        contents: ExportContents,
        devices: Sequence[torch.device],
        limit: Load | None = None,
        allocate: Allocate = in_memory,
    ) -> None:
        """``limit`` bounds the ids and bytes of a call that several requests share."""
        manifest = contents.manifest
        rows = KernelRows(manifest.tables, contents.read_table, manifest.shards, devices, allocate)
        constants = {name: tensor.to(devices[0]) for name, tensor in contents.constants.items()}
        self.graphs: list[fx.GraphModule] = []
        self._inputs: list[list[str]] = []
        for graph in contents.graphs:
            expansion = Expansion(LookupBuilder(GraphBuilder(), rows), constants)
            for item in manifest.inputs:
                for name in item.dtypes:
                    expansion.input(name)
            self.graphs.append(expansion.lookups.builder.finish(expansion.run(graph)))
            self._inputs.append(list(expansion.inputs))
        if contents.version == 1 and not manifest.unmergeable:
            # Only for this format, whose exporter went by a trial: the analysis loads Dynamo.
            from lightning_rec.inference.analysis.replay import why_unmergeable

            manifest = manifest.one_by_one(why_unmergeable(contents))
        self.manifest, self._limit = manifest, limit
        self.merger = Merger(manifest.arguments, manifest.inputs, manifest.same_samples, devices[0])
        self._rebuilders = [result_builder(branch.result) for branch in manifest.branches]
        terms = [term for case in manifest.cases for term in case.conditions.values()]
        self._places = sorted({place for term in terms for place in places_in(term)})
        self._branch_for = _chooser(manifest.cases, self._places)

    def run(self, requests: Sequence[Any]) -> list[Any]:
        """Each request's result, or the exception that it alone causes."""
        if self.manifest.unmergeable and len(requests) > 1:
            return [self.run([request])[0] for request in requests]
        try:
            return self.run_merged(requests) if requests else []
        except ApartError as apart:
            keys = apart.groups
        except Exception as error:
            if len(requests) == 1:
                # A caller may keep the error, and the frames of its traceback would keep the tables.
                return [error.with_traceback(None)]
            # Well-formed batches of one shape are the rule, so only a failure pays for sorting them out.
            keys = [self.merger.kind(as_request(request)) for request in requests]

        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, key in enumerate(keys):
            groups[key].append(index)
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
            merged = self.merger(requests, self._limit)
            index = self.branch_of(merged)
            branch = self.manifest.branches[index]
            if branch.unmergeable and len(requests) > 1:
                raise ApartError(range(len(requests)))
            outputs = self.graphs[index].forward(*[merged.tensors[name] for name in self._inputs[index]])
            # Copies, since a view would keep, and pickle, the results of all other requests, or a weight.
            shares = {
                output.name: [tensor.clone()] if branch.unmergeable else self._split(output, tensor, merged)
                for output, tensor in zip(branch.outputs, outputs, strict=True)
            }
        return list(self._rebuilders[index](shares, len(requests)))

    def branch_of(self, merged: Merged) -> int:
        """The branch that each request would take alone, if all of them together take it too."""
        if not self._places:
            return 0
        count = len(merged.samples)
        total = tuple(merged.tensors[name].shape[dim] for name, dim in self._places)
        if count == 1:
            return self._branch_for(total)
        sizes = [merged.shares.get(place) or [size] * count for place, size in zip(self._places, total, strict=True)]
        branches = list(map(self._branch_for, zip(*sizes, strict=True)))
        if branches.count(branches[0]) < count or self._branch_for(total) != branches[0]:
            raise ApartError(branches)
        return branches[0]

    def _split(self, output: Output, tensor: Tensor, merged: Merged) -> Sequence[Tensor]:
        assert output.dim is not None
        for dim, size in enumerate(output.shape):
            # A model that ends in squeeze() would give a lone sample another shape than a merged one.
            if tensor.dim() < len(output.shape) and (size == 1 or dim == output.dim):
                tensor = tensor.unsqueeze(dim)
        if output.run is None:
            each = tensor.shape[output.dim] // sum(merged.samples)
            sizes = merged.samples if each == 1 else [count * each for count in merged.samples]
        elif output.feature is None:
            sizes = merged.shares[output.run, 0]
        else:
            keys = next(item.keys for item in self.manifest.inputs if item.name == output.run)
            lengths = merged.tensors[f"{output.run}.lengths"][keys.index(output.feature)].cpu()
            sizes = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)[starts_of(merged.samples)].diff().tolist()
        shares: list[Tensor] = torch.ops.aten.split_with_sizes_copy.default(tensor, sizes, output.dim)
        return shares


def _chooser(cases: list[Case], places: list[Place]) -> Callable[[tuple[int, ...]], int]:
    @lru_cache(maxsize=4096)
    def branch_for(values: tuple[int, ...]) -> int:
        sizes = dict(zip(places, values, strict=True))
        for case in cases:
            if all(holds(term, sizes) for term in case.conditions.values()):
                return case.branch
        text = min((text for text, term in cases[0].conditions.items() if not holds(term, sizes)), key=len)
        term = cases[0].conditions[text]
        found = " and ".join(f"{place_text(place)} is {sizes[place]}" for place in dict.fromkeys(places_in(term)))
        raise SizeError(
            f"The model was exported for inputs with {text}, which this request does not meet: {found}. "
            "If the eager model takes such a request, export it again with one as the example."
        )

    return branch_for
