"""TorchRec's input dist and output dist, around a lookup of ours."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed import comm
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.dist_data import PooledEmbeddingsAllToAll, PooledEmbeddingsReduceScatter
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import EnumerableShardingSpec, ParameterSharding, ShardingEnv, ShardMetadata

from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.tables.placement import Placement

RoutedTable = tuple[int, int, Placement, list[str]]
"""A table's rows, width, placement and feature names."""


class _Routing:
    """Leaves a TorchRec sharded module its exchanges alone. The lookup is ours, and so are the weights."""

    _lookups: list[nn.Module]

    def _create_lookups(self) -> None:
        pass

    def _initialize_torch_state(self, *args: Any, **kwargs: Any) -> None:
        pass


class _PooledRouter(_Routing, ShardedEmbeddingBagCollection):  # type: ignore[misc]
    pass


class _SequenceRouter(_Routing, ShardedEmbeddingCollection):  # type: ignore[misc]
    pass


class _SumByAllToAll(nn.Module):
    """A reduce-scatter for gloo, whose own fails on unequal batch sizes and sends every row to every rank."""

    def __init__(self, group: dist.ProcessGroup, width: int, device: torch.device) -> None:
        super().__init__()
        size = group.size()
        self._exchange = PooledEmbeddingsAllToAll(
            group, [width] * size, device, callbacks=[lambda parts: parts.unflatten(1, (size, width)).sum(dim=1)]
        )

    def forward(self, pooled: Tensor, input_splits: list[int] | None = None) -> Any:
        return self._exchange(pooled, input_splits)


def make_router(tables: Sequence[RoutedTable], pooled: bool, weighted: bool, lookup: nn.Module, ranks: Ranks) -> Any:
    """A TorchRec sharded module for tables of one kind, which calls ``lookup`` with the ids that reach this rank.

    It is told that every table pools by sum, because its own mean adds 1e-6 to the divisor.
    """
    if not get_gradient_division():
        raise RuntimeError(
            "TorchRec's gradient division is off, which would make the tables' gradients a sum over ranks where the "
            "dense layers' are a mean. Remove the call of set_gradient_division(False)."
        )
    meta = torch.device("meta")
    config_type = EmbeddingBagConfig if pooled else EmbeddingConfig
    configs = [
        config_type(rows, width, f"t{index}", feature_names=names)
        for index, (rows, width, _, names) in enumerate(tables)
    ]
    plan = {config.name: _sharding(table[2]) for config, table in zip(configs, tables, strict=True)}
    environment = ShardingEnv.from_process_group(ranks.group)
    with _node_size(ranks.per_node):
        if pooled:
            template = EmbeddingBagCollection(configs, is_weighted=weighted, device=meta)
            router: Any = _PooledRouter(template, plan, environment, device=ranks.device)
        else:
            router = _SequenceRouter(EmbeddingCollection(configs, meta), plan, environment, device=ranks.device)
    router._lookups.append(lookup)
    # Done here, the first batch is spared TorchRec's own checks, which are slow, and ours cover every batch.
    router._create_input_dist([name for config in configs for name in config.feature_names])
    router._has_uninitialized_input_dist = False
    if pooled and _lacks_reduce_scatter(ranks):
        _replace_reduce_scatter(router._output_dists[0], tables, ranks)
    return router


def _lacks_reduce_scatter(ranks: Ranks) -> bool:
    # A group may have a backend for each kind of device, as with "cpu:gloo,cuda:nccl".
    backends = dict(entry.split(":") for entry in dist.get_backend_config(ranks.group).split(","))
    return backends[ranks.device.type] == "gloo"


def _sharding(placement: Placement) -> ParameterSharding:
    shards = [
        ShardMetadata([shard.first_row, shard.first_column], [shard.rows, shard.width], f"rank:{shard.rank}/cpu")
        for shard in placement.shards
    ]
    holders = [shard.rank for shard in placement.shards]
    return ParameterSharding(placement.kind, "fused", holders, EnumerableShardingSpec(shards))


def _replace_reduce_scatter(output_dist: Any, tables: Sequence[RoutedTable], ranks: Ranks) -> None:
    kind = tables[0][2].kind
    held = [(w, names) for _, w, placement, names in tables if any(b.rank == ranks.rank for b in placement.shards)]
    width = sum(width * len(names) for width, names in held)
    if kind == "row_wise":
        output_dist._dist = _SumByAllToAll(output_dist._pg, width, ranks.device)
    elif kind == "table_row_wise":
        output_dist._create_output_dist_modules()
        assert isinstance(output_dist._intra_dist, PooledEmbeddingsReduceScatter)
        output_dist._intra_dist = _SumByAllToAll(output_dist._intra_pg, width, ranks.device)


@lru_cache(maxsize=1)
def _forget_node_groups(world: object, per_node: int) -> None:
    """TorchRec keeps its groups within and across nodes for good. Drop them when the topology is another."""
    comm._INTRA_PG = comm._CROSS_PG = None


@contextmanager
def _node_size(per_node: int) -> Iterator[None]:
    """TorchRec reads the size of a node from a variable that Lightning's launcher does not set."""
    _forget_node_groups(dist.group.WORLD, per_node)
    before = os.environ.get("LOCAL_WORLD_SIZE")
    os.environ["LOCAL_WORLD_SIZE"] = str(per_node)
    try:
        yield
    finally:
        if before is None:
            del os.environ["LOCAL_WORLD_SIZE"]
        else:
            os.environ["LOCAL_WORLD_SIZE"] = before
