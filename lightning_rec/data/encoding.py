"""How columns become a model's inputs. A checkpoint keeps this, so that every later file is read alike."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, TypedDict, cast

import numpy as np
from numpy.typing import NDArray
from torch import nn

from lightning_rec.data.errors import DataError
from lightning_rec.data.options import Roles

# Stands for the hash, the spelling of cells and squash() too. Raise it if any of them ever changes.
VERSION = 1


def squash(numbers: NDArray[np.float32]) -> NDArray[np.float32]:
    """A signed logarithm, which tames the long tails of counts and prices."""
    squashed: NDArray[np.float32] = np.copysign(np.log1p(np.abs(numbers)), numbers)
    return squashed


class _SavedDialect(TypedDict, total=False):
    columns: list[str]
    delimiter: str
    quote: str
    escape: str
    charset: str
    decimal: str


class SavedEncoding(TypedDict, total=False):
    """An encoding in plain values. With these types, LightningCLI does not take a column called "0" for a number."""

    version: int
    label: str
    classes: list[str]
    numeric: dict[str, list[float]]
    categorical: dict[str, int]
    multi_valued: dict[str, int]
    value_separator: str
    more_labels: list[list[str]]
    knots: dict[str, list[float]]
    counts: list[str]
    positive_rates: list[float]
    mean_weight: float
    training_rows: int
    distinct_values: int
    raw_ids: bool
    reading: _SavedDialect
    left_out: list[str]


@dataclass(frozen=True)
class Encoding:
    """The inputs of a model, in order: ``numeric`` are its dense columns, and the rest its sparse keys.

    A column of whole numbers may be both numeric and categorical. The first release saved no field that has a default.
    """

    label: str
    classes: list[str]  # negative, positive
    numeric: dict[str, list[float]]  # the mean and deviation of the squashed numbers
    categorical: dict[str, int]  # the rows of the table
    multi_valued: dict[str, int]
    value_separator: str
    more_labels: list[list[str]] = field(default_factory=list)  # a name, and its classes
    # What a model may start from. The knots are quantiles of each dense column.
    knots: dict[str, list[float]] = field(default_factory=dict)
    counts: list[str] = field(default_factory=list)  # both kinds of input, whose ids told no more than their size
    positive_rates: list[float] = field(default_factory=list)
    mean_weight: float = 1.0
    training_rows: int = 0
    distinct_values: int = 0  # of all sparse columns together
    raw_ids: bool = False  # an id is a cell's whole hash, and a table's rows are the most ids that it takes
    # Of the files that it was fitted to: how they were written, and their other columns.
    reading: dict[str, Any] | None = field(default=None, compare=False)
    left_out: list[str] = field(default_factory=list, compare=False)

    @property
    def labels(self) -> dict[str, list[str]]:
        """The classes of each label."""
        return {self.label: self.classes} | {name: classes for name, *classes in self.more_labels}

    @property
    def table_rows(self) -> dict[str, int]:
        return self.categorical | self.multi_valued

    @cached_property
    def scales(self) -> NDArray[np.float32]:
        """The means of the numeric columns, and their deviations."""
        return np.array([*self.numeric.values()], np.float32).reshape(-1, 2).T

    @cached_property
    def moduli(self) -> NDArray[np.uint32]:
        """The rows of the tables, as a column."""
        return np.array([*self.table_rows.values()], np.uint32)[:, None]

    @property
    def sparse_keys(self) -> list[str]:
        """A key for each table."""
        return list(self._sparse_keys)

    @cached_property
    def _sparse_keys(self) -> list[str]:
        # TorchRec makes module names of them, and gives "@" and "." a meaning.
        names = [re.sub(r"\W", "_", name) for name in self.table_rows]
        keys: list[str] = []
        for name in names:
            while name in keys or hasattr(nn.ModuleDict(), name):
                name += "_"
            keys.append(name)
        return keys

    def roles(self) -> Roles:
        """Those of a file to score."""
        numeric, multi_valued, categorical = (*self.numeric,), (*self.multi_valued,), (*self.categorical,)
        options: dict[str, Any] = {"value_separator": self.value_separator, "closed": True, "wide": self.raw_ids}
        return Roles((), numeric, multi_valued, categorical, **options)

    def require_agreement(self, given: Roles, positive: object) -> None:
        """Refuse the options that say otherwise than this encoding, which a trained model cannot change."""
        inputs, faults = {*self.numeric, *self.table_rows}, []
        for role in ("numeric", "categorical", "multi_valued"):
            # Columns without any value were left out.
            held = {*getattr(self, role), *(() if role == "numeric" else self.left_out)}
            faults += [f"--data.{role} names {name!r}" for name in getattr(given, role) if name not in held]
        faults += [f"--data.ignored names {name!r}" for name in given.ignored if name in inputs]
        faults += ["--data.raw_ids is set"] * (given.wide and not self.raw_ids)
        # Another file may call the labels otherwise.
        reordered = given.labels != tuple(self.labels) and set(given.labels) & set(self.labels)
        if given.labels and (len(given.labels) != len(self.labels) or reordered or inputs & set(given.labels)):
            faults.append(f"--data.label is {list(given.labels)}")
        if positive is not None and str(positive).strip().casefold() not in (yes for _, yes in self.labels.values()):
            faults.append(f"--data.positive is {positive!r}")
        if faults:
            raise DataError(
                f"{faults[0]}, but the model was trained with the labels {self.labels}, the numeric columns "
                f"{list(self.numeric)}, the categorical {list(self.categorical)} and the multi-valued "
                f"{list(self.multi_valued)}. Leave that option out, or train a new model."
            )

    def to_dict(self) -> SavedEncoding:
        """Plain values, which a checkpoint can hold and load with ``weights_only``."""
        bare = Encoding(self.label, [], {}, {}, {}, "")
        required = {"label", "classes", "numeric", "categorical", "multi_valued", "value_separator"}
        saved = {name: it for name, it in asdict(self).items() if name in required or it != getattr(bare, name)}
        return cast(SavedEncoding, {"version": VERSION, **saved})

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Encoding":
        if saved.get("version") != VERSION or not set(saved) <= set(SavedEncoding.__annotations__):
            raise DataError(
                f"This model's encoding of columns has version {saved.get('version')} with the fields {list(saved)}, "
                "which this release of lightning-rec does not read. Use the release that trained the model."
            )
        # Whatever carried the values here may have reordered the columns.
        roles = ("numeric", "categorical", "multi_valued")
        ordered: dict[str, Any] = {role: dict(sorted(saved[role].items())) for role in roles}
        return cls(**{name: ordered.get(name, value) for name, value in saved.items() if name != "version"})
