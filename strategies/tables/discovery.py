"""Finds a model's embedding tables, and which of them can be taken over."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

from lightning_rec._common import tables as found_in
from lightning_rec._compat.torchrec import is_a
from lightning_rec.strategies.tables.table import ShardedTable

_SELF_MANAGED = {
    "torchrec.optim.fused": "FusedOptimizerModule",
    "torchrec.modules.mc_modules": "ManagedCollisionModule",
    "torchrec.distributed.types": "ShardedModule",
    "fbgemm_gpu.split_table_batched_embeddings_ops_training": "SplitTableBatchedEmbeddingBagsCodegen",
}
_STORAGE = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Selection:
    """The user's choice of tables. Names may hold shell-style wildcards."""

    include: Collection[str] | None = None
    exclude: Collection[str] = ()
    min_rows: int = 0


@dataclass
class Found:
    tables: list[ShardedTable]
    collections: dict[nn.Module, list[ShardedTable]]
    unfused: dict[ShardedTable, str]
    """The tables that stay ordinary parameters, each with the reason."""


def is_named(table: ShardedTable, pattern: str) -> bool:
    """A table answers to its name, and to its module's path, which tells namesakes apart."""
    names = (table.name, table.path.removesuffix(".weight"))
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def require_known(option: str, patterns: Collection[str], tables: list[ShardedTable]) -> None:
    for pattern in patterns:
        if not any(is_named(table, pattern) for table in tables):
            names = ", ".join(f"'{table.name}'" for table in tables) or "none"
            raise ValueError(f"`{option}` names '{pattern}', but the model has no such table. Its tables: {names}.")


def find_tables(model: nn.Module, selection: Selection, placed: dict[nn.Module, ShardedTable]) -> Found:
    """Describe every table. ``placed`` holds, by module, those that an earlier run left sharded."""
    _refuse_self_managed(model)
    described = found_in.find_tables(model)
    tables: dict[nn.Module, ShardedTable] = {t.module: placed.get(t.module) or _describe(t) for t in described}
    collections = [module for module in model.modules() if found_in.is_collection(module)]
    found = Found(list(tables.values()), {c: [tables[m] for _, m in found_in.members(c)] for c in collections}, {})
    require_known("include", selection.include or (), found.tables)
    require_known("exclude", selection.exclude, found.tables)
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    for table in found.tables:
        tied = owners[id(table.parameter)] > 1
        reason = _not_selected(table, selection) or _not_fusable(table, tied)
        if reason:
            found.unfused[table] = reason
    return found


def _refuse_self_managed(model: nn.Module) -> None:
    """These keep state outside autograd and the optimizer, which would drift apart from rank to rank."""
    for path, module in model.named_modules():
        if any(is_a(module, name, module=home) for home, name in _SELF_MANAGED.items()):
            raise TypeError(
                f"'{path}' is a {type(module).__name__}, which rec_sharded cannot keep equal to unsharded training. "
                "Use a plain EmbeddingBagCollection or EmbeddingCollection, with ids hashed into range, and leave "
                "sharding and fusing to the strategy."
            )


def _describe(found: found_in.FoundTable) -> ShardedTable:
    _, path, module, config = found
    dtype = module.weight.dtype
    if config is None:
        return ShardedTable(path, f"{path}.weight", module, nn.init.normal_, dtype)
    if config.data_type.name not in _STORAGE:
        raise ValueError(
            f"Table '{config.name}' has data_type {config.data_type.name}, which cannot be trained. "
            "Use FP32, FP16 or BF16, and quantize the table when you export it."
        )
    if config.data_type.name != "FP32":  # TorchRec's modules hold BF16 tables as fp16.
        dtype = _STORAGE[config.data_type.name]
    return ShardedTable(config.name, f"{path}.weight", module, config.init_fn, dtype)


def _not_selected(table: ShardedTable, selection: Selection) -> str | None:
    if any(is_named(table, pattern) for pattern in selection.exclude):
        return "excluded"
    if selection.include is not None and not any(is_named(table, pattern) for pattern in selection.include):
        return "not included"
    return "under min_rows" if table.rows < selection.min_rows else None


def _not_fusable(table: ShardedTable, tied: bool) -> str | None:
    module = table.module
    own_forward = any("forward" in vars(cls) for cls in _user_classes(type(module))) or "forward" in vars(module)
    obstacles = {
        "weight tied to another layer": tied,
        "weight is not a plain parameter": not isinstance(table.parameter, nn.Parameter),
        "subclass with its own forward": own_forward,
        "hooks on the weight": table.ranks is None and bool(table.parameter._backward_hooks),
        "max_norm": module.max_norm is not None,
        "scale_grad_by_freq": module.scale_grad_by_freq,
        "max pooling": getattr(module, "mode", None) == "max",
        f"{table.dtype} storage": table.dtype not in _STORAGE.values(),
        "empty table": table.rows * table.width == 0,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _user_classes(cls: type) -> Iterator[type]:
    return (c for c in cls.__mro__ if not c.__module__.startswith(("torch.nn.", "lightning_rec.strategies.")))
