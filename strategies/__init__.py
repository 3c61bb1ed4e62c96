"""The Lightning strategy that shards, fuses and pipelines embedding tables."""

from lightning_rec.strategies.checkpoints.consolidation import consolidate
from lightning_rec.strategies.checkpoints.torchrec.exporting import to_torchrec
from lightning_rec.strategies.strategy import RecShardedStrategy

__all__ = ["RecShardedStrategy", "consolidate", "to_torchrec"]
