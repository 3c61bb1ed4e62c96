"""Routes the lookups of a model's modules to the dispatcher, and makes plain modules of them again."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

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
from lightning_rec.strategies.tables.table import ShardedTable, direct_use_error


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
    for collection in found.collections:
        set_collection_device(collection, dispatcher.ranks.device)
        modules.detach(collection)
        if collection in adapters:
            modules.attach(collection, adapters[collection], dispatcher)
    for table in found.tables:
        if table.module in adapters:
            modules.attach(table.module, adapters[table.module], dispatcher, table)
            _guard(table)


def release(table: ShardedTable) -> None:
    modules.detach(table.module)
    if table.ranks is not None:
        table.parameter.grad = None
        table.parameter.grad_dtype = table.parameter.dtype
        table.parameter._backward_hooks = None
    # Dropped, so that the old storage does not outlive a move of the parameter.
    table.ranks, table.local.weight = None, torch.empty(0)


@contextmanager
def held(tables: Sequence[ShardedTable]) -> Iterator[None]:
    """Inside this block, ``model.to()`` passes these tables by."""
    for table in tables:
        vars(table.module)["_apply"] = partial(_unchanged, table.module)
    try:
        yield
    finally:
        for table in tables:
            del vars(table.module)["_apply"]


def _unchanged(module: nn.Module, *args: object, **kwargs: object) -> nn.Module:
    return module


def _guard(table: ShardedTable) -> None:
    """Let the parameter take its recorded gradient, and no other."""

    def refuse(grad: Tensor | None) -> None:
        if grad is not None:
            raise direct_use_error(table.name)

    parameter, trainable = table.parameter, table.parameter.requires_grad
    parameter.grad = None
    parameter.grad_dtype = torch.float32
    if table.replicated and not parameter._backward_hooks:
        parameter.requires_grad_().register_hook(refuse)
        parameter.requires_grad_(trainable)
