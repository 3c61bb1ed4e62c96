"""Splits embeddings into features, and joins their gradients again without a copy where it can."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


def split_columns(values: Tensor, widths: list[int]) -> Sequence[Tensor]:
    parts: Sequence[Tensor] = (
        values.split(widths, 1) if torch.compiler.is_compiling() else _Columns.apply(values, widths)
    )
    return parts


class _Columns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
        return tuple(values.split(widths, dim=1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return side_by_side(grads), None


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """``torch.cat(parts, dim=1)``, as a view where they already lie so, as the gradients of a ``cat`` do."""
    first = parts[0]
    storage, strides, start = first.untyped_storage(), first.stride(), first.storage_offset()
    *starts, end = accumulate((part.shape[1] for part in parts), initial=start)
    adjacent = all(
        part.untyped_storage() is storage and (part.stride(), part.storage_offset()) == (strides, expected)
        for part, expected in zip(parts, starts, strict=True)
    )
    # A gradient of this gradient would reach the first part alone.
    if adjacent and strides[1] == 1 and not first.requires_grad:
        return first.as_strided((len(first), end - start), strides)
    return torch.cat(list(parts), dim=1)
