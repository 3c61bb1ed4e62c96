"""Sharded, fused and pipelined embedding tables for Lightning. Importing this registers ``"rec_sharded"``.

It loads neither Lightning nor torch, so that a process pays only for the parts that it uses.
"""

from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from lightning_rec._compat.nvml import load_stub_if_no_driver


def _rec_sharded(**options: Any) -> Any:
    from lightning_rec.strategies import RecShardedStrategy

    return RecShardedStrategy(**options)


def _register(strategies: ModuleType) -> None:
    strategies.StrategyRegistry.register(
        "rec_sharded", _rec_sharded, description="Sharded, fused and pipelined embedding tables", override=True
    )


def _remember_meta_initializers(_: ModuleType) -> None:
    from lightning_rec._compat import meta_init

    meta_init.install()


load_stub_if_no_driver()
register_post_import_hook(_remember_meta_initializers, "torch")
# Lightning is two copies of one code, each with its own registry. A hook runs at once if its module is loaded.
register_post_import_hook(_register, "lightning.pytorch.strategies")
register_post_import_hook(_register, "pytorch_lightning.strategies")
