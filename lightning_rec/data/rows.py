"""Encodes the raw rows of a request, as the file reader would. This imports no Lightning."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_rec.data.batches import Batch, dense_features, sparse_features
from lightning_rec.data.encoding import Encoding, squash
from lightning_rec.data.errors import DataError
from lightning_rec.data.hashing import canonical, hash_cells
from lightning_rec.data.numbers import parse_numbers
from lightning_rec.data.options import column_name

_Row = Mapping[str, Any]
_LISTS = (list, tuple, np.ndarray)


def encode_rows(encoding: Encoding, rows: Sequence[_Row]) -> Batch:
    """The batch that a file of these rows gives when it is scored, so with no labels.

    A row has a key for each column of the model, and may have the training file's others. A value is text, a number,
    or None if it is missing. That of a multi-valued column is a list, or text with the model's separator.
    """
    if isinstance(rows, Mapping | str) or not len(rows):
        raise DataError("Give a list of one or more rows, each a dict from the name of a column to its value.")
    columns = {*encoding.numeric, *encoding.table_rows}
    rows = [_by_column(encoding, columns, row, index) for index, row in enumerate(rows)]

    # All the columns are hashed in one call, since for a few rows the calls are the cost.
    texts = [_text(row[name], name, index) for name in encoding.categorical for index, row in enumerate(rows)]
    singles, sizes = len(texts), []
    for name in encoding.multi_valued:
        for index, row in enumerate(rows):
            bag = _bag(row[name], name, index, encoding.value_separator)
            texts += bag
            sizes.append(len(bag))
    cells = canonical(pa.array(texts, pa.string()))
    hashes = hash_cells(cells, encoding.raw_ids)

    filled = np.array([cell != "" for cell in cells[singles:].to_pylist()], np.bool_)
    owners = np.repeat(np.arange(len(sizes)), sizes)[filled]
    lengths = np.bincount(owners, minlength=len(sizes)).astype(np.int32).reshape(-1, len(rows))
    bags = np.split(hashes[singles:][filled], lengths.sum(axis=1).cumsum())[:-1]
    sparse = sparse_features(encoding, hashes[:singles].reshape(-1, len(rows)), lengths, bags)
    return Batch(dense_features(encoding, squash(_numbers(encoding, rows))), sparse, None)


def _by_column(encoding: Encoding, columns: set[str], row: _Row, index: int) -> _Row:
    if not isinstance(row, Mapping):
        raise DataError(f"Row {index} is a {type(row).__name__}. Give a dict from the name of a column to its value.")
    if row.keys() == columns:
        return row
    named = {column_name(str(key)): value for key, value in row.items()}
    if len(named) < len(row):
        raise DataError(f"Row {index} has keys that differ only in letter case or spaces: {list(row)}. Keep one.")
    missing, unknown = (
        sorted(columns - set(named)),
        sorted(set(named) - columns - {*encoding.labels, *encoding.left_out}),
    )
    if missing or unknown:
        faults = [f"lacks the keys {missing}"] * bool(missing) + [f"has the unknown keys {unknown}"] * bool(unknown)
        raise DataError(
            f"Row {index} {' and '.join(faults)}. The model's columns are {sorted(columns)}. "
            "Give each of them, with None for a missing value."
        )
    return named


def _text(value: Any, name: str, index: int) -> str:
    if value is None:
        return ""
    if isinstance(value, str | int | float | np.number | np.bool_):
        return str(value)
    raise DataError(f"{name!r} is a {type(value).__name__} in row {index}. Give one value: text, a number or None.")


def _bag(value: Any, name: str, index: int, separator: str) -> list[str]:
    if isinstance(value, _LISTS):
        return [_text(part, name, index) for part in value]
    return _text(value, name, index).split(separator)


def _numbers(encoding: Encoding, rows: Sequence[_Row]) -> NDArray[np.float32]:
    names = list(encoding.numeric)
    values = [row[name] for row in rows for name in names]
    numbers = np.full(len(values), np.inf, np.float32)
    texts = {}
    with np.errstate(over="ignore"):
        for place, value in enumerate(values):
            if value is None or isinstance(value, int | float | np.number):
                with suppress(OverflowError):
                    numbers[place] = np.nan if value is None else float(value)
            else:
                texts[place] = _text(value, names[place % len(names)], place // len(names))
    if texts:
        decimal = (encoding.reading or {}).get("decimal", ".")
        numbers[list(texts)] = parse_numbers(pa.array(texts.values(), pa.string()), decimal)
    # A column that is categorical too may hold any text.
    numbers[np.isinf(numbers) & np.array([name in encoding.categorical for name in names] * len(rows), bool)] = np.nan
    if (faulty := np.isinf(numbers)).any():
        index, column = divmod(place := int(faulty.argmax()), len(names))
        raise DataError(
            f"{names[column]!r} is {values[place]!r:.80} in row {index}, which is not a finite number. "
            "Give a number, or None if it is missing."
        )
    return numbers.reshape(len(rows), len(names))
