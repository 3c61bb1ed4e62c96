"""Decides where each table goes, and refuses a plan that does not fit."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from lightning_rec._common.ranks import Ranks
from lightning_rec._compat.environment import require_matched_set
from lightning_rec.strategies.planner.memory import Memory, TableConstraints
from lightning_rec.strategies.tables.placement import Kind, Placement, ShardSpec


def plan(needs: Sequence[TableConstraints], ranks: Ranks) -> list[tuple[TableConstraints, Placement]]:
    """Give every table a storage and a place, before any is allocated. Collective: all get the plan, or the error."""
    memory = Memory(ranks)
    decided = ranks.from_first(lambda: _decide(list(needs), ranks, memory))
    return [(replace(need, storage=storage), place) for need, (storage, place) in zip(needs, decided, strict=True)]


def _decide(needs: list[TableConstraints], ranks: Ranks, memory: Memory) -> list[tuple[str, Placement]]:
    # The plan sets the order of sums. So where the default storage would do, every storage gets the default's plan.
    placements = _choose(needs, ranks, memory.device)
    if memory.shortage([replace(need, storage="device") for need in needs], placements):
        spills = any(need.storage != "device" for need in needs)
        placements = _choose_beside_spilled(needs, ranks, memory.device) if spills else placements
    # By the bytes that would cross the bus for each byte that is freed, the cheapest last.
    movable = [index for index, need in enumerate(needs) if need.may_move and memory.on_gpu]
    movable.sort(key=lambda index: -sum(needs[index].ids_per_bag) / max(needs[index].table.rows, 1))
    while movable and _overfills_a_gpu(needs, placements, memory):
        index = movable.pop()
        needs[index] = replace(needs[index], storage="host")
        # A search is slow, and need not be tried until all GPUs together could hold the rest.
        if not movable or sum(_whole_bytes(n) for n in needs if n.storage == "device") <= memory.device * ranks.size:
            placements = _choose_beside_spilled(needs, ranks, memory.device)
        else:
            placements[index] = _evenly(needs[index], index, ranks)
    if shortage := memory.shortage(needs, placements):
        raise shortage
    return [(need.storage, placement) for need, placement in zip(needs, placements, strict=True)]


def _whole_bytes(need: TableConstraints) -> int:
    return need.bytes_in(ShardSpec(0, 0, need.table.rows, 0, need.table.width))


def _overfills_a_gpu(needs: Sequence[TableConstraints], placements: Sequence[Placement], memory: Memory) -> bool:
    on_gpus = [index for index, need in enumerate(needs) if need.storage == "device"]
    return memory.shortage([needs[index] for index in on_gpus], [placements[index] for index in on_gpus]) is not None


def _choose_beside_spilled(needs: Sequence[TableConstraints], ranks: Ranks, memory: int) -> list[Placement]:
    """Tables on the host or on disk are split evenly, so that each rank's bus or disk carries its share."""
    chosen = iter(_choose([need for need in needs if need.storage == "device"], ranks, memory))
    return [next(chosen) if n.storage == "device" else _evenly(n, index, ranks) for index, n in enumerate(needs)]


def _evenly(need: TableConstraints, index: int, ranks: Ranks) -> Placement:
    evenest: Kind = "row_wise" if ranks.size > 1 else "table_wise"
    return _place(need, evenest if evenest in need.kinds else need.kinds[0], index % ranks.size, ranks)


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
    return [_evenly(need, index, ranks) for index, need in enumerate(needs)]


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
