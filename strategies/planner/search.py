"""Searches for the fastest plan that fits, with TorchRec's estimates and partitioner.

A proposal picks one option, that is one kind of sharding, for each table. The partitioner deals its shards out to the
ranks, and its cost is the time of the busiest rank. The proposals are those of TorchRec's own planner. That tries
several for each table, though, and each try places every table. Here their number has a limit, so the search is linear.
"""

import heapq
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import product
from typing import NamedTuple

import torch
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.constants import BATCH_SIZE
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner
from torchrec.distributed.planner.perf_models import NoopPerfModel
from torchrec.distributed.planner.types import PlannerError, ShardingOption
from torchrec.optim import RowWiseAdagrad

from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.tables.placement import KINDS, Kind

_EXHAUSTIVE = 150_000
"""Every proposal is tried if that makes no more than this many placements of a table."""
_SAMPLES = 24
"""Of a greedy walk, this many steps each are tried: the first, the cheapest in total, and some spread over all."""


class TableShape(NamedTuple):
    """What the search needs to know of a table."""

    rows: int
    width: int
    itemsize: int
    state: int
    """The bytes that a row needs beside its weights."""
    kinds: tuple[Kind, ...]
    column_shards: int
    ids_per_bag: tuple[float, ...] = (1.0,)
    """For each feature that reads it."""


class _Option(NamedTuple):
    estimate: ShardingOption
    total_time: float
    longest_time: float
    size: int
    largest_shard: int


def search(tables: Sequence[TableShape], ranks: Ranks, capacity: int) -> list[tuple[Kind, int]] | None:
    """Each table's kind and first rank, or None if no proposal fits into ``capacity`` bytes a rank."""
    memory = {"hbm_cap" if ranks.device.type == "cuda" else "ddr_cap": capacity}
    with _no_warnings():
        topology = Topology(ranks.size, ranks.device.type, local_world_size=ranks.per_node, **memory)
        partitioner, model = GreedyPerfPartitioner(), NoopPerfModel(topology)
        best, lowest = None, math.inf
        for proposal in _proposals(_options(tables, topology), capacity, ranks.size):
            # The busiest rank takes at least the mean time.
            if sum(option.total_time for option in proposal) / ranks.size >= lowest:
                continue
            try:
                placed = partitioner.partition([option.estimate for option in proposal], topology)
            except PlannerError:
                continue
            if (cost := model.rate(placed)) < lowest:
                best, lowest = [(table.sharding_type, table.shards[0].rank) for table in placed], cost
    return best


def _proposals(options: list[list[_Option]], capacity: int, ranks: int) -> Iterator[Sequence[_Option]]:
    by_longest = [sorted(own, key=lambda option: option.longest_time) for own in options]
    if math.prod(map(len, options)) * len(options) <= _EXHAUSTIVE:
        yield from product(*by_longest)
        return
    yield from _greedy(by_longest, capacity, ranks)
    yield from _greedy([sorted(own, key=lambda option: option.total_time) for own in options], capacity, ranks)
    for kind in KINDS:
        yield [next((option for option in own if option.estimate.sharding_type == kind), own[0]) for own in by_longest]


def _greedy(options: list[list[_Option]], capacity: int, ranks: int) -> Iterator[Sequence[_Option]]:
    """Samples of a walk that starts from each table's first option, and at each step moves the largest to its next."""
    steps = [
        (step, sum_of_times)
        for step, (_, sum_of_times, largest, total) in enumerate(_walk(options))
        if largest <= capacity and total <= capacity * ranks
    ]
    first = steps[:_SAMPLES]
    spread = steps[:: len(steps) // _SAMPLES + 1]
    cheapest = heapq.nsmallest(_SAMPLES, steps, key=lambda step: step[1])
    chosen = {step for step, _ in [*first, *spread, *cheapest]}
    return (list(proposal) for step, (proposal, *_) in enumerate(_walk(options)) if step in chosen)


def _walk(options: list[list[_Option]]) -> Iterator[tuple[list[_Option], float, int, int]]:
    """One proposal, changed in place, with its total time, its largest shard that can still move, and its bytes."""
    proposal = [own[0] for own in options]
    time, size = sum(option.total_time for option in proposal), sum(option.size for option in proposal)
    movable = [(-own[0].largest_shard, -own[0].size, table, 0) for table, own in enumerate(options) if len(own) > 1]
    heapq.heapify(movable)
    while movable:
        negated_largest, _, table, index = heapq.heappop(movable)
        yield proposal, time, -negated_largest, size
        old, new = options[table][index : index + 2]
        proposal[table], time, size = new, time + new.total_time - old.total_time, size + new.size - old.size
        if index + 2 < len(options[table]):
            heapq.heappush(movable, (-new.largest_shard, -new.size, table, index + 1))
    yield proposal, time, 0, size


class _Sharder(EmbeddingBagCollectionSharder):  # type: ignore[misc]
    """Offers every kind on every device, and no kernel that spills to the host or to disk."""

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return list(KINDS)

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return ["dense" if sharding_type == "data_parallel" else "fused"]


def _options(tables: Sequence[TableShape], topology: Topology) -> list[list[_Option]]:
    """The ways to shard each table. Estimates take most of the search's time, so tables of one shape share them."""
    estimates = {shape: _estimates(shape, topology) for shape in set(tables)}

    def option(estimate: ShardingOption, name: str) -> _Option:
        # The partitioner tells tables apart by name, and writes its ranks into their shards.
        own = copy(estimate)
        own.name, own.shards = name, list(map(copy, estimate.shards))
        times = [shard.perf.total for shard in own.shards]
        sizes = [shard.storage.hbm + shard.storage.ddr for shard in own.shards]
        return _Option(own, sum(times), max(times), sum(sizes), max(sizes))

    return [[option(estimate, str(index)) for estimate in estimates[shape]] for index, shape in enumerate(tables)]


def _estimates(table: TableShape, topology: Topology) -> list[ShardingOption]:
    """One table at a time, since TorchRec scans a table's whole collection for each of its options."""
    data_type = DataType.FP16 if table.itemsize == 2 else DataType.FP32
    features = list(map(str, range(len(table.ids_per_bag))))
    config = EmbeddingBagConfig(max(table.rows, 1), max(table.width, 1), "table", data_type, features)
    collection = EmbeddingBagCollection([config], device=torch.device("meta"))
    vars(next(collection.parameters()))["_optimizer_classes"] = [_optimizer_like(table)]
    constraints = ParameterConstraints(
        sharding_types=list(table.kinds),
        pooling_factors=list(table.ids_per_bag),
        min_partition=max(table.width // table.column_shards, 1),
    )
    return list(EmbeddingEnumerator(topology, BATCH_SIZE, {"table": constraints}).enumerate(collection, [_Sharder()]))


def _optimizer_like(table: TableShape) -> type[torch.optim.Optimizer]:
    """TorchRec reckons a table's state from the class of its optimizer, and knows four sizes. This is the nearest."""
    row = table.width * table.itemsize
    sizes = {torch.optim.SGD: 0, torch.optim.Adagrad: row, RowWiseAdagrad: table.itemsize, torch.optim.Adam: 2 * row}
    nearest: type[torch.optim.Optimizer] = min(sizes, key=lambda optimizer: abs(sizes[optimizer] - table.state))
    return nearest


@contextmanager
def _no_warnings() -> Iterator[None]:
    """TorchRec warns, partly through the root logger, about how it is called, which no user can act on."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)
