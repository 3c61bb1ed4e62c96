"""Builds ``KeyedJaggedTensor`` batches from the samples of any dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

_SPARSE = "sparse"


def collate(samples: Sequence[Any], features: Sequence[str], weights: Mapping[str, str] | None = None) -> Any:
    """Collate as ``default_collate`` does, but gather the sparse features in one ``KeyedJaggedTensor``.

    Give it to a ``DataLoader`` as ``collate_fn=functools.partial(collate, features=[...])``.

    A sample is a dict that holds the features, or tuples and dicts with such a dict inside. A dict with
    nothing else in it becomes the ``KeyedJaggedTensor``; any other gains it under the key ``"sparse"``.

    Args:
        samples: The samples of one batch.
        features: The keys that hold ids. Each has an id, a sequence of ids, or None for an empty bag.
        weights: For each weighted feature, the key that holds a weight for each of its ids. The ids of the
            other features then weigh 1.
    """
    weights = weights or {}
    if isinstance(features, str) or not features or len(set(features)) < len(features):
        raise ValueError(f"features must be a list of distinct names, and is {features!r}.")
    if strangers := [name for name in weights if name not in features]:
        raise ValueError(f"weights names {strangers}, which features does not. It maps a feature to a key.")
    if not _holds(samples[0], features):
        raise KeyError(f"No dict in the sample holds any of the features {list(features)}.")
    return _collate(samples, features, weights)


def _holds(sample: Any, features: Sequence[str]) -> bool:
    if isinstance(sample, Mapping):
        return any(name in sample for name in features) or _holds(list(sample.values()), features)
    return isinstance(sample, tuple | list) and any(_holds(part, features) for part in sample)


def _collate(samples: Sequence[Any], features: Sequence[str], weights: Mapping[str, str]) -> Any:
    first = samples[0]
    if not _holds(first, features):
        return default_collate(list(samples))
    if not isinstance(first, Mapping):
        parts = [_collate(part, features, weights) for part in zip(*samples, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    if not any(name in first for name in features):
        return {key: _collate([sample[key] for sample in samples], features, weights) for key in first}

    sparse = _jagged(samples, features, weights)
    others = [key for key in first if key not in (*features, *weights.values())]
    if _SPARSE in others:
        raise ValueError(f"The sample has a key {_SPARSE!r}, which is where its features go. Rename that key.")
    rest = {key: default_collate([sample[key] for sample in samples]) for key in others}
    return {**rest, _SPARSE: sparse} if rest else sparse


def _bags(samples: Sequence[Mapping[str, Any]], key: str) -> list[NDArray[Any]]:
    bags = []
    for sample in samples:
        if key not in sample:
            raise KeyError(f"A sample has no {key!r}, only {list(sample)}. Give None or [] for an empty bag.")
        bag = np.asarray(() if sample[key] is None else sample[key])
        if bag.ndim > 1:
            raise ValueError(f"{key!r} has shape {bag.shape} in a sample. It must be one value or a flat sequence.")
        bags.append(bag.reshape(-1))
    return bags


def _jagged(
    samples: Sequence[Mapping[str, Any]], features: Sequence[str], weights: Mapping[str, str]
) -> KeyedJaggedTensor:
    ids, scales = [], []
    for feature in features:
        bags = _bags(samples, feature)
        for bag in bags:
            if len(bag) and bag.dtype.kind not in "iu":
                raise TypeError(
                    f"Feature {feature!r} has the id {bag.tolist()[0]!r}, but ids must be integers. "
                    "Map or hash its values to rows of the table."
                )
        ids += bags
        if feature in weights:
            for bag, scale in zip(bags, _bags(samples, weights[feature]), strict=True):
                if len(scale) != len(bag):
                    raise ValueError(
                        f"Feature {feature!r} has {len(bag)} ids in a sample, but {weights[feature]!r} has "
                        f"{len(scale)} weights. Give one weight for each id."
                    )
                scales.append(scale)
        elif weights:
            scales.append(np.ones(sum(map(len, bags))))
    return KeyedJaggedTensor(
        list(features),
        # "unsafe" only for the empty bags, which NumPy takes for floats.
        torch.from_numpy(np.concatenate(ids, dtype=np.int64, casting="unsafe")),
        weights=torch.from_numpy(np.concatenate(scales, dtype=np.float32)) if weights else None,
        lengths=torch.tensor([len(bag) for bag in ids], dtype=torch.int32),
    )
