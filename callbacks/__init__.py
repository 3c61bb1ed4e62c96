"""Callbacks that compile a run, capture it and check it, under ``rec_sharded`` or Lightning's own strategies."""

from lightning_rec.callbacks.baseline_comparison import BaselineComparison
from lightning_rec.callbacks.capture_step import CaptureStep
from lightning_rec.callbacks.compile_model import CompileModel
from lightning_rec.callbacks.compile_optimizer_step import CompileOptimizerStep

__all__ = ["BaselineComparison", "CaptureStep", "CompileModel", "CompileOptimizerStep"]
