"""Finds the shapes in a graph of format 1, which was stored before any analysis, by running it on fake tensors."""

import json
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from lightning_rec.inference.analysis.axes import Obstacle
from lightning_rec.inference.analysis.independence import Independence, ShapedGraph
from lightning_rec.inference.format.archive import ExportContents
from lightning_rec.inference.format.graph import DTYPES, StoredNode, decode, operator_of

# Fake operators check their sizes against a typical value, and the file does not say which ones the model takes.
_TYPICAL_SIZES = 8, 3, 64


def why_unmergeable(contents: ExportContents) -> str | None:
    outputs, failure = contents.manifest.branches[0].outputs, None
    for typical in _TYPICAL_SIZES:
        try:
            shaped = _Replay(contents, typical).run()
        except Exception as error:
            failure = f"the shapes in this graph of format 1 cannot be followed ({type(error).__name__})"
            continue
        try:
            divided = Independence(shaped, contents.manifest.inputs).divide(outputs)
        except Obstacle as obstacle:
            return str(obstacle)
        return None if divided == outputs else "its results divide otherwise than this file of format 1 says"
    return failure


class _Replay:
    def __init__(self, contents: ExportContents, typical: int) -> None:
        self._contents, self._typical = contents, typical
        self._environment = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True)
        self._sizes: dict[str, Any] = defaultdict(self._new_size)
        self._counts: dict[str, Any] = defaultdict(self._new_count)

    def run(self) -> ShapedGraph:
        given, (graph,), values = self._inputs(), self._contents.graphs, list[Any]()
        sources: dict[str, Any] = {"input": given, "node": values, "constant": self._contents.constants}

        def decoded(value: Any) -> Any:
            return decode(value, lambda kind, name: sources[kind][name], torch.device("cpu"))

        with self._mode, enable_python_dispatcher(), torch.no_grad():
            for node in graph["nodes"]:
                args = decoded(node["args"])
                if node["op"].startswith("rec."):
                    values.append(self._lookup(node, *args))
                elif node["op"] == "aten._assert_scalar.default":
                    values.append(None)
                else:
                    values.append(operator_of(node)(*args, **{k: decoded(v) for k, v in node["kwargs"].items()}))
        return ShapedGraph(graph, given, values, self._contents.constants)

    def _new_size(self) -> Any:
        context: Any = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC])
        return self._mode.from_tensor(torch.empty(self._typical), symbolic_context=context).shape[0]

    def _new_count(self) -> Any:
        count = self._environment.create_unbacked_symint()
        torch._check(count >= 0)
        return count

    def _inputs(self) -> dict[str, Tensor]:
        given = {}
        for item in self._contents.manifest.inputs:
            for name, dtype in item.dtypes.items():
                if item.role != "features":
                    shape = list(map(self._size, item.shape))
                elif name == f"{item.name}.lengths":
                    shape = [len(item.keys), self._sizes["batch"]]
                else:
                    shape = [self._sizes[item.name]]
                with self._mode:
                    given[name] = torch.empty(shape, dtype=DTYPES[dtype])
        return given

    def _size(self, size: int | str) -> Any:
        if isinstance(size, int):
            return size
        parts = re.fullmatch(r"(?:(\d+)\*)?(.+?)(?: ([+-] \d+))?", size)
        assert parts
        return int(parts[1] or 1) * self._sizes[parts[2]] + int((parts[3] or "0").replace(" ", ""))

    def _lookup(self, node: StoredNode, first: Tensor, *others: Any) -> Any:
        options, tables = node["kwargs"], self._contents.manifest.tables

        def count(features: list[int]) -> Any:
            return self._counts[json.dumps([node["args"][0], features])]

        def rows(shape: Any, table: int) -> Tensor:
            return torch.empty(*shape, tables[table].dim, dtype=DTYPES[options.get("dtype", "float32")])

        match node["op"]:
            case "rec.embedding":
                return rows(first.shape, options["table"])
            case "rec.embedding_bag":
                return [rows([others[0].shape[0] - int(options["include_last_offset"])], options["table"])]
            case "rec.pooled":
                return torch.empty(first.shape[1], sum(tables[table].dim for table in options["tables"]))
            case "rec.sequence":
                return [rows([count([f])], t) for f, t in zip(options["features"], options["tables"], strict=True)]
            case "rec.select":
                per_id = [each.new_empty(count(options["features"])) for each in others if each is not None]
                return [first.new_empty(len(options["features"]), first.shape[1]), *per_id]
        return first
