"""Batches for TorchRec models: from a file with ``TabularData``, or from any dataset with ``collate``."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_rec.data.errors import DataError

if TYPE_CHECKING:
    from lightning_rec.data.module import TabularData
    from lightning_rec.data.samples import collate

__all__ = ["DataError", "TabularData", "collate"]

# Imported on first use, so that a server which only encodes rows loads no Lightning.
_MODULES = {"TabularData": "module", "collate": "samples"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
