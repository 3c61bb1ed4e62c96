"""Copies a batch to a GPU without blocking, and takes the sizes that lookups need from the host's copy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_rec._common.trees import Path
from lightning_rec.strategies.pipeline.batch_parts import leaves
from lightning_rec.strategies.tables.jagged_ids import note_bounds

Bounds = dict[Path, list[int] | None]
"""For each KeyedJaggedTensor of a batch: where each key's ids start, and the last one's end."""


class _Copies(TorchFunctionMode):
    """Lightning passes ``non_blocking`` to bare tensors alone, and not to an object's ``to``."""

    def __init__(self, unblocks: bool) -> None:
        super().__init__()
        self._unblocks = unblocks
        self.sources: dict[int, tuple[Tensor, Tensor, int]] = {}
        """By its identity: each copy, its source, and the copy's version when it was made."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.to or not args[0].is_cpu:
            return func(*args, **kwargs or {})
        unblocks = self._unblocks and not any(isinstance(arg, bool) for arg in args)
        copy = func(*args, **(kwargs or {}) | ({"non_blocking": True} if unblocks else {}))
        self.sources[id(copy)] = copy, args[0], copy._version
        return copy


class Transfer:
    """Adding up lengths takes the host some time, so it starts only once a lookup has had to wait for them."""

    def __init__(self) -> None:
        self._are_sizes_wanted = False

    def run(self, to_device: Callable[[], Any], unblocks: bool) -> tuple[Any, Bounds]:
        with _Copies(unblocks) as copies:
            batch = to_device()
        bounds: Bounds = {}
        for path, leaf in leaves(batch):
            if not isinstance(leaf, Tensor):
                copy, source, version = copies.sources.get(id(_sizes_of(leaf)), (None, None, None))
                is_known = self._are_sizes_wanted and copy is not None and copy._version == version
                bounds[path] = _bounds(leaf, source) if is_known and source is not None else None
        return batch, bounds

    def note(self, batch: Any, bounds: Bounds) -> None:
        """Leave the sizes with the batch that the step will get."""
        for path, leaf in leaves(batch) if bounds else ():
            if path in bounds:
                note_bounds(_sizes_of(leaf), partial(self._ask, bounds[path]))

    def _ask(self, bounds: list[int] | None) -> list[int] | None:
        self._are_sizes_wanted = True
        return bounds


def _sizes_of(features: Any) -> Tensor:
    lengths: Tensor | None = features.lengths_or_none()
    return features.offsets() if lengths is None else lengths


def _bounds(features: Any, on_host: Tensor) -> list[int] | None:
    """None for lengths that do not fit, which the lookup then reports."""
    keys, lengths = len(features.keys()), on_host.diff() if features.lengths_or_none() is None else on_host
    if not keys or not lengths.numel() or lengths.numel() % keys or lengths.min() < 0:
        return None
    bounds = [0, *lengths.reshape(keys, -1).sum(1, dtype=torch.int64).cumsum(0).tolist()]
    return bounds if bounds[-1] == features.values().numel() else None
