"""Sorts a lookup's ids on a CUDA stream of its own, while the dense layers run."""

from collections.abc import Sequence
from itertools import accumulate, chain
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rec._common.descriptors import Inputs, Tables
from lightning_rec.tbe.spec import Gradient, Lookup, Table

FEWEST_IDS_ASIDE = 2**17
"""For fewer ids, changing streams costs the host more time than the overlap saves the GPU."""


class _Sorted(NamedTuple):
    inputs: list[Tensor]
    stamp: list[tuple[int, int]]
    first_keys: dict[Table, int]
    tensors: Sequence[Tensor]
    aside: bool


class EarlySort:
    """Keeps the sort in ``Lookup.prepared``, for a norm and an update that cover this lookup alone."""

    def __init__(self, device: torch.device, launcher: ModuleType) -> None:
        self._device, self._launcher = device, launcher
        self._stream: torch.cuda.Stream | None = None
        self._is_forked = False
        # Steps that accumulate several lookups sort them together, which wastes the early sorts. So does a step
        # with several small lookups, for which one sort is quicker. A step is usually like the one before it.
        self._useful = self._used = self._was_single = True
        self._stepped = False

    def start(self, lookup: Lookup, tables: Tables) -> None:
        """Queue the sort behind the work that is on the current stream."""
        if self._stepped:
            self._useful, self._stepped = self._used, False
        is_large = lookup.ids.numel() >= FEWEST_IDS_ASIDE
        if not (self._useful and (is_large or self._was_single)):
            return
        layout, inputs = lookup.layout, _inputs(lookup)
        arguments = tables, layout.sources, [Inputs(lookup.ids, lookup.offsets, lookup.weights)]
        aside = lookup.ids.is_cuda and is_large
        tensors = self._sort_aside(inputs, *arguments) if aside else self._launcher.sort(*arguments)
        first_keys = accumulate([record.rows for record in tables.records], initial=0)
        lookup.prepared = _Sorted(
            inputs, _stamp(inputs), dict(zip(layout.tables, first_keys, strict=False)), tensors, aside
        )

    def split(self, gradients: Sequence[Gradient]) -> list[Lookup | None]:
        """For each gradient of an update, its only lookup if that was sorted early."""
        lookups = [gradient.lookups for gradient in gradients]
        self._used, self._stepped = 1 in map(len, lookups) or (self._stepped and self._used), True
        self._was_single = len(set(chain.from_iterable(lookups))) == 1
        return _sorted_lookups(gradients)

    def take(self, gradients: Sequence[Gradient]) -> tuple[Sequence[Tensor], tuple[int, ...]] | None:
        """The sort for these gradients and the first key of each table, or None if the launcher must sort."""
        lookup, *others = set(_sorted_lookups(gradients))
        ahead = lookup and lookup.prepared
        if others or lookup is None or not isinstance(ahead, _Sorted) or ahead.stamp != _stamp(_inputs(lookup)):
            return None
        if ahead.aside:
            self.join()
            for tensor in ahead.tensors:
                tensor.record_stream(torch.cuda.current_stream(self._device))
        return ahead.tensors, tuple([ahead.first_keys[gradient.table] for gradient in gradients])

    def join(self) -> None:
        """Put the current stream behind every sort. A graph must begin and end so."""
        if self._is_forked and self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        self._is_forked = False

    def _sort_aside(self, inputs: list[Tensor], *arguments: object) -> Sequence[Tensor]:
        if self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        self._is_forked = True
        for tensor in inputs:
            tensor.record_stream(self._stream)
        with self._stream:
            tensors: Sequence[Tensor] = self._launcher.sort(*arguments)
        return tensors


def _sorted_lookups(gradients: Sequence[Gradient]) -> list[Lookup | None]:
    only = [gradient.lookups[0] if gradient.lookups and not gradient.lookups[1:] else None for gradient in gradients]
    covered = {k: k.prepared.first_keys if k and isinstance(k.prepared, _Sorted) else () for k in set(only)}
    return [k if gradient.table in covered[k] else None for gradient, k in zip(gradients, only, strict=True)]


def _inputs(lookup: Lookup) -> list[Tensor]:
    return [tensor for tensor in (lookup.ids, lookup.offsets, lookup.weights) if tensor is not None]


def _stamp(inputs: list[Tensor]) -> list[tuple[int, int]]:
    """Changes when a tensor is replaced or written to. ``_Sorted.inputs`` keeps the identities unique."""
    return [(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in inputs]
