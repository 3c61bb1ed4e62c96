"""The jagged ops that TorchRec calls on CUDA tensors, for a GPU that FBGEMM has no kernels for.

They are plain torch ops that need no host sync where the caller gives the output's size, as TorchRec does.
Each has the arguments of FBGEMM's op of the same name. Positions are clamped, so that lengths which do not
fit the ids reach the lookup's own check, where a device-side assertion would end the process.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_rec._compat.fbgemm import missing_cuda_kernels

_Permuted = tuple[Tensor, Tensor, Tensor | None]
_NEEDS_FBGEMM = "on a GPU need FBGEMM's CUDA kernels. Use fbgemm-gpu, on a GPU from sm_80 to sm_103."


def register() -> None:
    """Give FBGEMM's ops these CUDA kernels, if it has been imported and has none of its own for the current GPU."""
    if sys.modules.get("fbgemm_gpu") and missing_cuda_kernels(torch.device("cuda")):
        _library()


def asynchronous_complete_cumsum(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(-1, dtype=lengths.dtype), (1, 0))


def invert_permute(permute: Tensor) -> Tensor:
    places = torch.arange(len(permute), dtype=permute.dtype, device=permute.device)
    return torch.empty_like(permute).scatter_(0, permute.long(), places)


def segment_sum_csr(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    totals = asynchronous_complete_cumsum(values.double() if values.is_floating_point() else values)
    return totals[csr_seg * batch_size].diff().to(values.dtype)


def expand_into_jagged_permute(
    permute: Tensor, input_offset: Tensor, output_offset: Tensor, output_size: int
) -> Tensor:
    return _sources(input_offset[permute], output_offset, output_size).to(permute.dtype)


def permute_1D_sparse_data(
    permute: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None = None, size: int | None = None
) -> _Permuted:
    lengths = lengths.reshape(-1)
    permuted = lengths[permute]
    starts = asynchronous_complete_cumsum(lengths.long())[permute]
    offsets = asynchronous_complete_cumsum(permuted.long())
    sources = _sources(starts, offsets, int(offsets[-1]) if size is None else size).clamp_(0, len(values) - 1)
    return permuted, values[sources], None if weights is None else weights[sources]


def permute_2D_sparse_data(
    permute: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None = None, size: int | None = None
) -> _Permuted:
    _, values, weights = permute_1D_sparse_data(permute, lengths.sum(1), values, weights, size)
    return lengths[permute], values, weights


def permute_2D_sparse_data_input1D(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    stride: int,
    weights: Tensor | None = None,
    size: int | None = None,
) -> _Permuted:
    lengths, values, weights = permute_2D_sparse_data(permute, lengths.view(-1, stride), values, weights, size)
    return lengths.view(-1), values, weights


def keyed_jagged_index_select_dim1(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None = None,
    size: int | None = None,
) -> list[Tensor]:
    bags = torch.arange(0, len(lengths), batch_size, device=indices.device)[:, None] + indices
    lengths, values, weights = permute_1D_sparse_data(bags.view(-1), lengths, values, weights, size)
    return [values, lengths] if weights is None else [values, lengths, weights]


def block_bucketize_sparse_features(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    batch_size_per_feature: Tensor | None = None,
    max_B: int = -1,
    block_bucketize_pos: list[Tensor] | None = None,
    keep_orig_idx: bool = False,
    total_num_blocks: Tensor | None = None,
    keep_orig_idx_per_feature: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    if block_bucketize_pos is not None or total_num_blocks is not None:
        raise NotImplementedError(f"Uneven row-wise shards {_NEEDS_FBGEMM}")
    bag_count = len(lengths)
    offsets = asynchronous_complete_cumsum(lengths.long())
    places = torch.arange(len(indices), device=indices.device)
    bags = _segments(offsets, places)
    if batch_size_per_feature is None:
        features = bags // max(1, bag_count // len(block_sizes))
    else:
        features = _segments(asynchronous_complete_cumsum(batch_size_per_feature.long()), bags)

    # Like FBGEMM, deal the ids beyond the last block out in turn.
    ids, blocks = indices.long(), block_sizes.long()[features]
    inside = (ids >= 0) & (ids < blocks * my_size)
    blocks = blocks.clamp_(min=1)
    shards = torch.where(inside, ids // blocks, ids % my_size)
    local_ids = torch.where(inside, ids % blocks, ids // my_size)
    if keep_orig_idx_per_feature is not None:
        local_ids = torch.where(keep_orig_idx_per_feature[features], ids, local_ids)
    elif keep_orig_idx:
        local_ids = ids

    order = shards.to(torch.int16 if my_size < 2**15 else torch.int32).argsort(stable=True)
    ones = lengths.new_ones(len(ids))
    return (
        lengths.new_zeros(my_size * bag_count).index_add_(0, shards * bag_count + bags, ones),
        local_ids[order].to(indices.dtype),
        None if weights is None else weights[order],
        (places - offsets[bags])[order].to(indices.dtype) if bucketize_pos else None,
        invert_permute(order).to(indices.dtype) if sequence else None,
    )


def permute_pooled_embs_auto_grad(
    pooled: Tensor, offsets: Tensor, permute: Tensor, permuted_offsets: Tensor, inverse: Tensor
) -> Tensor:
    return pooled.index_select(1, _sources(offsets[permute], permuted_offsets, pooled.shape[1]))


def kt_regroup_arguments(like: Tensor, keys: list[list[str]], lengths: list[list[int]], groups: list[list[str]]) -> Any:
    # The plan stays on the host, where permute_multi_embedding reads it.
    return torch.ops.fbgemm.kt_regroup_arguments(torch.empty(0, device="cpu"), keys, lengths, groups)


def permute_multi_embedding(
    pooled: list[Tensor], permutes: Tensor, in_shapes: Tensor, out_shapes: Tensor, out_lengths: list[int]
) -> list[Tensor]:
    groups: list[list[Tensor]] = [[] for _ in out_lengths]
    for source, group, start, _, width, _ in permutes.tolist():
        groups[group].append(pooled[source][:, start : start + width])
    return [torch.cat(group, dim=1) for group in groups]


def regroup_keyed_tensor(
    pooled: list[Tensor], keys: list[list[str]], lengths: list[list[int]], groups: list[list[str]]
) -> list[Tensor]:
    return permute_multi_embedding(pooled, *kt_regroup_arguments(pooled[0], keys, lengths, groups))


def jagged_to_padded_dense_forward(
    values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding_value: float = 0.0
) -> Tensor:
    places = _padded_places(offsets, max_lengths[0], len(values))
    return torch.cat([values, values.new_full((1, *values.shape[1:]), padding_value)])[places]


def jagged_to_padded_dense_backward(grad: Tensor, offsets: list[Tensor], size: int) -> Tensor:
    places = _padded_places(offsets, grad.shape[1], size)
    return grad.new_zeros(size + 1, *grad.shape[2:]).index_put_((places,), grad)[:size]


def _padded_places(offsets: list[Tensor], length: int, padding: int) -> Tensor:
    if len(offsets) != 1:
        raise NotImplementedError(f"Nested jagged tensors {_NEEDS_FBGEMM}")
    places = offsets[0][:-1, None] + torch.arange(length, device=offsets[0].device)
    return places.where(places < offsets[0][1:, None], padding).clamp_(0, padding)


def _segments(offsets: Tensor, places: Tensor) -> Tensor:
    """The segment that holds each place."""
    return torch.searchsorted(offsets[1:-1].long(), places, right=True)


def _sources(starts: Tensor, offsets: Tensor, size: int) -> Tensor:
    """Where each output element comes from, if the segment at ``offsets[i]`` is a copy from ``starts[i]``."""
    places = torch.arange(size, device=starts.device)
    return places + (starts - offsets[:-1])[_segments(offsets, places)]


_PLAIN: tuple[Callable[..., object], ...] = (
    asynchronous_complete_cumsum,
    block_bucketize_sparse_features,
    expand_into_jagged_permute,
    invert_permute,
    jagged_to_padded_dense_backward,
    jagged_to_padded_dense_forward,
    keyed_jagged_index_select_dim1,
    kt_regroup_arguments,
    permute_1D_sparse_data,
    permute_2D_sparse_data,
    permute_2D_sparse_data_input1D,
    segment_sum_csr,
)
# Autograd sees through these, so they also stand in for FBGEMM's own backward.
_DIFFERENTIABLE: dict[str, Callable[..., object]] = {
    "permute_multi_embedding": permute_multi_embedding,
    "permute_pooled_embs_auto_grad": permute_pooled_embs_auto_grad,
    "permute_pooled_embs_auto_grad_split": permute_pooled_embs_auto_grad,
    "regroup_keyed_tensor": regroup_keyed_tensor,
}


@cache
def _library() -> torch.library.Library:
    # The registrations last as long as this object.
    library = torch.library.Library("fbgemm", "IMPL")
    for function in _PLAIN:
        library.impl(function.__name__, function, "CUDA")
    for name, function in _DIFFERENTIABLE.items():
        library.impl(name, function, "CUDA")
        library.impl(name, function, "AutogradCUDA")
    return library
