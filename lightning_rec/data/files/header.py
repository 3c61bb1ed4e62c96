"""Finds the delimiter, the names of the columns and the first row of data, at the top of a text file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high, mode
from typing import NamedTuple

from lightning_rec.data.errors import DataError
from lightning_rec.data.options import Roles, column_name

MAX_TITLE_ROWS = 100
MAX_COLUMNS = 2_000
_DELIMITERS = "\t;,|"


@dataclass(frozen=True)
class Header:
    names: list[str]  # "" for a column without a name
    delimiter: str
    width: int  # the cells of a row: a trailing separator makes one more than there are names
    start: int  # where the data starts in the text
    titles: int  # the rows that are skipped above it


class _Row(NamedTuple):
    cells: list[str]
    start: int
    end: int

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def _top(text: str, delimiter: str, quote: str) -> list[_Row]:
    """The first rows that are not blank, as names. They only place the header: the parser reads all data."""
    mark, separator = re.escape(quote), re.escape(delimiter)
    quoted = rf" ?{mark}((?:[^{mark}]++|{mark}{mark})*+){mark} *" if quote else "(?!)()"
    plain = rf"[^\r\n{separator}]*+" if len(delimiter) == 1 else ".*?"
    rows: list[_Row] = []
    cells, start = [], 0
    for match in re.finditer(rf"(?:{quoted}|({plain}))({separator}|\r\n?|\n|\Z)", text):
        cell = match[2] if match[1] is None else match[1].replace(quote * 2, quote)
        cells.append(column_name(cell[:1000]))
        if match[3] != delimiter or len(cells) > MAX_COLUMNS + 1:
            if any(cells):
                rows.append(_Row(cells, start, match.end()))
            if len(rows) > MAX_TITLE_ROWS + 20 or match[3] == delimiter:
                break
            cells, start = [], match.end()
    return rows


def find_header(text: str, delimiter: str | None, quote: str, given: Sequence[str], roles: Roles) -> Header | None:
    """The header is the row that names the columns sought. None if there is no row at all."""
    tops = {each: rows for each in ([delimiter] if delimiter else _DELIMITERS) if (rows := _top(text, each, quote))}
    if not tops:
        return None
    widths = {each: median_high(len(row.cells) for row in rows) for each, rows in tops.items()}
    sought = set(given or roles.named)

    def fit(candidate: tuple[str, _Row]) -> tuple[int, bool, int]:
        # A title may hold a column's name too, but fills fewer cells than the header.
        each, row = candidate
        return len(sought & set(row.cells)), len(row.cells) == widths[each] > 1, row.filled

    best, row = max(((each, row) for each, rows in tops.items() for row in rows[: MAX_TITLE_ROWS + 1]), key=fit)
    if len(sought & set(row.cells)) > len(given) // 2:
        place = tops[best].index(row)
        # A file of one column has no delimiter, and any will do that its cells do not hold.
        if len(row.cells) == 1:
            best = min(widths, key=widths.__getitem__)
        width = mode([len(below.cells) for below in tops[best][place + 1 :]] or [0])
        named = max(position for position, name in enumerate(row.cells) if name) + 1
        header = Header(row.cells[: max(named, width)], best, max(named, width), row.end, place)
    else:
        header = _without_header(tops, widths, given, roles)
    if header.width > MAX_COLUMNS:
        raise DataError(f"it has over {MAX_COLUMNS:,} columns, which is the limit.")
    return header


def _without_header(tops: dict[str, list[_Row]], widths: dict[str, int], given: Sequence[str], roles: Roles) -> Header:
    # A file to score has no need of the label, nor of the columns that were ignored.
    choices = [[*given], [n for n in given if n not in roles.absent], [n for n in given if n in roles.named]]
    sizes = {len(names) for names in choices if names}
    # Tabs are never part of a cell, whereas bars mostly are: they separate the values of a list.
    delimiter = max(tops, key=lambda d: (widths[d] in sizes, widths[d] > 1, d == "\t", d != "|", widths[d]))
    width, rows = widths[delimiter], tops[delimiter]
    if width == 1 and 1 not in sizes:
        raise DataError(
            f"it has no column {roles.named[0]!r}, and its first row, {rows[0].cells[0][:80]!r}, does not split into "
            "cells. Set --data.delimiter, or --data.charset if that row looks garbled."
        )
    # Only a lone cell can be told for a title here. Any other row is data, and is named if it does not fit.
    titles = next(place for place, row in enumerate(rows) if len(row.cells) == width or row.filled > 1)
    first = rows[titles]
    if given:
        names = next((names for names in choices if len(names) == width), choices[0])
        if len(names) > width or any(first.cells[len(names) : width]):
            raise DataError(
                f"--data.columns names {len(given)} columns, but its rows have {width} cells with the delimiter "
                f"{delimiter!r}. Mend that list, or set --data.delimiter."
            )
    elif all(re.fullmatch(r"column\d+", name) for name in roles.named):
        names = [f"column{position}" for position in range(width)]
    else:
        raise DataError(
            f"it has no column {roles.named[0]!r}. Its first row is: "
            f"{', '.join(repr(cell[:40]) for cell in first.cells[:50])}. If the file has no header, name the columns "
            f"with --data.columns, or call them column0 to column{width - 1}."
        )
    return Header(names, delimiter, width, rows[titles - 1].end if titles else 0, titles)
