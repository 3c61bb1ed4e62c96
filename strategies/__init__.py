"""The Lightning strategy that shards, fuses and pipelines embedding tables."""

from lightning_rec._compat.environment import require_matched_set

require_matched_set()

from lightning_rec.strategies.checkpoints.consolidation import consolidate  # noqa: E402
from lightning_rec.strategies.strategy import RecShardedStrategy  # noqa: E402

__all__ = ["RecShardedStrategy", "consolidate"]
