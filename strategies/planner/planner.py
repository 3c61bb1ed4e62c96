"""Decides where each table goes, and refuses a plan that does not fit."""

import logging
import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError

from lightning_rec._common.ranks import Ranks
from lightning_rec._compat.torchrec import declare_optimizer_state
from lightning_rec.strategies.fused_optim.rules import STATE_NAMES, state_width
from lightning_rec.strategies.tables.placement import KINDS, Kind, Placement, ShardSpec
from lightning_rec.strategies.tables.table import ShardedTable
from lightning_rec.tbe.spec import Rule

_USABLE = 0.9
"""The share of memory that tables and their state may take. The rest is for the process and its activations."""
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class TableConstraints:
    """What the plan must allow for one table."""

    table: ShardedTable
    kinds: tuple[Kind, ...]
    rules: tuple[Rule, ...] = ()
    unfused: str | None = None
    """Why the table stays an ordinary parameter, which has a gradient of its own size."""
    column_multiple: int = 1

    def bytes_in(self, shard: ShardSpec) -> int:
        weight = shard.width * self.table.dtype.itemsize
        state = 4 * sum(len(STATE_NAMES[rule]) * state_width(rule, shard.width) for rule in self.rules)
        return shard.rows * (weight + state + (weight if self.unfused and self.rules else 0))

    def column_shards(self, ranks: int) -> int:
        """As many blocks of equal width as there can be."""
        width = self.table.width
        return max(n for n in range(1, ranks + 1) if n == 1 or width % (n * self.column_multiple) == 0)


def memory_of(device: torch.device) -> int:
    """The bytes of a GPU, or those that the processes of this host share."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    limits = [Path(path).read_text().strip() for path in _CGROUP_LIMITS if os.path.exists(path)]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit != "max")])


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def plan(needs: Sequence[TableConstraints], ranks: Ranks) -> dict[ShardedTable, Placement]:
    """Place every table, before any is allocated. Collective: every rank gets the plan, or the error."""
    memory = int(_USABLE * min(ranks.gather(memory_of(ranks.device))))

    def decide() -> list[Placement]:
        placements = _search(needs, ranks, memory)
        _require_fit(needs, placements, ranks, memory)
        return placements

    return dict(zip((need.table for need in needs), ranks.from_first(decide), strict=True))


def _search(needs: Sequence[TableConstraints], ranks: Ranks, memory: int) -> list[Placement]:
    if ranks.size > 1 and needs:
        # Ranks on the CPU draw on one pool, so one may take more than its share if there is no other way.
        share = memory // ranks.per_node
        on_cpu = [(list(map(_with_rows_together, needs)), share), (needs, share), (needs, memory)]
        for offered, capacity in [(needs, memory)] if ranks.device.type == "cuda" else on_cpu:
            try:
                with _no_warnings():
                    chosen = _in_runs(needs, _ask_torchrec(offered, ranks, capacity))
            except PlannerError:
                continue
            return [_place(need, kind, first, ranks) for need, (kind, first) in zip(needs, chosen, strict=True)]
    # With one rank there is nothing to choose. With several, this is the plan whose sizes the refusal will give.
    evenest = "row_wise" if ranks.size > 1 else "table_wise"
    return [
        _place(need, evenest if evenest in need.kinds else need.kinds[0], index % ranks.size, ranks)
        for index, need in enumerate(needs)
    ]


def _with_rows_together(need: TableConstraints) -> TableConstraints:
    """The planner takes splitting rows for cheap, but over gloo every rank then sends a sum for every sample."""
    return replace(need, kinds=tuple(kind for kind in need.kinds if not kind.endswith("row_wise")) or need.kinds)


def _in_runs(needs: Sequence[TableConstraints], chosen: list[tuple[Kind, int]]) -> list[tuple[Kind, int]]:
    """Trade ranks among table-wise tables of one size, so that neighbours share a rank and travel as one strip."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for index, (need, (kind, _)) in enumerate(zip(needs, chosen, strict=True)):
        if kind == "table_wise":
            alike[need.table.rows, need.table.width, need.table.dtype, need.rules].append(index)
    traded = {
        index: place
        for indices in alike.values()
        for index, place in zip(indices, sorted(chosen[index] for index in indices), strict=True)
    }
    return [traded.get(index, place) for index, place in enumerate(chosen)]


