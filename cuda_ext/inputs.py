"""Checks on the tensors whose addresses go to a kernel, where a wrong one would corrupt memory."""

import torch
from torch import Tensor

from lightning_rec.cuda_ext.geometry import MAX_IDS


def address(tensor: Tensor | None, role: str, dtype: torch.dtype, device: torch.device, size: int = -1) -> int:
    """Where a contiguous tensor starts, or 0 for none. It must have ``size`` elements, if given."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype or tensor.device != device or not tensor.is_contiguous():
        raise ValueError(
            f"Expected contiguous {dtype} {role} on {device}, but got {tensor.dtype} on {tensor.device} "
            f"with strides {tensor.stride()}."
        )
    if size >= 0 and tensor.numel() != size:
        raise ValueError(f"Expected {size} elements in the {role}, but got {tensor.numel()}.")
    return tensor.data_ptr()


def lookup_addresses(
    ids: Tensor, offsets: Tensor, weights: Tensor | None, device: torch.device
) -> tuple[int, int, int]:
    return (
        address(ids, "ids", torch.int64, device),
        address(offsets, "offsets", torch.int64, device),
        address(weights, "weights", torch.float32, device, ids.numel()),
    )


def batch_size(offsets: Tensor, features: int) -> int:
    batch, rest = divmod(offsets.numel() - 1, features)
    if rest or batch < 0:
        raise ValueError(f"Expected {features} x batch + 1 offsets, but got {offsets.numel()}.")
    return batch


def check_count(count: int) -> None:
    if count > MAX_IDS:
        raise ValueError(
            f"One call of the CUDA kernels takes at most {MAX_IDS} ids and as many bags, but got {count}. "
            "Use smaller batches, or accumulate fewer of them."
        )
