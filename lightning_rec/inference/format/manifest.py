"""What an export says about itself: its inputs, outputs and tables."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tabulate import tabulate

from lightning_rec.inference.format.conditions import Term
from lightning_rec.inference.format.structure import Path, Template
from lightning_rec.inference.format.tables import StoredTable

Shape = list[int | str]
"""A number is a fixed size, and a name a dynamic one. The cases say how dynamic sizes relate."""


@dataclass(frozen=True)
class Input:
    """One leaf of the model's arguments. Its role says how those of several requests are joined.

    - ``samples``: a tensor with one row per sample.
    - ``features``: a ``KeyedJaggedTensor``.
    - ``entries``: a tensor with one row per id of a run of bags, such as the ids or their weights.
    - ``offsets``, ``lengths``: a tensor that cuts a run into one bag per sample.
    - ``whole``: a tensor that is not known to divide into samples.
    - ``constant``: a Python value, fixed at export.
    """

    name: str
    path: Path
    role: Literal["samples", "features", "entries", "offsets", "lengths", "whole", "constant"]
    dtypes: dict[str, str] = field(default_factory=dict)
    """The graph inputs that this is made of, by name: for features, lengths, values and perhaps weights."""
    shape: Shape = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    run: str | None = None
    """The name of the ids, for entries, offsets and lengths."""
    include_last_offset: bool = False
    value: Any = None

    @property
    def weighted(self) -> bool:
        return f"{self.name}.weights" in self.dtypes

    def describe(self) -> str:
        if self.role == "constant":
            return f"always {self.value!r}"
        if self.role == "features":
            return f"KeyedJaggedTensor{' with weights' if self.weighted else ''}: {', '.join(self.keys)}"
        text = _describe_tensor(self.dtypes[self.name], self.shape)
        if self.role in ("offsets", "lengths"):
            text += f", {self.role} of {self.run}{', the last included' if self.include_last_offset else ''}"
        return text


@dataclass(frozen=True)
class Output:
    """One tensor of the result. Requests share it along ``dim``, by their samples or by the ids of a run."""

    name: str
    dtype: str
    shape: Shape
    dim: int | None = None
    run: str | None = None
    feature: str | None = None
    """The key whose ids count, where ``run`` names a ``KeyedJaggedTensor``."""


@dataclass(frozen=True)
class Branch:
    """What one graph returns. A model that branches on a size has several."""

    outputs: list[Output]
    result: Template
    unmergeable: str | None
    """Why its requests must run one by one, if they must."""


@dataclass(frozen=True)
class Case:
    """The sizes of requests for which one trace holds, and the branch that serves them."""

    branch: int
    conditions: dict[str, Term]
    """By their text."""


@dataclass(frozen=True)
class ExportManifest:
    arguments: list[str]
    inputs: list[Input]
    branches: list[Branch]
    """The first is that of the example."""
    cases: list[Case]
    same_samples: bool
    """Whether all inputs of a request must hold one number of samples. The cases do not repeat that."""
    tables: list[StoredTable]
    shards: int
    ordinary_tables: dict[str, str]
    """Why each table that is neither quantized nor split is not."""
    metadata: dict[str, Any]
    logits: bool = False
    """Whether the score of a raw row is the sigmoid of the result."""
    output_error: float = 0.0
    """The largest difference from the eager model's result on the example."""

    @property
    def unmergeable(self) -> str | None:
        return self.branches[0].unmergeable

    def one_by_one(self, why: str | None) -> "ExportManifest":
        return replace(self, branches=[replace(self.branches[0], unmergeable=why), *self.branches[1:]])

    @classmethod
    def from_json(cls, data: dict[str, Any], version: int) -> "ExportManifest":
        data = dict(data)
        if version == 1:
            data["branches"] = [{key: data.pop(key) for key in ("outputs", "result", "unmergeable")}]
            data["same_samples"] = not data["branches"][0]["unmergeable"]
            # Its graph asserts its conditions, and only the command for the reference ranker stored an encoding.
            data |= {"cases": [{"branch": 0, "conditions": {}}], "logits": "encoding" in data["metadata"]}
        parsed = {
            "inputs": [Input(**{**item, "path": tuple(item["path"])}) for item in data["inputs"]],
            "branches": [
                Branch(**{**branch, "outputs": [Output(**item) for item in branch["outputs"]]})
                for branch in data["branches"]
            ],
            "cases": [Case(**case) for case in data["cases"]],
            "tables": [StoredTable(**item) for item in data["tables"]],
        }
        return cls(**{**data, **parsed})

    def describe(self) -> str:
        inputs = [(item.name, item.describe()) for item in self.inputs]
        outputs = [(item.name, _describe_tensor(item.dtype, item.shape)) for item in self.branches[0].outputs]
        sections = [
            tabulate(inputs, ["Input", "Expected"], disable_numparse=True),
            tabulate(outputs, ["Output", "Returned"], disable_numparse=True),
        ]
        if self.tables:
            rows = [
                (t.name, t.rows, t.dim, t.dtype, t.bytes, t.rows * t.dim * 4, t.max_error, t.relative_error)
                for t in self.tables
            ]
            headers = ["Table", "Rows", "Width", "Type", "Bytes", "In fp32", "Max error", "Relative error"]
            sections.append(tabulate(rows, headers, floatfmt=".2g", intfmt=",", disable_numparse=[0]))
        notes = [f"Table '{name}' is an ordinary tensor: {why}." for name, why in self.ordinary_tables.items()]
        if len(self.cases) > 1:
            notes.append(f"Further traces, for smaller sizes: {len(self.cases) - 1}.")
        if "encoding" in self.metadata:
            notes.append(f"predict_rows returns {'the sigmoid of ' * self.logits}the result.")
        notes += [
            f"Row shards: {self.shards}.",
            f"Largest difference from the eager model on the example: {self.output_error:.2g}.",
            f"Requests run one by one: {self.unmergeable}." if self.unmergeable else "Requests are merged.",
        ]
        return "\n\n".join([*sections, "\n".join(notes)])


def _describe_tensor(dtype: str, shape: Shape) -> str:
    return f"{dtype} {shape_text(shape)}"


def shape_text(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"
