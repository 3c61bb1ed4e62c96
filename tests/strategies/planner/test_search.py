"""The search for a plan, against TorchRec's own planner. It needs no ranks, so it also plans for GPUs and nodes."""

import cProfile
import math
import pstats
import random

import pytest
import torch

from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.planner.search import TableShape, search

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.perf_models import NoopPerfModel
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation

KINDS = ("table_wise", "row_wise", "column_wise", "data_parallel")


def gpus(size):
    return Ranks(torch.device("cuda"), 0, size, size)


def random_tables(count, seed=0):
    draw = random.Random(seed)
    sizes = [(int(10 ** draw.uniform(2, 7)), draw.choice([16, 64, 128])) for _ in range(count)]
    return [TableShape(rows, width, 4, 0, KINDS, 2) for rows, width in sizes]


def plan_with_torchrec(tables, size, capacity):
    configs = [EmbeddingBagConfig(table.rows, table.width, f"t{index}") for index, table in enumerate(tables)]
    collection = EmbeddingBagCollection(configs, device=torch.device("meta"))
    for parameter in collection.parameters():
        parameter._optimizer_classes = [torch.optim.SGD]
    EmbeddingShardingPlanner(
        Topology(size, "cuda", hbm_cap=capacity, local_world_size=size),
        constraints={
            config.name: ParameterConstraints(
                list(KINDS), compute_kernels=["fused", "dense"], min_partition=config.embedding_dim // 2
            )
            for config in configs
        },
        storage_reservation=FixedPercentageStorageReservation(0.0),
        stats=NoopEmbeddingStats(),
    ).plan(torch.nn.ModuleList([collection]), [EmbeddingBagCollectionSharder()])


@pytest.mark.parametrize(("count", "size", "room"), [(4, 2, 10), (4, 4, 1.1), (30, 2, 10), (30, 4, 1.1), (30, 4, 1.5)])
def test_the_plan_is_as_fast_as_that_of_torchrecs_planner(monkeypatch, count, size, room):
    tables, costs, rate = random_tables(count, seed=size), [], NoopPerfModel.rate
    monkeypatch.setattr(NoopPerfModel, "rate", lambda self, plan: costs.append(rate(self, plan)) or costs[-1])
    capacity = int(room * sum(4 * table.rows * table.width for table in tables) / size) + (20 << 20)
    plan_with_torchrec(tables, size, capacity)
    theirs = min(costs)
    costs.clear()
    assert len(search(tables, gpus(size), capacity)) == count
    assert min(costs) <= theirs or math.isclose(min(costs), theirs)


@pytest.mark.parametrize("capacity", [1 << 40, 1 << 10], ids=["fits", "fits nowhere"])
def test_the_work_grows_in_proportion_to_the_tables(capacity):
    def calls(count):
        profile = cProfile.Profile()
        plan = profile.runcall(search, random_tables(1) * count, gpus(2), capacity)
        assert (plan is None) == (capacity == 1 << 10)
        return pstats.Stats(profile).total_calls

    _, few, many = calls(1), calls(50), calls(400)
    assert many < 10 * few


def test_tables_of_one_shape_are_placed_each_for_itself():
    tables = [TableShape(1000, 16, 4, 0, ("table_wise",), 1)] * 8
    assert sorted(rank for _, rank in search(tables, gpus(4), 1 << 30)) == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("state", [0, 4, 64, 128], ids=["SGD", "row-wise Adagrad", "Adagrad", "Adam"])
def test_the_optimizers_state_counts_towards_the_capacity(state):
    tables, size = [TableShape(10**7, 16, 4, state, ("table_wise",), 1)], 10**7 * (64 + state)
    assert search(tables, gpus(2), int(1.02 * size)) == [("table_wise", 0)]
    assert search(tables, gpus(2), int(0.98 * size)) is None
