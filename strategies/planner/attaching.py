"""Routes the lookups of a model's modules to the dispatcher, and makes plain modules of them again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rec._compat.torchrec import set_collection_device
from lightning_rec.strategies.lookup import modules
from lightning_rec.strategies.lookup.adapters import (
    EmbeddingAdapter,
    EmbeddingBagAdapter,
    ModuleAdapter,
)
from lightning_rec.strategies.lookup.dispatcher import Dispatcher
from lightning_rec.strategies.tables.discovery import Found
from lightning_rec.strategies.tables.table import ShardedTable


def adapters_of(model: nn.Module, found: Found) -> dict[nn.Module, ModuleAdapter]:
    """For each module that makes fused lookups. Collections come before their tables."""
    paths = {module: path for path, module in model.named_modules()}
    adapters: dict[nn.Module, ModuleAdapter] = {}
    for collection, tables in found.collections.items():
        from lightning_rec.strategies.lookup.collections import CollectionAdapter

        if not all(table in found.unfused for table in tables):
            adapters[collection] = CollectionAdapter(paths[collection], collection, tables, found.unfused)
    for table in found.tables:
        if table not in found.unfused:
            module = table.module
            adapters[module] = (
                EmbeddingBagAdapter(table, module) if isinstance(module, nn.EmbeddingBag) else EmbeddingAdapter(table)
            )
    return adapters


def build_lookups(adapters: Mapping[nn.Module, ModuleAdapter], found: Found, dispatcher: Dispatcher) -> None:
    """Those of collections, and of tables outside them. A table's first lookup decides which backend holds it."""
    members = {table.module for tables in found.collections.values() for table in tables}
    for module, adapter in adapters.items():
        if module not in members:
            dispatcher.plan(adapter.spec)


def attach(adapters: Mapping[nn.Module, ModuleAdapter], found: Found, dispatcher: Dispatcher) -> None:
    for adapter in adapters.values():
        adapter.defers_checks = dispatcher.kernels.defers_checks
    for collection in found.collections:
        set_collection_device(collection, dispatcher.ranks.device)
        modules.detach(collection)
        if collection in adapters:
            modules.attach(collection, adapters[collection], dispatcher)
    for table in found.tables:
        if table.module in adapters:
            modules.attach(table.module, adapters[table.module], dispatcher, table)
            table.is_movable = dispatcher.kernels.owner(table.local) is dispatcher.kernels.native
            table.look_up = partial(dispatcher.rows, table)
            table.defer_sum = partial(dispatcher.gradients.defer_sum, table)
            table.parameter.grad, table.parameter.grad_dtype = None, None


def release(table: ShardedTable) -> None:
    modules.detach(table.module)
    if table.ranks is not None:
        table.parameter.grad = None
        table.parameter.grad_dtype = table.parameter.dtype
    # Dropped, so that the old storage does not outlive a move of the parameter.
    table.ranks, table.local.weight, table.look_up, table.defer_sum = None, torch.empty(0), None, None


@contextmanager
def held(model: nn.Module, stays: Callable[[Tensor], bool]) -> Iterator[None]:
    """Inside this block, ``model.to()`` passes by the parameters and buffers that are to stay."""
    homes: list[dict[str, Any]] = [home for m in model.modules() for home in (m._parameters, m._buffers)]
    hidden = [(home, name, t) for home in homes for name, t in home.items() if t is not None and stays(t)]
    for home, name, _ in hidden:
        home[name] = None
    try:
        yield
    finally:
        for home, name, tensor in hidden:
            home[name] = tensor
