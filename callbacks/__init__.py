"""Callbacks that compile a run and check it, under ``rec_sharded`` or Lightning's own strategies."""

from lightning_rec.callbacks.baseline_comparison import BaselineComparison
from lightning_rec.callbacks.compile_model import CompileModel
from lightning_rec.callbacks.compile_optimizer_step import CompileOptimizerStep

__all__ = ["BaselineComparison", "CompileModel", "CompileOptimizerStep"]
