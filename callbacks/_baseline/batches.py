"""Checks that each batch comes out of the strategy's pipeline as it went in."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_rec._common import trees
from lightning_rec.callbacks._baseline.copying import copy_of
from lightning_rec.strategies.pipeline.training_loops import Transferred, is_new_training_batch

_DEEPEST = 6


class LoadedBatches:
    def __init__(self, trainer: Trainer, wanted: Callable[[], bool]) -> None:
        """``wanted`` says whether a batch that is loaded now may get to a step that is compared."""
        self._trainer, self._wanted = trainer, wanted
        self._waiting: deque[Any] = deque()
        self.missed: list[Any] = []
        """Copies of the batches that should have come in place of the present one."""

    def transfer(self, to_device: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Goes around ``batch_to_device``, which a batch passes as it is loaded, and again before any hook sees it."""
        fresh, moved = is_new_training_batch(self._trainer, batch), to_device(batch, *args, **kwargs)
        if fresh and moved is not None:
            self._waiting.append(copy_of(moved) if self._wanted() else None)
        elif isinstance(batch, Transferred) and moved is not None and self._waiting:
            alike = (place for place, loaded in enumerate(self._waiting) if loaded is None or _same(loaded, moved))
            place = next(alike, None)
            taken = [self._waiting.popleft() for _ in range((place or 0) + 1)]
            self.missed = taken[:place]
        return moved

    def clear(self) -> None:
        """Forget what was fetched ahead in an epoch that was cut short."""
        self._waiting.clear()


def _same(loaded: Any, batch: Any) -> bool:
    # Only what both hold, since a jagged tensor works out its offsets or its lengths when it is asked for them.
    expected, actual = _arrays(loaded), _arrays(batch)
    return all(_equal(expected[path], actual[path]) for path in expected.keys() & actual.keys())


def _arrays(batch: Any) -> dict[trees.Path, Any]:
    def children(value: Any) -> Mapping[Any, Any] | None:
        return None if isinstance(value, Tensor) else trees.children(value) or getattr(value, "__dict__", None)

    leaves = trees.leaves(batch, children, deepest=_DEEPEST)
    return {path: leaf for path, leaf in leaves if _is_plain(leaf)}


def _is_plain(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return leaf.layout == torch.strided and not leaf.is_nested
    return isinstance(leaf, np.ndarray) and leaf.dtype != object


def _equal(first: Any, second: Any) -> bool:
    return first.shape == second.shape and bool(((first == second) | ((first != first) & (second != second))).all())
