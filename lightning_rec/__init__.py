"""Sharded, fused and pipelined embedding tables for Lightning. Importing this registers ``"rec_sharded"``."""

from typing import Any

from lightning.pytorch.strategies import Strategy, StrategyRegistry

from lightning_rec._compat.environment import prepare


def _rec_sharded(**options: Any) -> Strategy:
    # Imported on first use, because TorchRec takes seconds to load.
    from lightning_rec.strategies import RecShardedStrategy

    return RecShardedStrategy(**options)


prepare()
StrategyRegistry.register(
    "rec_sharded", _rec_sharded, description="Sharded, fused and pipelined embedding tables", override=True
)
