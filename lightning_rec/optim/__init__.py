"""Optimizers for models with embedding tables. They work under any strategy, and without Lightning."""

from lightning_rec.optim.row_wise_adagrad import RowWiseAdagrad
from lightning_rec.optim.split import SplitOptimizer

__all__ = ["RowWiseAdagrad", "SplitOptimizer"]
