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

# Stands for the hash, the spelling of cells and squash() too. Raise it if any of them ever changes.
VERSION = 1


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
