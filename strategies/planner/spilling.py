"""Gives tables the storage that the plan names, and keeps torch and Lightning from copying them out of it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.planner.choices import PlanEntry
from lightning_rec.strategies.tables.table import ShardedTable
from lightning_rec.tbe.spec import Rule
from lightning_rec.tbe.storage import DEVICE, Disk, Pinned, Storage, on_host, storage_of


def bytes_on_disk(entries: Iterable[PlanEntry], ranks: Ranks) -> int:
    """On this rank's host."""
    node = ranks.rank // ranks.per_node
    shards = ((need, shard) for need, placement, *_ in entries if need.storage == "disk" for shard in placement.shards)
    return sum(need.bytes_in(shard) for need, shard in shards if shard.rank // ranks.per_node == node)


def storage_for(entry: PlanEntry, folder: str | Path, on_disk: int) -> Storage:
    if entry.need.storage != "disk":
        return Pinned() if entry.need.storage == "host" else DEVICE
    if "://" in str(folder):
        raise ValueError(f"Tables on disk need a folder on this machine, and not {folder}. Give `storage_dir`.")
    return Disk(Path(folder), on_disk)


def reserve_for_first_step(entry: PlanEntry) -> None:
    """It is going to allocate a momentum buffer, and the stamps of a sweep."""
    shard = entry.need.table.local
    if Rule.MOMENTUM in entry.need.rules:
        shard.storage.reserve(4 * shard.weight.numel())
    if entry.need.rules and entry.rule_matters and not entry.lazy:
        shard.storage.reserve(4 * len(shard.weight))


class StateBesideWeights(TorchFunctionMode):
    """Adagrad makes its sums as soon as it is built. Those of a table on the host or on disk go there too."""

    def __init__(self, tables: Iterable[ShardedTable], device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.spilled = {id(t.parameter): t.local.weight for t in tables if storage_of(t.local.weight) is not DEVICE}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.full_like and len(args) == 2 and (weight := self.spilled.get(id(args[0]))) is not None:
            return storage_of(weight).full(weight.shape, args[1], weight.dtype, self._device)
        return func(*args, **kwargs or {})


def hand_to_host(tables: Iterable[ShardedTable], optimizers: Sequence[Optimizer]) -> None:
    """Lightning ends a run by moving all to the CPU. What is in pinned memory is there already."""
    for table in tables:
        if type(table.parameter) is torch.nn.Parameter and isinstance(storage_of(table.parameter), Pinned):
            table.parameter.data = on_host(table.parameter.data)
        for state in (optimizer.state.get(table.parameter, {}) for optimizer in optimizers):
            state.update({name: on_host(value) for name, value in state.items() if type(value) is Tensor})
