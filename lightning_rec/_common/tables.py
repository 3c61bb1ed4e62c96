"""Finds a model's embedding tables."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from lightning_rec._compat.torchrec import is_a

TableModule = nn.Embedding | nn.EmbeddingBag


class FoundTable(NamedTuple):
    name: str
    """The one in its config if it is in a collection, and otherwise its path."""
    path: str
    """Of its module in the model."""
    module: TableModule
    config: Any
    """TorchRec's, or None for a table that is in no collection."""


def is_collection(module: nn.Module) -> bool:
    return is_a(module, "EmbeddingBagCollection", "EmbeddingCollection")


def members(collection: Any) -> Iterator[tuple[Any, TableModule]]:
    """The config and the module of each table in one of TorchRec's collections."""
    if is_a(collection, "EmbeddingBagCollection"):
        return ((config, collection.embedding_bags[config.name]) for config in collection.embedding_bag_configs())
    return ((config, collection.embeddings[config.name]) for config in collection.embedding_configs())


def find_tables(model: nn.Module) -> list[FoundTable]:
    """Every table once, in the order of the model's modules."""
    configs = {table: config for m in model.modules() if is_collection(m) for config, table in members(m)}
    return [
        FoundTable(configs[module].name if module in configs else path, path, module, configs.get(module))
        for path, module in model.named_modules()
        if isinstance(module, TableModule)
    ]
