"""Applies an encoding to numbers and hashes. Rows from a file and rows from a request both end here."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from lightning_rec.data.encoding import Encoding
from lightning_rec.data.hashing import Hashes


class Batch(NamedTuple):
    """``dense`` is [rows, numeric columns].

    ``labels`` holds 0.0 and 1.0, and is None when predicting. It is [rows], or [rows, labels] if there are several.
    """

    dense: Tensor
    sparse: KeyedJaggedTensor
    labels: Tensor | None


class WeightedBatch(NamedTuple):
    """A batch of data that names a column of weights or of groups. The one that is not named is None."""

    dense: Tensor
    sparse: KeyedJaggedTensor
    labels: Tensor
    weights: Tensor | None
    groups: Tensor | None


def dense_features(encoding: Encoding, squashed: NDArray[np.float32]) -> Tensor:
    """Scale ``squashed``, which is [rows, numeric columns]. A missing one is NaN, and counts as the mean."""
    mean, deviation = encoding.scales
    dense = (squashed - mean) / deviation
    dense[np.isnan(dense)] = 0
    return torch.from_numpy(dense)


def sparse_features(
    encoding: Encoding, hashes: Hashes, bag_lengths: NDArray[np.int32], bags: Sequence[Hashes]
) -> KeyedJaggedTensor:
    """``hashes`` and ``bag_lengths`` are [columns, rows]. ``bags`` has the hashes of each multi-valued column."""
    singles, size = hashes.shape
    rows = encoding.moduli
    ids = [hashes.ravel(), *bags]
    if not encoding.raw_ids:
        # NumPy vectorises division by a constant, but not the remainder.
        ids = [(hashes - hashes // rows[:singles] * rows[:singles]).ravel()]
        ids += [bag % table_rows for bag, table_rows in zip(bags, rows[singles:], strict=True)]
    lengths = np.ones((len(rows), size), np.int32)
    lengths[singles:] = bag_lengths
    return KeyedJaggedTensor(
        encoding.sparse_keys,
        torch.from_numpy(np.concatenate(ids, dtype=np.int64, casting="unsafe")),
        lengths=torch.from_numpy(lengths.ravel()),
        stride=size,
        length_per_key=[size] * singles + [len(bag) for bag in bags],
    )
