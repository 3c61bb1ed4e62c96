"""Decides where each table goes, and refuses a plan that does not fit."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from lightning_rec._common.ranks import Ranks
from lightning_rec._compat.environment import require_matched_set
from lightning_rec.strategies.fused_optim.rules import STATE_NAMES, state_width
from lightning_rec.strategies.tables.placement import Kind, Placement, ShardSpec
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
    ids_per_bag: tuple[float, ...] = (1.0,)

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
        placements = _choose(needs, ranks, memory)
        _require_fit(needs, placements, ranks, memory)
        return placements

    return dict(zip((need.table for need in needs), ranks.from_first(decide), strict=True))


def _choose(needs: Sequence[TableConstraints], ranks: Ranks, memory: int) -> list[Placement]:
    on_every_rank = (("row_wise",), ("data_parallel",))
    if ranks.size > 1 and any(need.kinds not in on_every_rank for need in needs):
        # Ranks on the CPU draw on one pool, so one may take more than its share if there is no other way.
        share = memory // ranks.per_node
        on_cpu = [(list(map(_with_rows_together, needs)), share), (needs, share), (needs, memory)]
        for offered, capacity in [(needs, memory)] if ranks.device.type == "cuda" else on_cpu:
            if chosen := _search(offered, ranks, capacity):
                return [_place(need, *at, ranks) for need, at in zip(needs, _in_runs(needs, chosen), strict=True)]
    # There is nothing to choose, or the search found nothing. Then this fits, or gives the refusal its sizes.
    evenest = "row_wise" if ranks.size > 1 else "table_wise"
    return [
        _place(need, evenest if evenest in need.kinds else need.kinds[0], index % ranks.size, ranks)
        for index, need in enumerate(needs)
    ]


def _search(needs: Sequence[TableConstraints], ranks: Ranks, capacity: int) -> list[tuple[Kind, int]] | None:
    require_matched_set()
    from lightning_rec.strategies.planner.search import TableShape, search

    def shape(need: TableConstraints) -> TableShape:
        rows, width, itemsize = need.table.rows, need.table.width, need.table.dtype.itemsize
        state = need.bytes_in(ShardSpec(0, 0, 1, 0, width)) - width * itemsize
        return TableShape(rows, width, itemsize, state, need.kinds, need.column_shards(ranks.size), need.ids_per_bag)

    return search([shape(need) for need in needs], ranks, capacity)


def _with_rows_together(need: TableConstraints) -> TableConstraints:
    """The planner takes splitting rows for cheap, but over gloo every rank then sends a sum for every sample."""
    return replace(need, kinds=tuple(kind for kind in need.kinds if not kind.endswith("row_wise")) or need.kinds)


def _in_runs(needs: Sequence[TableConstraints], chosen: list[tuple[Kind, int]]) -> list[tuple[Kind, int]]:
    """Trade ranks among table-wise tables of one size, so that neighbours share a rank and travel as one strip."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for index, (need, (kind, _)) in enumerate(zip(needs, chosen, strict=True)):
        if kind == "table_wise":
            alike[need.table.rows, need.table.width, need.table.dtype, need.rules, need.ids_per_bag].append(index)
    traded = {
        index: place
        for indices in alike.values()
        for index, place in zip(indices, sorted(chosen[index] for index in indices), strict=True)
    }
    return [traded.get(index, place) for index, place in enumerate(chosen)]


def _place(need: TableConstraints, kind: Kind, first: int, ranks: Ranks) -> Placement:
    node = first - first % ranks.per_node
    holders = {
        "table_wise": [first],
        "table_row_wise": list(range(node, node + ranks.per_node)),
        "column_wise": sorted((first + n) % ranks.size for n in range(need.column_shards(ranks.size))),
    }.get(kind, list(range(ranks.size)))
    return Placement.over(kind, holders, need.table.rows, need.table.width)


def _require_fit(needs: Sequence[TableConstraints], placements: Sequence[Placement], ranks: Ranks, memory: int) -> None:
    sharing = 1 if ranks.device.type == "cuda" else ranks.per_node
    pools: list[Counter[TableConstraints]] = [Counter() for _ in range(0, ranks.size, sharing)]
    for need, placement in zip(needs, placements, strict=True):
        for shard in placement.shards:
            pools[shard.rank // sharing][need] += need.bytes_in(shard)
    for first, sizes in zip(range(0, ranks.size, sharing), pools, strict=True):
        if sizes.total() <= memory:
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
            f"The tables and their optimizer state need {format_bytes(sizes.total())} on {where}, which has "
            f"{format_bytes(memory / _USABLE)}, of which they may take {_USABLE:.0%}. The largest there is "
            f"'{largest.table.name}', with {format_bytes(sizes[largest])}. {remedy}"
        )
