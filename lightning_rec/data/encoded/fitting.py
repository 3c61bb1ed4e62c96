"""Fits an encoding to the rows that train."""

import numpy as np

from lightning_rec.data.encoded.records import EncodedRows
from lightning_rec.data.encoding import Encoding, squash
from lightning_rec.data.errors import DataError
from lightning_rec.data.options import Roles

_ROWS_PER_VALUE = 16  # about 6% of the values then share a row
_MIN_TABLE_ROWS = 4096
_SAMPLE_RUNS, _SAMPLE_RUN_ROWS = 128, 1024
_NEGATIVE_POSITIVE = [("false", "true"), ("f", "t"), ("no", "yes"), ("n", "y"), ("negative", "positive")]


def infer_encoding(
    store: EncodedRows, roles: Roles, training_rows: int, positive: str | None, max_table_rows: int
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
