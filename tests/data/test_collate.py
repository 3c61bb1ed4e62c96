from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_rec.data import collate

SAMPLES = [
    {"user": 3, "seen": [5, 6], "stars": [0.5, 2], "age": 0.25},
    {"user": np.int32(4), "seen": None, "stars": [], "age": 0.5},
    {"user": torch.tensor(2**60 + 1), "seen": torch.tensor([7]), "stars": np.array([3.0]), "age": 1.0},
]


def parts(sparse):
    return sparse.keys(), sparse.values().tolist(), sparse.lengths().tolist(), sparse.weights().tolist()


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("workers", [0, 1])
def test_features_and_weights_become_one_jagged_tensor(workers):
    collate_fn = partial(collate, features=["user", "seen"], weights={"seen": "stars"})
    [batch] = DataLoader(SAMPLES, 3, collate_fn=collate_fn, num_workers=workers, pin_memory=True, timeout=60 * workers)
    assert list(batch) == ["age", "sparse"]
    assert batch["age"].tolist() == [0.25, 0.5, 1.0]
    assert parts(batch["sparse"]) == (
        ["user", "seen"],
        [3, 4, 2**60 + 1, 5, 6, 7],
        [1, 1, 1, 2, 0, 1],
        [1, 1, 1, 0.5, 2, 3],
    )
    assert batch["sparse"].values().is_pinned() == torch.cuda.is_available()


def test_a_dict_of_features_alone_is_replaced_in_its_place():
    dense, sparse, labels = collate([(torch.ones(2), {"seen": []}, n) for n in range(3)], ["seen"])
    assert (dense.shape, labels.tolist()) == ((3, 2), [0, 1, 2])
    assert sparse.values().dtype == torch.int64
    assert (sparse.lengths().tolist(), sparse.weights_or_none()) == ([0, 0, 0], None)


@pytest.mark.parametrize(
    ("sample", "weights", "error", "message"),
    [
        ({"a": 1.5, "b": 1}, None, TypeError, "'a' has the id 1.5"),
        ({"a": "x", "b": 1}, None, TypeError, "'a' has the id 'x'"),
        ({"a": [[1]], "b": 1}, None, ValueError, "flat sequence"),
        ({"a": 1}, None, KeyError, "no 'b'"),
        ({"c": 1}, None, KeyError, "any of the features"),
        ({"a": [1, 2], "b": 1, "w": [1.0]}, {"a": "w"}, ValueError, "2 ids in a sample, but 'w' has 1"),
        ({"a": 1, "b": 1, "w": 1.0}, {"w": "a"}, ValueError, "maps a feature to a key"),
        ({"a": 1, "b": 1, "sparse": 1}, None, ValueError, "Rename that key"),
    ],
)
def test_a_bad_sample_is_named(sample, weights, error, message):
    with pytest.raises(error, match=message):
        collate([sample], ["a", "b"], weights)
