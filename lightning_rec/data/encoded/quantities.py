"""Tells which columns of whole numbers are quantities, from a sample of the training rows.

A column is given as its scaled numbers, with 0 for a missing one. ``labels`` is [labels, rows].
benchmarks/default_fit.py checks the constants.
"""

import math

import numpy as np
from numpy.typing import NDArray

_SIGNIFICANT = 3  # standard errors
_MOST_DRIFT = 0.5
_LEAST_VALUES, _LEAST_SMOOTHNESS, _MOST_LONE_ROWS = 12, 0.5, 0.25
_MOST_MEAN_EXCESS = 0.5
_PRIOR_ROWS = 50  # about how many rows an id needs for its term to be half learned

_Column = NDArray[np.float64]


def has_trend(column: _Column, labels: NDArray[np.bool_]) -> bool:
    """Whether the size of these numbers tells of a label, as that of an age does."""
    if len(np.unique(column)) <= 2 or _drifts(column):
        return False
    return max(abs(_correlation(column, label)) for label in labels) * math.sqrt(len(column)) > _SIGNIFICANT


def find_counts(columns: dict[str, _Column], labels: NDArray[np.bool_]) -> list[str]:
    """The columns that are spread as counts are, and whose values tell no more of a label than their size does."""
    excess = {name: _excess(column, labels) for name, column in columns.items() if _is_spread_as_counts(column)}
    excess = {name: score for name, score in excess.items() if score < _SIGNIFICANT}
    # Ids that are numbered by their frequency are spread so too. What each column tells may show only in them all.
    return list(excess) if sum(excess.values()) < _MOST_MEAN_EXCESS * len(excess) else []


def _correlation(first: NDArray[np.generic], second: NDArray[np.generic]) -> float:
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.nan_to_num(np.asarray(np.corrcoef(np.array([first, second], np.float64)))[0, 1]))


def _drifts(column: _Column) -> bool:
    """Times and serial numbers grow along the file. They are no quantities, since later rows lie outside of them."""
    return abs(_correlation(column, np.arange(len(column)))) >= _MOST_DRIFT


def _is_spread_as_counts(column: _Column) -> bool:
    """Whether values recur, each about as often as the next larger one."""
    _, rows = np.unique(column, return_counts=True)
    if len(rows) < _LEAST_VALUES or np.count_nonzero(rows == 1) > _MOST_LONE_ROWS * len(column):
        return False
    return _correlation(np.log(rows[1:]), np.log(rows[:-1])) > _LEAST_SMOOTHNESS and not _drifts(column)


def _excess(column: _Column, labels: NDArray[np.bool_]) -> float:
    """How far the rows of one value err alike around a cubic, in standard errors: a score test for a random effect."""
    curve = np.column_stack([np.vander(column, 4), column == 0])
    errors = labels.T - curve @ np.linalg.lstsq(curve, labels.T.astype(np.float64), rcond=None)[0]
    _, values, rows = np.unique(column, return_inverse=True, return_counts=True)
    weights, scores = 1 / (rows + _PRIOR_ROWS), []
    for error in errors.T:
        sums, squares, fourths = (np.bincount(values, power) for power in (error, error**2, (error**2) ** 2))
        variance = 2 * weights**2 @ (squares**2 - fourths)
        scores.append(float(weights @ (sums**2 - squares) / variance**0.5) if variance > 0 else 0.0)
    return max(scores)
