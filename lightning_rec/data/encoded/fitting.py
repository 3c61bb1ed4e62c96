"""Fits an encoding to the rows that train, and says what it assumed about each column."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lightning_rec.data.encoded.quantities import find_counts, has_trend
from lightning_rec.data.encoded.split import Selection
from lightning_rec.data.encoding import Encoding
from lightning_rec.data.errors import DataError
from lightning_rec.data.options import Dialect, Roles

_ROWS_PER_VALUE, _MOST_ROWS_PER_VALUE = 16, 64  # about 6% of the values then share a row, or 1.5%
_MIN_TABLE_ROWS = 4096
_SAMPLE_BLOCKS = 128
_PIECES, _COUNT_PIECES = 16, 4
_NEGATIVE_POSITIVE = [("false", "true"), ("f", "t"), ("no", "yes"), ("n", "y"), ("negative", "positive")]


@dataclass(frozen=True)
class TableSizes:
    """``TabularData`` documents the fields."""

    max_table_rows: int
    table_budget: int

    def rows(self, distinct: dict[str, int]) -> dict[str, int]:
        per_value = min(max(self.table_budget // sum(distinct.values()), _ROWS_PER_VALUE), _MOST_ROWS_PER_VALUE)
        return {name: min(max(per_value * n, _MIN_TABLE_ROWS), self.max_table_rows) for name, n in distinct.items()}


def fit_encoding(rows: Selection, roles: Roles, dialect: Dialect, positive: str | None, sizes: TableSizes) -> Encoding:
    """Size the tables for the values in the files, and scale the numbers by a sample of the training rows."""
    contents = rows.encoded.contents
    sample = rows.sample(_SAMPLE_BLOCKS)
    classes = _classes(contents.labels, positive)
    labels = np.stack(
        [sample["labels"][:, n] == [*contents.labels[name]].index(classes[name][1]) for n, name in enumerate(classes)]
    )
    weights = sample["weight"][:, 0].astype(np.float64) if roles.weight else np.ones(len(sample))
    if not weights.any():
        raise DataError(f"The weights in column {roles.weight!r} are all 0. Give another --data.weight.")
    mean_weight = float(weights.mean())

    scales, scaled = {}, {}
    for name, column in zip(contents.numeric, sample["numbers"].astype(np.float64).T, strict=True):
        known = column[~np.isnan(column)]
        varies = len(known) and known.min() < known.max()
        mean, deviation = float(known.mean()) if len(known) else 0.0, float(known.std()) if varies else 1.0
        scales[name], scaled[name] = [mean, deviation], np.nan_to_num((column - mean) / deviation)
    reals = set(contents.fractions) & set(contents.numeric) - set(contents.texts)
    whole = {name: column for name, column in scaled.items() if name not in {*roles.numeric, *reals, *contents.texts}}
    counts = find_counts(whole, labels)
    chosen = {*roles.numeric, *reals, *counts, *(name for name, column in whole.items() if has_trend(column, labels))}
    numeric = {name: scale for name, scale in scales.items() if name in chosen}

    # A column with no values at all, such as a trailing separator makes, needs no table.
    distinct = {name: count for name, count in contents.distinct.items() if count and name not in reals}
    if not distinct:
        raise DataError(
            "No column is left to embed. At least one with values must be categorical or multi-valued: name one in "
            "--data.categorical, or take it out of --data.numeric or --data.ignored."
        )
    tables = sizes.rows(distinct)
    label, *more = classes
    return Encoding(
        label,
        classes[label],
        numeric,
        {name: tables[name] for name in contents.categorical if name in tables},
        {name: tables[name] for name in contents.multi_valued if name in tables},
        roles.value_separator,
        more_labels=[[name, *classes[name]] for name in more],
        knots={name: _knots(scaled[name], _COUNT_PIECES if name in counts else _PIECES) for name in numeric},
        counts=counts,
        positive_rates=((labels @ weights / mean_weight + 0.5) / (len(sample) + 1)).tolist(),
        mean_weight=mean_weight,
        training_rows=len(rows),
        distinct_values=sum(distinct.values()),
        reading=dialect.given() | ({"decimal": contents.decimal} if contents.decimal else {}),
        raw_ids=roles.wide,
        left_out=sorted({*roles.named, *contents.distinct, *contents.unfit} - {*classes, *numeric, *tables}),
    )


def _knots(scaled: NDArray[np.float64], pieces: int) -> list[float]:
    """Quantiles, for which a value that fills the column, as 0 often does, counts as half a piece."""
    values, counts = np.unique(scaled.round(4), return_counts=True)
    shares = np.minimum(counts, len(scaled) / pieces / 2).cumsum()
    return [float(knot) for knot in np.unique(values[np.searchsorted(shares, np.linspace(0, shares[-1], pieces + 1))])]


def _classes(labels: dict[str, dict[str, int]], positive: str | None) -> dict[str, list[str]]:
    chosen = None if positive is None else positive.strip().casefold()
    if chosen is not None and not any(chosen in counts for counts in labels.values()):
        held = ", and ".join(f"label column {name!r} holds {sorted(counts)}" for name, counts in labels.items())
        raise DataError(f"--data.positive is {positive!r}, but {held}.")
    return {name: _negative_positive(name, counts, chosen) for name, counts in labels.items()}


def _negative_positive(label: str, counts: dict[str, int], positive: str | None) -> list[str]:
    values = sorted(counts)
    if len(values) < 2:
        raise DataError(f"The label is not binary: column {label!r} holds {values[0]!r} in every row.")
    if positive in values:
        return sorted(values, key=lambda value: value == positive)
    if tuple(values) in _NEGATIVE_POSITIVE:
        return values
    try:
        return sorted(values, key=float)
    except ValueError:
        # The event that a ranker predicts is nearly always the rarer one.
        return sorted(values, key=lambda value: -counts[value])
