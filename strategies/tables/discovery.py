"""Finds a model's embedding tables, and which of them can be taken over."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

from lightning_rec._common import tables as found_in
from lightning_rec._compat.torchrec import is_a
from lightning_rec.nn.dynamic import DynamicTable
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


def names_of(table: ShardedTable) -> tuple[str, str]:
    """A table answers to its name, and to its module's path, which tells namesakes apart."""
    return table.name, table.path.removesuffix(".weight")


def is_named(table: ShardedTable, pattern: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names_of(table))


def named(tables: Sequence[ShardedTable], one: str, several: str) -> str:
    """The start of a sentence about these tables, up to the verb."""
    names = ", ".join(f"'{table.name}'" for table in tables)
    return f"Table {names} {one}" if len(tables) == 1 else f"Tables {names} {several}"


def require_known(option: str, patterns: Collection[str], tables: list[ShardedTable]) -> None:
    exact = {table.name for table in tables}
    if unknown := [p for p in patterns if p not in exact and not any(is_named(table, p) for table in tables)]:
        given, names = ", ".join(map(repr, unknown)), ", ".join(f"'{table.name}'" for table in tables) or "none"
        raise ValueError(f"`{option}` names {given}, but the model has no such table. Its tables: {names}.")


def find_tables(model: nn.Module, selection: Selection, placed: dict[nn.Module, ShardedTable]) -> Found:
    """Describe every table. ``placed`` holds, by module, those that an earlier run left sharded."""
    _refuse_self_managed(model)
    described = found_in.find_tables(model)
    _refuse_untrainable(described)
    # A plain module that is tied to an earlier one reads that table's weight, as any other layer may.
    weights = [table.module._parameters.get("weight", table) for table in described]
    first = {id(weight): table for weight, table in reversed(list(zip(weights, described, strict=True)))}
    described = [t for t, weight in zip(described, weights, strict=True) if t.config or first[id(weight)] is t]
    tables: dict[nn.Module, ShardedTable] = {t.module: placed.get(t.module) or _describe(t) for t in described}
    collections = [module for module in model.modules() if found_in.is_collection(module)]
    found = Found(list(tables.values()), {c: [tables[m] for _, m in found_in.members(c)] for c in collections}, {})
    require_known("include", selection.include or (), found.tables)
    require_known("exclude", selection.exclude, found.tables)
    modules = Counter(id(table.parameter) for table in found.tables)
    memories = Counter(map(_memory, (*model.parameters(), *model.buffers())))
    for table in found.tables:
        shared = modules[id(table.parameter)] > 1 or memories[_memory(table.parameter)] > 1
        if reason := _not_selected(table, selection) or _not_fusable(table, shared):
            found.unfused[table] = reason
    return found


def _memory(tensor: torch.Tensor) -> int:
    has_some = tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
    return (tensor.untyped_storage().data_ptr() if has_some else 0) or -id(tensor)


def _refuse_self_managed(model: nn.Module) -> None:
    """These keep state outside autograd and the optimizer, which would drift apart from rank to rank."""
    found = [
        f"'{path}' is a {type(module).__name__}"
        for path, module in model.named_modules()
        if any(is_a(module, name, module=home) for home, name in _SELF_MANAGED.items())
    ]
    if found:
        raise TypeError(
            f"{' and '.join(found)}, which rec_sharded cannot keep equal to unsharded training. Use a plain "
            "EmbeddingBagCollection or EmbeddingCollection, with ids hashed into range, and leave sharding and fusing "
            "to the strategy."
        )


def _refuse_untrainable(tables: Sequence[found_in.FoundTable]) -> None:
    types = {table.name: table.config.data_type.name for table in tables if table.config}
    if found := [f"'{name}' has data_type {kind}" for name, kind in types.items() if kind not in _STORAGE]:
        raise ValueError(
            f"Table {' and '.join(found)}, which cannot be trained. Use FP32, FP16 or BF16, and quantize at export."
        )


def _describe(found: found_in.FoundTable) -> ShardedTable:
    _, path, module, config = found
    dtype = module.weight.dtype
    if config is None:
        initializer = nn.init.zeros_ if isinstance(module, DynamicTable) else nn.init.normal_
        return ShardedTable(path, f"{path}.weight", module, initializer, dtype)
    if config.data_type.name != "FP32":  # TorchRec's modules hold BF16 tables as fp16.
        dtype = _STORAGE[config.data_type.name]
    table = ShardedTable(config.name, f"{path}.weight", module, config.init_fn, dtype)
    table.features = list(config.feature_names) or table.features
    return table


def _not_selected(table: ShardedTable, selection: Selection) -> str | None:
    if any(is_named(table, pattern) for pattern in selection.exclude):
        return "excluded"
    if selection.include is not None and not any(is_named(table, pattern) for pattern in selection.include):
        return "not included"
    return "under min_rows" if table.rows < selection.min_rows else None


def _not_fusable(table: ShardedTable, shared: bool) -> str | None:
    module = table.module
    own_forward = any("forward" in vars(cls) for cls in _user_classes(type(module))) or "forward" in vars(module)
    obstacles = {
        "weight shares memory with another tensor": shared,
        "weight is not a plain parameter": not isinstance(table.parameter, nn.Parameter),
        "subclass with its own forward": own_forward,
        "max_norm": module.max_norm is not None,
        "scale_grad_by_freq": module.scale_grad_by_freq,
        "max pooling": getattr(module, "mode", None) == "max",
        f"{table.dtype} storage": table.dtype not in _STORAGE.values(),
        "empty table": table.rows * table.width == 0,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _user_classes(cls: type) -> Iterator[type]:
    known = "torch.nn.", "lightning_rec.strategies.", "lightning_rec.nn."
    return (c for c in cls.__mro__ if not c.__module__.startswith(known))
