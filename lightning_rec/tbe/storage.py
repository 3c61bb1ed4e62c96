"""Memory for weights and optimizer state."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_rec.tbe import host


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return host.empty(shape, dtype) if device.type == "cpu" else torch.empty(shape, dtype=dtype, device=device)
