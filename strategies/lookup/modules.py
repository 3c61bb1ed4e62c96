"""Shards a module in place, by giving it a subclass of its own class, as ``fully_shard`` does.

The module stays the same object, so its attributes, hooks, aliases and state-dict keys all stay too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_rec._common.peers import Served
from lightning_rec.retrieval.access import HasAccess, TableAccess
from lightning_rec.strategies.lookup.adapters import ModuleAdapter
from lightning_rec.strategies.lookup.dispatcher import Dispatcher
from lightning_rec.strategies.lookup.scoring import FusedAccess
from lightning_rec.strategies.tables.table import ShardedTable


@dataclass
class Attachment:
    plain_class: type[nn.Module]
    adapter: ModuleAdapter
    dispatcher: Dispatcher
    table: ShardedTable | None = None


class ShardedModule(nn.Module):
    _rec: Attachment

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy or a pickle is of the plain module."""
        state = {name: value for name, value in vars(self).items() if name not in ("_rec", "_compiled_call_impl")}
        return object.__new__, (self._rec.plain_class,), state


class _ShardedTableModule(ShardedModule, Served, HasAccess):
    def table_access(self) -> TableAccess:
        table, dispatcher = self._rec.table, self._rec.dispatcher
        assert table is not None
        if not table.fits_kernels():
            return TableAccess(table.module)
        return FusedAccess(table, dispatcher.scorer, dispatcher.kernels.defers_checks)

    def has_peers(self) -> bool:
        return self._rec.dispatcher.ranks.size > 1

    def gather_with_peers(self, value: Any, then: str | None) -> Any:
        assert self._rec.table is not None
        return self._rec.dispatcher.scorer.ask("agreement", self._rec.table, value, then=then)

    # A lookup's sizes change with every batch, so compiling it would mean compiling at every step.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _look_up(self, plain: Callable[..., Tensor], *args: Any) -> Tensor:
        table, dispatcher = self._rec.table, self._rec.dispatcher
        assert table is not None
        # Otherwise torch's own function gets the weight, whatever that is by now.
        result: Tensor = dispatcher.call(self._rec.adapter, *args) if table.fits_kernels() else plain(self, *args)
        return result

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A move to where the table is leaves it, and its recorded gradient, alone."""
        weight = self._parameters.get("weight")
        probe = None if weight is None else torch.empty(0, dtype=weight.dtype, device=weight.device)
        return self if probe is not None and fn(probe) is probe else super()._apply(fn, recurse)  # type: ignore[no-untyped-call]


class ShardedEmbedding(_ShardedTableModule, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        rows: Tensor = self._look_up(nn.Embedding.forward, input)
        return rows


class ShardedEmbeddingBag(_ShardedTableModule, nn.EmbeddingBag):
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        pooled: Tensor = self._look_up(nn.EmbeddingBag.forward, input, offsets, per_sample_weights)
        return pooled


SHARDED_CLASSES: dict[type, type[nn.Module]] = {nn.Embedding: ShardedEmbedding, nn.EmbeddingBag: ShardedEmbeddingBag}


@cache
def _sharded_class(plain: type) -> type[nn.Module]:
    if plain in SHARDED_CLASSES:
        return SHARDED_CLASSES[plain]
    # The user's subclass goes first, so that its `super().forward()` reaches ours.
    ours = next(sharded for base, sharded in SHARDED_CLASSES.items() if issubclass(plain, base))
    return type(f"Sharded{plain.__name__}", (plain, ours), {"__module__": __name__})


def attachment_of(module: nn.Module) -> Attachment | None:
    return module._rec if isinstance(module, ShardedModule) else None


def attach(
    module: nn.Module, adapter: ModuleAdapter, dispatcher: Dispatcher, table: ShardedTable | None = None
) -> None:
    detach(module)
    plain: type = type(module)
    vars(module)["_rec"] = Attachment(plain, adapter, dispatcher, table)
    module.__class__ = _sharded_class(plain)


def detach(module: nn.Module) -> None:
    if isinstance(module, ShardedModule):
        plain = vars(module).pop("_rec").plain_class
        if type(module) is _sharded_class(plain):
            module.__class__ = plain
        else:  # torch has put a subclass of its own on top, for a parametrization.
            type(module).__bases__ = (plain,)
