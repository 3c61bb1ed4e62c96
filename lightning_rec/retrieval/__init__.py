"""Trains against a whole catalogue, searches it, and judges the result: under any strategy, or with no Trainer."""

from lightning_rec.retrieval.loss import softmax_loss
from lightning_rec.retrieval.metrics import RankingMetrics
from lightning_rec.retrieval.nearest import top_k

__all__ = ["RankingMetrics", "softmax_loss", "top_k"]
