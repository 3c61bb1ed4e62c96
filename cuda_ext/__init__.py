"""Launches the CUDA kernels, which are compiled on first use. Importing this does not touch the GPU."""

from lightning_rec.cuda_ext.dense import step_dense
from lightning_rec.cuda_ext.gradients import squared_norms, update
from lightning_rec.cuda_ext.lookup import forward
from lightning_rec.cuda_ext.sorting import sort
from lightning_rec.cuda_ext.sweeping import sweep

__all__ = ["forward", "sort", "squared_norms", "step_dense", "sweep", "update"]
