"""Routes the lookups of a model's modules to the dispatcher, and makes plain modules of them again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor, nn

from lightning_rec._compat.torchrec import set_collection_device
from lightning_rec.strategies.lookup import modules
from lightning_rec.strategies.lookup.adapters import CollectionAdapter, EmbeddingAdapter, EmbeddingBagAdapter
from lightning_rec.strategies.lookup.dispatcher import Dispatcher
from lightning_rec.strategies.tables.discovery import Found
from lightning_rec.strategies.tables.table import ShardedTable, direct_use_error


def attach(model: nn.Module, found: Found, dispatcher: Dispatcher) -> None:
    paths = {module: path for path, module in model.named_modules()}
    in_collections = {table for tables in found.collections.values() for table in tables}
    for collection, tables in found.collections.items():
        set_collection_device(collection, dispatcher.ranks.device)
        modules.detach(collection)
        if not all(table in found.unfused for table in tables):
            collection_adapter = CollectionAdapter(paths[collection], collection, tables)
            dispatcher.lookups(collection_adapter.spec)
            modules.attach(collection, collection_adapter, dispatcher)
    for table in found.tables:
        if table in found.unfused:
            continue
        module = table.module
        adapter = EmbeddingBagAdapter(table, module) if isinstance(module, nn.EmbeddingBag) else EmbeddingAdapter(table)
        if table not in in_collections:
            dispatcher.lookups(adapter.spec)
        modules.attach(module, adapter, dispatcher, table)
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

    def refuse(grad: Tensor) -> NoReturn:
        raise direct_use_error(table.name)

    parameter, trainable = table.parameter, table.parameter.requires_grad
    parameter.grad = None
    parameter.grad_dtype = torch.float32
    if table.replicated and not parameter._backward_hooks:
        parameter.requires_grad_().register_hook(refuse)
        parameter.requires_grad_(trainable)
