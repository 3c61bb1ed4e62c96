"""What the user says about a file: how it is written, and what its columns are for."""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any

from lightning_rec.data.errors import DataError


def column_name(text: str) -> str:
    """The form in which names are compared: letter case and surrounding spaces do not count."""
    name = unicodedata.normalize("NFC", text).strip().casefold()
    # DuckDB calls the fourth column column3 or column03, depending on how many there are.
    return re.sub(r"^column0+(?=\d+$)", "column", name)


@dataclass(frozen=True)
class Dialect:
    """How a file is written. ``TabularData`` documents the fields, which are None where the user gave nothing."""

    columns: tuple[str, ...] | None = None
    delimiter: str | None = None
    quote: str | None = None
    escape: str | None = None
    charset: str | None = None
    decimal: str | None = None
    # The first release spelled the accents of Parquet's binary strings as \xNN, and its models know those ids.
    escaped_binary: bool = False

    def __post_init__(self) -> None:
        for name, mark, size in (
            ("quote", self.quote, 1),
            ("escape", self.escape, 1),
            ("delimiter", self.delimiter, 4),
        ):
            if mark and (len(mark.encode()) > size or "\n" in mark or "\r" in mark):
                raise DataError(f"--data.{name} is {mark!r}. It may have at most {size} bytes, and no line break.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.charset or "utf-8")
        except LookupError:
            raise DataError(f"--data.charset is {self.charset!r}. Give one such as utf-8, utf-16 or cp1252.") from None

    def given(self) -> dict[str, Any]:
        options = {name: value for name, value in asdict(self).items() if value not in (None, False)}
        return options | ({"columns": list(self.columns)} if self.columns else {})

    def over(self, saved: dict[str, Any] | None) -> "Dialect":
        """These options, and a model's ``saved`` ones wherever these say nothing."""
        options = (saved or {}) | self.given()
        return Dialect(tuple(options.pop("columns", ())) or None, **options, escaped_binary=saved is None)


@dataclass(frozen=True)
class Roles:
    """What each column is for."""

    labels: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    multi_valued: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    value_separator: str = "|"
    weight: str | None = None
    time: str | None = None
    group: str | None = None
    closed: bool = False  # other columns are left out, as they are for a model that exists
    find_numeric: bool = False  # other columns that hold numbers may be numeric
    absent: tuple[str, ...] = ()  # of the training file's columns, those that a file to score may lack
    wide: bool = False  # hashes keep all their 64 bits, to be raw ids

    def require_distinct(self) -> None:
        inputs = [*self.labels, *self.numeric, *self.multi_valued, *self.categorical, *self.ignored]
        for name, count in (Counter(inputs) | Counter([*self.labels, *self.beside])).items():
            if count > 1:
                raise DataError(
                    f"Column {name!r} has two roles. List it once among --data.label, --data.numeric, "
                    "--data.categorical, --data.multi_valued and --data.ignored, and give weight, time and group "
                    "each a column that is no label."
                )

    @property
    def beside(self) -> list[str]:
        return [name for name in (self.weight, self.time, self.group) if name]

    @property
    def read(self) -> list[str]:
        """The columns whose cells are needed, the labels first."""
        return list(dict.fromkeys([*self.labels, *self.numeric, *self.multi_valued, *self.categorical, *self.beside]))

    @property
    def named(self) -> list[str]:
        """The columns that a file must have."""
        return list(dict.fromkeys([*self.read, *self.ignored]))

    def resolve(self, names: list[str], lists: Collection[str], unfit: Collection[str]) -> "Roles":
        """Give a role to each column of a file. Columns are sorted, so their order in it does not matter."""
        for name in self.named:
            if name not in names:
                found = ", ".join(repr(name) for name in names[:100] if name)
                raise DataError(f"it has no column {name!r}. Its columns are: {found}.")
        # The groups, such as users, are an input too, unless they are named as something else.
        others = set() if self.closed else set(names) - {"", *unfit, *replace(self, group=None).named}
        roles = replace(
            self,
            numeric=tuple(sorted(self.numeric)),
            multi_valued=tuple(sorted({*self.multi_valued, *(others & {*lists})})),
            categorical=tuple(sorted({*self.categorical, *(others - {*lists})})),
            ignored=(),
            closed=True,
        )
        counts = Counter(names)
        for name in roles.read:
            if counts[name] > 1:
                raise DataError(f"{counts[name]} columns are called {name!r}. Rename or remove all but one.")
            if name in lists and (name not in roles.multi_valued or name in roles.beside):
                raise DataError(f"column {name!r} holds lists, so it can only be multi-valued or ignored.")
        return roles