@contextmanager
def _no_warnings() -> Iterator[None]:
    """The planner warns, partly through the root logger, about how it is called, which no user can act on."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def _place(need: TableConstraints, kind: Kind, first: int, ranks: Ranks) -> Placement:
    node = first - first % ranks.per_node
    holders = {
        "table_wise": [first],
        "table_row_wise": list(range(node, node + ranks.per_node)),
        "column_wise": sorted((first + n) % ranks.size for n in range(need.column_shards(ranks.size))),
    }.get(kind, list(range(ranks.size)))
    return Placement.over(kind, holders, need.table.rows, need.table.width)


class _Sharder(EmbeddingBagCollectionSharder):  # type: ignore[misc]
    """Offers every kind on every device, and no kernel that spills to the host or to disk."""

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return list(KINDS)

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return ["dense" if sharding_type == "data_parallel" else "fused"]


def _ask_torchrec(needs: Sequence[TableConstraints], ranks: Ranks, capacity: int) -> list[tuple[Kind, int]]:
    """Each table's kind and first rank. The planner sees all tables as one collection, so it balances them all."""
    configs, constraints = [], {}
    for index, need in enumerate(needs):
        table = need.table
        data_type = DataType.FP16 if table.dtype.itemsize == 2 else DataType.FP32
        configs.append(EmbeddingBagConfig(max(table.rows, 1), max(table.width, 1), f"t{index}", data_type))
        constraints[f"t{index}"] = ParameterConstraints(
            sharding_types=list(need.kinds), min_partition=max(table.width // need.column_shards(ranks.size), 1)
        )
    collection = EmbeddingBagCollection(configs, device=torch.device("meta"))
    for need, parameter in zip(needs, collection.parameters(), strict=True):
        declare_optimizer_state(parameter, max(need.rules, default=Rule.SGD))
    memory: Mapping[str, int] = {"hbm_cap" if ranks.device.type == "cuda" else "ddr_cap": capacity}
    planner = EmbeddingShardingPlanner(
        Topology(ranks.size, ranks.device.type, local_world_size=ranks.per_node, **memory),
        constraints=constraints,
        storage_reservation=FixedPercentageStorageReservation(0.0),
        stats=NoopEmbeddingStats(),
    )
    chosen = planner.plan(nn.ModuleDict({"tables": collection}), [_Sharder()]).plan["tables"]
    return [(chosen[config.name].sharding_type, chosen[config.name].ranks[0]) for config in configs]


def _require_fit(needs: Sequence[TableConstraints], placements: Sequence[Placement], ranks: Ranks, memory: int) -> None:
    sharing = 1 if ranks.device.type == "cuda" else ranks.per_node
    for first in range(0, ranks.size, sharing):
        sizes = {
            need: sum(need.bytes_in(placement.shard_of(rank)) for rank in range(first, first + sharing))
            for need, placement in zip(needs, placements, strict=True)
        }
        if sum(sizes.values()) <= memory:
            continue
        largest = max(sizes, key=sizes.__getitem__)
        where = f"the GPU of rank {first}" if ranks.device.type == "cuda" else f"the host of rank {first}"
        remedy = (
            f"It is not fused ({largest.unfused}), so every rank holds all of it and its gradient: change that."
            if largest.unfused
            else "Add memory, nodes or GPUs, leave `sharding` at 'auto', store the tables in fp16, or use "
            "RowWiseAdagrad, whose state is small."
        )
        raise MemoryError(
            f"The tables and their optimizer state need {format_bytes(sum(sizes.values()))} on {where}, which has "
            f"{format_bytes(memory / _USABLE)}, of which they may take {_USABLE:.0%}. The largest there is "
            f"'{largest.table.name}', with {format_bytes(sizes[largest])}. {remedy}"
        )
