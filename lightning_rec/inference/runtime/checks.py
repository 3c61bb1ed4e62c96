"""Nodes that refuse a bad request before a kernel reads past a buffer. Each returns the tensor it checked."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_rec.inference.format.graph import dtype_name
from lightning_rec.tbe.faults import bad_id_message


def require_type(values: Sequence[object], expected: type, name: str) -> None:
    for found in set(map(type, values)):
        if not issubclass(found, expected):
            raise TypeError(f"'{name}' is a {found.__name__}, but must be a {expected.__name__}.")


def converted(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """``tensor`` on the CPU as ``dtype``, unless an integer type cannot hold a value, or a float overflows."""
    if tensor.dtype == dtype:
        return tensor.cpu()
    if tensor.is_complex() or (tensor.is_floating_point() and not dtype.is_floating_point):
        raise TypeError(f"'{name}' is {dtype_name(tensor.dtype)}, but the model takes {dtype_name(dtype)}.")
    result = tensor.to("cpu", dtype)
    if dtype.is_floating_point:
        fits = torch.equal(result.isinf(), tensor.isinf().cpu())
    else:
        fits = torch.equal(result.to(tensor), tensor)
    if not fits:
        raise ValueError(f"'{name}' has values that do not fit {dtype_name(dtype)}, which the model takes.")
    return result


def checked_offsets(lengths: Tensor, bag_starts: Tensor, id_starts: Tensor, name: str) -> Tensor:
    """The offsets of all bags, if each request's lengths add up to its own number of ids.

    Checking the total alone would let two malformed requests hand ids to those between them.
    """
    offsets: Tensor = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths.long())
    total = int(id_starts[-1])
    if not (_within(lengths, total + 1) and torch.equal(offsets[bag_starts], id_starts)):
        raise bad_bags(name, lengths, total)
    return offsets


def checked_lengths(lengths: Tensor, ids: Tensor, name: str) -> Tensor:
    if not _within(lengths, ids.numel() + 1) or int(lengths.sum()) != ids.numel():
        raise bad_bags(name, lengths, ids.numel())
    return lengths


def bad_bags(name: str, lengths: Tensor, total: int) -> ValueError:
    negative = bool((lengths < 0).any())
    cause = "one has a negative length" if negative else f"they hold {int(lengths.sum())} ids"
    return ValueError(
        f"The bags of '{name}' do not fit its {total} ids: {cause}. Lengths must add up to the number of "
        "ids, and offsets must start at 0, never fall and never pass that number."
    )


def checked_weights(weights: Tensor, ids: Tensor, name: str) -> Tensor:
    if weights.shape != ids.shape:
        raise ValueError(f"'{name}' has {ids.numel()} ids but {weights.numel()} weights. Give one per id.")
    return weights


def checked_ids(
    ids: Tensor, lengths: Tensor | None, features: Sequence[str], tables: Sequence[str], rows: Sequence[int]
) -> Tensor:
    """``ids``, if each is a row of its feature's table. ``lengths`` is needed for several features only."""
    if _within(ids, min(rows)):
        return ids
    flat = ids.flatten()
    counts = ids.new_tensor([len(flat)]) if lengths is None else lengths.sum(dim=1)
    bad = (flat < 0) | (flat >= torch.tensor(rows, device=ids.device).repeat_interleave(counts))
    if not bad.any():
        return ids
    position = bad.nonzero()[0, 0]
    index = int((counts.cumsum(0) <= position).sum())
    raise IndexError(bad_id_message(features[index], int(flat[position]), tables[index], rows[index]))


def _within(values: Tensor, stop: int) -> bool:
    if not values.numel():
        return True
    low, high = values.aminmax()
    return int(low) >= 0 and int(high) < stop
