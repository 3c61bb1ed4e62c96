"""What the user says about a file: how it is written, and what its columns are for."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from lightning_rec.data.errors import DataError


def column_name(text: str) -> str:
    """The form in which names are compared: letter case and surrounding spaces do not count."""
    name = unicodedata.normalize("NFC", text).strip().casefold()
    # DuckDB calls the fourth column column3 or column03, depending on how many there are.
    return re.sub(r"^column0+(?=\d+$)", "column", name)


@dataclass(frozen=True)
class Dialect:
    """How a text file is written. ``TabularData`` documents the fields."""

    columns: tuple[str, ...] = ()
    delimiter: str | None = None
    quote: str = '"'
    charset: str = "utf-8"
    decimal: Literal[".", ","] | None = None


@dataclass(frozen=True)
class Roles:
    """What each column is for. With ``categorical=None``, that is the role of all the others."""

    label: str | None
    numeric: tuple[str, ...] = ()
    multi_valued: tuple[str, ...] = ()
    categorical: tuple[str, ...] | None = None
    ignored: tuple[str, ...] = ()
    value_separator: str = "|"

    def __post_init__(self) -> None:
        if not self.value_separator:
            raise DataError("--data.value_separator is empty. Give what separates the values in a cell.")
        for name, count in Counter(self.named).items():
            if count > 1:
                raise DataError(
                    f"Column {name!r} has two roles. List it once among --data.label, --data.numeric, "
                    "--data.multi_valued and --data.ignored."
                )

    @property
    def named(self) -> list[str]:
        """The columns that a file must have, the label first."""
        label = [] if self.label is None else [self.label]
        return [*label, *self.numeric, *self.multi_valued, *(self.categorical or ()), *self.ignored]

    def resolve(self, names: list[str], lists: list[str]) -> "Roles":
        """Give a role to each column of a file. Columns are sorted, so their order in it does not matter."""
        for name in self.named:
            if name not in names:
                found = ", ".join(repr(name) for name in names[:100] if name)
                raise DataError(f"it has no column {name!r}. Its columns are: {found}.")
        others = sorted(set(names) - {"", *self.named}) if self.categorical is None else []
        roles = Roles(
            self.label,
            tuple(sorted(self.numeric)),
            tuple(sorted([*self.multi_valued, *(name for name in others if name in lists)])),
            tuple(sorted([*(self.categorical or ()), *(name for name in others if name not in lists)])),
            value_separator=self.value_separator,
        )
        counts = Counter(names)
        for name in roles.named:
            if counts[name] > 1:
                raise DataError(f"{counts[name]} columns are called {name!r}. Rename or remove all but one.")
            if name in lists and name not in roles.multi_valued:
                raise DataError(f"column {name!r} holds lists, so it can only be multi-valued or ignored.")
        return roles
