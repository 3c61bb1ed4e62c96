"""How columns become a model's inputs. A checkpoint keeps this, so that every later file is read alike."""

import re
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from lightning_rec.data.errors import DataError
from lightning_rec.data.options import Roles
from lightning_rec.data.store import Store

# Stands for the hash, the spelling of cells and squash() too. Raise it if any of them ever changes.
VERSION = 1

_ROWS_PER_VALUE = 16  # about 6% of the values then share a row
_MIN_TABLE_ROWS = 4096
_SAMPLE_RUNS, _SAMPLE_RUN_ROWS = 128, 1024
_NEGATIVE_POSITIVE = [("false", "true"), ("f", "t"), ("no", "yes"), ("n", "y"), ("negative", "positive")]


def squash(numbers: NDArray[np.float32]) -> NDArray[np.float32]:
    """A signed logarithm, which tames the long tails of counts and prices."""
    squashed: NDArray[np.float32] = np.copysign(np.log1p(np.abs(numbers)), numbers)
    return squashed


@dataclass(frozen=True)
class Encoding:
    """The inputs of a model, in order: ``numeric`` are its dense columns, and the rest its sparse keys."""

    label: str
    classes: list[str]  # negative, positive
    numeric: dict[str, list[float]]  # the mean and deviation of the squashed numbers
    categorical: dict[str, int]  # the rows of the table
    multi_valued: dict[str, int]
    value_separator: str

    @property
    def table_rows(self) -> dict[str, int]:
        return self.categorical | self.multi_valued

    @cached_property
    def scales(self) -> NDArray[np.float32]:
        """The means of the numeric columns, and their deviations."""
        return np.array([*self.numeric.values()], np.float32).reshape(-1, 2).T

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

    def roles(self, labelled: bool) -> Roles:
        return Roles(
            self.label if labelled else None,
            tuple(self.numeric),
            tuple(self.multi_valued),
            tuple(self.categorical),
            value_separator=self.value_separator,
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain values, which a checkpoint can hold and load with ``weights_only``."""
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Encoding":
        if saved.get("version") != VERSION:
            raise DataError(
                f"This model's encoding of columns has version {saved.get('version')}, and this release of "
                f"lightning-rec reads version {VERSION}. Use the release that trained the model."
            )
        # Whatever carried the values here may have reordered the columns.
        numeric, categorical, multi_valued = (
            dict(sorted(saved[role].items())) for role in ("numeric", "categorical", "multi_valued")
        )
        return cls(saved["label"], saved["classes"], numeric, categorical, multi_valued, saved["value_separator"])


def infer_encoding(
    store: Store, roles: Roles, training_rows: int, positive: str | None, max_table_rows: int
) -> Encoding:
    """Size the tables for the values in a file, and scale its numbers by a sample of the training rows."""
    contents = store.contents
    assert roles.label is not None
    step = max(_SAMPLE_RUN_ROWS, training_rows // _SAMPLE_RUNS)
    runs = [range(row, min(row + _SAMPLE_RUN_ROWS, training_rows)) for row in range(0, training_rows, step)]
    sample = squash(store.read(runs).records["numbers"]).astype(np.float64)
    numeric = {}
    for name, column in zip(contents.numeric, sample.T, strict=True):
        known = column[~np.isnan(column)]
        varies = len(known) and known.min() < known.max()
        numeric[name] = [float(known.mean()) if len(known) else 0.0, float(known.std()) if varies else 1.0]

    def tables(names: list[str]) -> dict[str, int]:
        # A column with no values at all, such as a trailing separator makes, needs no table.
        counts = {name: contents.distinct[name] for name in names if contents.distinct[name]}
        return {name: min(max(_ROWS_PER_VALUE * n, _MIN_TABLE_ROWS), max_table_rows) for name, n in counts.items()}

    classes = _classes(roles.label, contents.labels, positive)
    categorical, multi_valued = tables(contents.categorical), tables(contents.multi_valued)
    if not (categorical or multi_valued):
        raise DataError(
            "No column is left to embed. At least one with values must be categorical or multi-valued: "
            "take it out of --data.numeric or --data.ignored."
        )
    return Encoding(roles.label, classes, numeric, categorical, multi_valued, roles.value_separator)


def _classes(label: str, counts: dict[str, int], positive: str | None) -> list[str]:
    values = sorted(counts)
    if len(values) < 2:
        raise DataError(f"The label is not binary: column {label!r} holds {values[0]!r} in every row.")
    if positive is not None:
        chosen = positive.strip().casefold()
        if chosen not in values:
            raise DataError(f"--data.positive is {positive!r}, but label column {label!r} holds {values}.")
        return sorted(values, key=lambda value: value == chosen)
    if tuple(values) in _NEGATIVE_POSITIVE:
        return values
    try:
        return sorted(values, key=float)
    except ValueError:
        # The event that a ranker predicts is nearly always the rarer one.
        return sorted(values, key=lambda value: -counts[value])
