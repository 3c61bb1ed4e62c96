"""Sorts a lookup's ids on a CUDA stream of its own, while the dense layers run."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, cast

import torch
from torch import Tensor

from lightning_rec.tbe import ops
from lightning_rec.tbe.spec import Gradient, Lookup, Table

_UNPOOLED = 2
FEWEST_IDS_ASIDE = 2**17
"""For fewer ids, changing streams costs the host more time than the overlap saves the GPU."""


class _Sorted(NamedTuple):
    inputs: list[Tensor]
    stamp: list[tuple[int, int]]
    first_keys: dict[Table, int]
    tensors: Sequence[Tensor]
    aside: bool


class EarlySort:
    """Keeps the sort in ``Lookup.prepared``, for an update that covers this lookup alone."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        # Steps that accumulate several lookups sort them together, which wastes the early sorts. A step is
        # usually like the one before it.
        self._useful = self._used = True
        self._stepped = False

    def start(self, lookup: Lookup) -> None:
        """Queue the sort behind the work that is on the current stream."""
        if self._stepped:
            self._useful, self._stepped = self._used, False
        if not self._useful:
            return
        layout, inputs = lookup.layout, _inputs(lookup)
        rows = [table.weight.shape[0] for table in layout.tables]
        sources: list[int] = []
        for table, mean in zip(layout.feature_tables, layout.means, strict=True):
            sources += (0, table, int(mean) if layout.pooled else _UNPOOLED, 0)
        arguments = rows, sources, [lookup.ids], [lookup.offsets], [lookup.weights]
        aside = lookup.ids.is_cuda and lookup.ids.numel() >= FEWEST_IDS_ASIDE
        tensors = self._sort_aside(inputs, *arguments) if aside else ops.sort(*arguments)
        first_keys = dict(zip(layout.tables, accumulate(rows, initial=0), strict=False))
        lookup.prepared = _Sorted(inputs, _stamp(inputs), first_keys, tensors, aside)

    def split(self, gradients: Sequence[Gradient]) -> list[Lookup | None]:
        """For each gradient of an update, its only lookup if that was sorted early."""
        alone = any(len(gradient.lookups) == 1 for gradient in gradients)
        self._used, self._stepped = alone or (self._stepped and self._used), True
        return [_sorted_lookup(gradient) for gradient in gradients]

    def arguments(self, gradients: Sequence[Gradient]) -> tuple[object, ...]:
        """The trailing arguments of a gradient op, or none if it must sort for itself."""
        lookup, *others = set(map(_sorted_lookup, gradients))
        if others or lookup is None:
            return ()
        ahead = cast(_Sorted, lookup.prepared)
        if ahead.stamp != _stamp(_inputs(lookup)):
            return ()
        if ahead.aside:
            self._join(ahead.tensors)
        return *ahead.tensors, [ahead.first_keys[gradient.table] for gradient in gradients]

    def _sort_aside(self, inputs: list[Tensor], *arguments: object) -> Sequence[Tensor]:
        if self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        for tensor in inputs:
            tensor.record_stream(self._stream)
        with self._stream:
            tensors: Sequence[Tensor] = ops.sort(*arguments)
        return tensors

    def _join(self, tensors: Sequence[Tensor]) -> None:
        assert self._stream is not None
        current = torch.cuda.current_stream(self._device)
        current.wait_stream(self._stream)
        for tensor in tensors:
            tensor.record_stream(current)


def _sorted_lookup(gradient: Gradient) -> Lookup | None:
    ahead = gradient.lookups[0].prepared if len(gradient.lookups) == 1 else None
    return gradient.lookups[0] if isinstance(ahead, _Sorted) and gradient.table in ahead.first_keys else None


def _inputs(lookup: Lookup) -> list[Tensor]:
    return [tensor for tensor in (lookup.ids, lookup.offsets, lookup.weights) if tensor is not None]


def _stamp(inputs: list[Tensor]) -> list[tuple[int, int]]:
    """Changes when a tensor is replaced or written to. ``_Sorted.inputs`` keeps the identities unique."""
    return [(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in inputs]
