"""Batches for TorchRec models: from a file with ``TabularData``, or from any dataset with ``collate``."""

from lightning_rec.data.errors import DataError
from lightning_rec.data.module import TabularData
from lightning_rec.data.samples import collate

__all__ = ["DataError", "TabularData", "collate"]
