"""The CUDA kernels of the table-batched ops, compiled on first use. Importing this does not touch the GPU."""

from lightning_rec.cuda_ext.gradients import squared_norms, update
from lightning_rec.cuda_ext.lookup import forward
from lightning_rec.cuda_ext.sorting import sort
from lightning_rec.cuda_ext.sweeping import sweep

__all__ = ["forward", "sort", "squared_norms", "sweep", "update"]
