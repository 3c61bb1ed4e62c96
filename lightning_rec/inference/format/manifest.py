"""What an export says about itself: its inputs, outputs and tables."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tabulate import tabulate

from lightning_rec.inference.format.structure import Path, Template
from lightning_rec.inference.format.tables import StoredTable

Shape = list[int | str]
"""A number is a fixed size, and a name a dynamic one. The graph asserts how dynamic sizes relate."""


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
class ExportManifest:
    arguments: list[str]
    inputs: list[Input]
    outputs: list[Output]
    result: Template
    tables: list[StoredTable]
    shards: int
    ordinary_tables: dict[str, str]
    """Why each table that is neither quantized nor split is not."""
    unmergeable: str | None
    """Why requests must run one by one, if they must."""
    metadata: dict[str, Any]
    output_error: float = 0.0
    """The largest difference from the eager model's result on the example."""

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "ExportManifest":
        parsed = {
            "inputs": [Input(**{**item, "path": tuple(item["path"])}) for item in data["inputs"]],
            "outputs": [Output(**item) for item in data["outputs"]],
            "tables": [StoredTable(**item) for item in data["tables"]],
        }
        return cls(**{**data, **parsed})

    def describe(self) -> str:
        inputs = [(item.name, item.describe()) for item in self.inputs]
        outputs = [(item.name, _describe_tensor(item.dtype, item.shape)) for item in self.outputs]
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
