"""Reads numeric cells, with either decimal mark, and refuses to guess between them."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_rec.data.errors import DataError

_MISSING = pa.array(["", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"])
_AMOUNT = r"^[\p{Sc}(+\- ]{0,3}(?:\p{Nd}{1,3}(?:[.,' ]\p{Nd}{3})+|\p{Nd}*)[.,\x{ff0e}]?\p{Nd}+(?:e-\d+|\PN{0,5})$"
_GROUP_MARKS = {".": ", '\u00a0\u202f", ",": ". '\u00a0\u202f"}


def _pattern(decimal: str) -> str:
    mark = re.escape(decimal)
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{_GROUP_MARKS[decimal]}]\d{{3}})+)"
    return rf"^[+-]?(?:{whole}(?:{mark}\d*)?|{mark}\d+)(?:e[+-]?\d+)?$"


def _tidy(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(cells.fill_null("")))
    return pc.replace_substring(cells, "\u2212", "-")


def _present(cells: pa.Array) -> pa.Array:
    cells = _tidy(cells)
    return cells.filter(pc.invert(pc.is_in(cells, _MISSING)))


def real_number_among(cells: pa.Array) -> str | None:
    """A cell with a fraction, if most cells are numbers to a person's eye, as "$3.50", "(2)" and "1,5 kg" are."""
    cells = _present(cells)
    amounts = cells.filter(pc.match_substring_regex(cells, _AMOUNT))
    fractions = amounts.filter(pc.match_substring_regex(amounts, r"[.,\x{ff0e}]0*[^\P{Nd}0]"))
    return str(fractions[0].as_py()[:80]) if len(fractions) and 2 * len(amounts) > len(cells) else None


def mostly_numbers(cells: pa.Array) -> bool:
    """Whether nine in ten of the cells that are not missing are numbers, with either mark."""
    cells = _present(cells)
    numbers = pc.match_substring_regex(cells, f"{_pattern('.')}|{_pattern(',')}")
    return bool(numbers.true_count >= 0.9 * len(cells))


def decimal_mark(columns: Iterable[pa.Array], delimiter: str | None) -> str | None:
    """The decimal mark that these cells use. None if they have none."""
    cells = _tidy(pa.concat_arrays([pa.array([], pa.string()), *(column.unique() for column in columns)]))
    point, comma = (pc.match_substring_regex(cells, _pattern(mark)) for mark in ".,")
    only_point, only_comma = pc.and_not(point, comma).true_count, pc.and_not(comma, point).true_count
    if only_point or only_comma:
        return "," if only_comma > only_point else "."
    # Spreadsheets use semicolons where the decimal mark is a comma, so there 1.234 is in doubt too.
    doubtful = cells.filter(pc.and_(point, pc.match_substring_regex(cells, "[.,]" if delimiter == ";" else ",")))
    if len(doubtful):
        raise DataError(
            f"the number {doubtful[0].as_py()!r} has either a decimal mark or a thousands separator. "
            "Say which mark is the decimal one, with --data.decimal=. or --data.decimal=,"
        )
    return "." if pc.match_substring(cells, ".").true_count else None


def parse_numbers(cells: pa.Array, decimal: str) -> NDArray[np.float64]:
    """Each cell's number: NaN where it is missing, and infinite where it is no number that fits a float32."""
    numbers = np.empty(len(cells))
    digits = pc.ascii_is_decimal(cells).fill_null(False)  # counts are common, and need no pattern
    numbers[np.asarray(digits)] = cells.filter(digits).cast(pa.float64())
    if digits.false_count:
        numbers[~np.asarray(digits)] = _plain(cells.filter(pc.invert(digits)), decimal).cast(pa.float64())
    numbers[np.abs(numbers) > np.finfo(np.float32).max] = np.inf
    return numbers


def _plain(cells: pa.Array, decimal: str) -> pa.Array:
    cells = _tidy(cells)
    cells = pc.if_else(pc.equal(cells, "true"), "1", pc.if_else(pc.equal(cells, "false"), "0", cells))
    valid = pc.match_substring_regex(cells, _pattern(decimal))
    plain = pc.replace_substring_regex(cells, f"[{_GROUP_MARKS[decimal]}]", "")
    otherwise = pc.if_else(pc.is_in(cells, _MISSING), "nan", "inf")
    return pc.if_else(valid, pc.replace_substring(plain, decimal, "."), otherwise)
