"""Reads and writes of rows, which gather no others."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_rec._common.ranks import digest
from lightning_rec.strategies.weights.collectives import NotOnAllRanks
from lightning_rec.strategies.weights.held import (
    HeldTensor,
    collectives_of,
    gather,
    is_private_write,
    needs_gradient,
    recomputed,
)
from lightning_rec.strategies.weights.values import fingerprint
from lightning_rec.strategies.weights.views import GatheredRows, call_on_gathered, write_rows


def _as_int(part: Any) -> Any:
    """torch takes these for integers, and gives a view."""
    is_scalar = type(part) is Tensor and not part.dim() and part.dtype in (torch.int32, torch.int64)
    return int(part) if is_scalar or isinstance(part, np.integer) else part


def _row_index(tensor: HeldTensor, index: Any) -> tuple[range | int | Tensor, tuple[Any, ...]] | None:
    """An index as the rows that it needs and the rest, if the rest does not choose among them."""
    rows, *rest = map(_as_int, index if isinstance(index, tuple) and index else (index,))
    is_plain = all(type(part) in (int, slice, type(None), type(Ellipsis)) for part in rest)
    if not is_plain or isinstance(rows, bool) or (isinstance(rows, list) and any(isinstance(r, list) for r in rows)):
        return None
    if isinstance(rows, int):
        return range(len(tensor))[rows], tuple(rest)
    if isinstance(rows, slice):
        span = range(len(tensor))[rows]
        return (span, tuple(rest)) if span.step == 1 else None
    if rows is None or rows is Ellipsis:
        return None
    rows = torch.as_tensor(rows, device=tensor.device)
    if rows.dtype == torch.bool:
        return (rows.nonzero().squeeze(1), tuple(rest)) if rows.shape == (len(tensor),) else None
    if rows.dtype not in (torch.int32, torch.int64):
        return None
    return rows.long().where(rows >= 0, rows + len(tensor)), tuple(rest)


def get_item(tensor: HeldTensor, index: Any) -> Any:
    rows, rest = _row_index(tensor, index) or (None, ())
    if rows is None or (needs_gradient(tensor) and not tensor.is_leaf):
        return NotImplemented
    if isinstance(rows, Tensor):
        return rows_by_id(tensor, rows)[(slice(None),) * rows.dim() + rest]
    span = range(rows, rows + 1) if isinstance(rows, int) else range(rows.start, max(rows.start, rows.stop))
    block = _span(tensor, span)
    index = (0 if isinstance(rows, int) else slice(None), *rest)
    return call_on_gathered(Tensor.__getitem__, (block, index), {}, [(block, GatheredRows(tensor, span.start, block))])


def _span(tensor: HeldTensor, span: range) -> Tensor:
    tensor.held.require_room(len(span), "A slice")
    if needs_gradient(tensor):
        return rows_by_id(tensor, torch.arange(span.start, span.stop, device=tensor.device))
    try:
        return collectives_of(tensor).rows(tensor.held, span.start, span.stop)
    except NotOnAllRanks as error:
        return recomputed(tensor, error)[span.start : span.stop]


def _require_rows(tensor: HeldTensor, ids: Tensor) -> None:
    if ids.numel() and not 0 <= ids.min() <= ids.max() < len(tensor):
        bad = int(ids.min() if ids.min() < 0 else ids.max())
        raise IndexError(f"Table '{tensor.held.table}' has {len(tensor)} rows, and so no row {bad}.")


def rows_by_id(tensor: HeldTensor, ids: Tensor, padding: int | None = None) -> Tensor:
    look_up = getattr(tensor.held.owner, "look_up", None)
    if look_up is not None and (tensor is getattr(tensor.held.owner, "parameter", None) or not needs_gradient(tensor)):
        with torch.set_grad_enabled(needs_gradient(tensor)):
            rows: Tensor = look_up(ids, padding)
            return rows
    if needs_gradient(tensor):
        return F.embedding(ids, gather(tensor, "embedding"), padding)
    _require_rows(tensor, ids)
    try:
        return collectives_of(tensor).take(tensor.held, ids.reshape(-1).long()).view(*ids.shape, tensor.shape[1])
    except NotOnAllRanks as error:
        return recomputed(tensor, error)[ids]


def set_item(tensor: HeldTensor, index: Any, value: Any) -> Any:
    rows, rest = _row_index(tensor, index) or (None, ())
    has_gradient = needs_gradient(tensor) or (
        isinstance(value, Tensor) and needs_gradient(value) and not tensor.held.owner
    )
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == tensor.shape
    if is_mask and not (isinstance(value, Tensor) and value.dim()):
        tensor.masked_fill_(index, value)
        return None
    if rows is None or has_gradient:
        return NotImplemented
    if isinstance(rows, range) and len(rows) == len(tensor) and not rest:
        tensor.copy_(value) if isinstance(value, Tensor) else tensor.fill_(value)
        return None
    empty = partial(torch.empty, dtype=tensor.dtype, device=tensor.device)
    with torch.no_grad():
        if isinstance(rows, Tensor):
            _require_rows(tensor, rows)
            block = rows_by_id(tensor, rows) if rest else empty(*rows.shape, tensor.shape[1])
            block[(slice(None),) * rows.dim() + rest] = value
            held = tensor.held
            if held.owner is None and is_private_write(tensor, digest(fingerprint(rows), fingerprint(block))):
                assert held.whole is not None
                held.whole[rows] = block
            else:
                collectives_of(tensor).put(held, rows.reshape(-1), block.reshape(-1, tensor.shape[1]))
            return None
        span = range(rows, rows + 1) if isinstance(rows, int) else range(rows.start, max(rows.start, rows.stop))
        block = _span(tensor, span) if rest else empty(len(span), tensor.shape[1])
        block[(0 if isinstance(rows, int) else slice(None), *rest)] = value
        write_rows(tensor, span.start, block)
    return None


def embedding(
    input: Tensor,
    weight: HeldTensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if max_norm is not None:
        _renormalize(weight, input, max_norm, norm_type)
    padding = None if padding_idx is None else padding_idx % len(weight)
    if not scale_grad_by_freq:
        return rows_by_id(weight, input, padding)
    ids, places = input.unique(return_inverse=True)
    return F.embedding(places, rows_by_id(weight, ids, padding), scale_grad_by_freq=True)


def embedding_bag(input: Tensor, weight: HeldTensor, **options: Any) -> Tensor:
    if (max_norm := options.pop("max_norm", None)) is not None:
        _renormalize(weight, input, max_norm, options["norm_type"])
    ids, places = input.unique(return_inverse=True)
    if (padding := options.pop("padding_idx", None)) is not None:
        places = places.masked_fill(input == padding % len(weight), len(ids))
    # One more row stands for the padding.
    rows = F.pad(rows_by_id(weight, ids), (0, 0, 0, 1))
    options.update(sparse=False, padding_idx=len(ids))
    return F.embedding_bag(places, rows, **options)


@torch.no_grad()
def _renormalize(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> None:
    ids = ids.unique()
    rows = weight[ids]
    torch.embedding_renorm_(rows, torch.arange(len(ids), device=ids.device), max_norm, norm_type)
    weight[ids] = rows
