"""Joins the small tensors of many requests, and sorts their bags by feature."""

from array import array
from itertools import accumulate

import torch
from torch import Tensor

from lightning_rec.inference.runtime import checks

fbgemm = torch.ops.fbgemm


def starts_of(sizes: list[int]) -> Tensor:
    """Where each of some pieces starts, and where the last ends."""
    return torch.frombuffer(array("q", list(accumulate(sizes, initial=0))), dtype=torch.int64)


def join(tensors: list[Tensor], dtype: torch.dtype, name: str) -> Tensor:
    """The tensors end to end, in memory of their own."""
    if len({tensor.dtype for tensor in tensors}) > 1:
        # torch.cat would promote them to a type that the other requests decide.
        tensors = [checks.converted(tensor, dtype, name) for tensor in tensors]
    return torch.cat(tensors).contiguous()


def by_feature(
    name: str, features: int, sample_starts: Tensor, id_starts: Tensor, lengths: Tensor, *per_id: Tensor
) -> list[Tensor]:
    """Reorder lengths, and the values of each id, from (request, feature, sample) to (feature, request, sample).

    Each request must hold at least one sample.
    """
    offsets = checks.checked_offsets(lengths, sample_starts * features, id_starts, name)
    requests = len(sample_starts) - 1
    if requests == 1:
        return [lengths.view(features, -1), *per_id]
    # A piece is what one request holds for one feature.
    if len(lengths) == requests * features:
        new_lengths, ids = lengths.view(requests, features).T.contiguous(), lengths.long()
    else:
        bags = sample_starts.diff().repeat_interleave(features)
        new_lengths = lengths.index_select(0, _transposed(bags.view(requests, features))).view(features, -1)
        ids = offsets.index_select(0, fbgemm.asynchronous_complete_cumsum(bags)).diff()
    order = _transposed(ids.view(requests, features))
    return [new_lengths, *(values.index_select(0, order) for values in per_id)]


def _transposed(sizes: Tensor) -> Tensor:
    """The order of elements that takes pieces of these sizes column by column instead of row by row."""
    old_starts = fbgemm.asynchronous_exclusive_cumsum(sizes.flatten()).view_as(sizes).T.flatten()
    sizes = sizes.T.flatten()
    shifts: Tensor = (old_starts - fbgemm.asynchronous_exclusive_cumsum(sizes)).repeat_interleave(sizes)
    return shifts.add_(torch.arange(len(shifts)))
