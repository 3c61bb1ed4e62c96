"""Tells TorchRec's objects without importing it, and reaches what it keeps in their private attributes."""

import sys

import torch
from torch import nn


def is_a(value: object, *names: str, module: str = "torchrec") -> bool:
    """``isinstance`` for classes of that module. While nobody has imported it, nothing can be one."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in names))


def set_collection_device(collection: nn.Module, device: torch.device) -> None:
    """A collection remembers the device that it was built on, which may be meta."""
    vars(collection)["_device"] = device
