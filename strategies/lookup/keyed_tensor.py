"""The result of a pooled collection, which spares backward a copy of all embeddings."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torchrec import KeyedTensor


def keyed_tensor(keys: list[str], widths: list[int], values: Tensor) -> KeyedTensor:
    """Many models, TorchRec's DLRM among them, take ``to_dict()`` and concatenate the features again."""
    result = KeyedTensor(keys, widths, values)
    if values.requires_grad:
        # Not in a subclass, which torch's pytrees would take for a leaf.
        result.to_dict = partial(_to_dict, keys, widths, values)
    return result


def _to_dict(keys: list[str], widths: list[int], values: Tensor) -> dict[str, Tensor]:
    parts = values.split(widths, dim=1) if torch.compiler.is_compiling() else _Columns.apply(values, widths)
    return dict(zip(keys, parts, strict=True))


class _Columns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
        return tuple(values.split(widths, dim=1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _side_by_side(grads), None


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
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
