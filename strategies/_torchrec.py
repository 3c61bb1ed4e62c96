"""Everything that touches a private name of TorchRec. tests/strategies/test_private_names.py lists the names."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import apply_optimizer_in_backward as in_backward
from torch.optim import Optimizer
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed import comm
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.dist_data import PooledEmbeddingsAllToAll, PooledEmbeddingsReduceScatter
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import EnumerableShardingSpec, ParameterSharding, ShardingEnv, ShardMetadata
from torchrec.optim import RowWiseAdagrad

from lightning_rec.strategies.placement import Placement
from lightning_rec.strategies.ranks import Ranks
from lightning_rec.tbe.spec import Rule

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
    environment = ShardingEnv.from_process_group(dist.group.WORLD)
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
    if pooled and dist.get_backend() == "gloo":
        _replace_reduce_scatter(router._output_dists[0], tables, ranks)
    return router


def _sharding(placement: Placement) -> ParameterSharding:
    shards = [
        ShardMetadata([block.first_row, block.first_column], [block.rows, block.width], f"rank:{block.rank}/cpu")
        for block in placement.blocks
    ]
    holders = [block.rank for block in placement.blocks]
    return ParameterSharding(placement.kind, "fused", holders, EnumerableShardingSpec(shards))


def _replace_reduce_scatter(output_dist: Any, tables: Sequence[RoutedTable], ranks: Ranks) -> None:
    kind = tables[0][2].kind
    held = [(w, names) for _, w, placement, names in tables if any(b.rank == ranks.rank for b in placement.blocks)]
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


def declare_optimizer_state(parameter: Tensor, rule: Rule) -> None:
    """Tell the planner how much state a table has."""
    alike = {Rule.SGD: torch.optim.SGD, Rule.ADAM: torch.optim.Adam, Rule.ROW_WISE_ADAGRAD: RowWiseAdagrad}
    vars(parameter)["_optimizer_classes"] = [alike.get(rule, torch.optim.Adagrad)]


def take_in_backward_optimizers(model: nn.Module) -> list[Optimizer]:
    """Turn what ``apply_optimizer_in_backward`` declared into ordinary optimizers, and remove its hooks."""
    declared: list[tuple[type[Optimizer], dict[str, Any], list[Tensor]]] = []
    for parameter in model.parameters():
        attributes = vars(parameter)
        if attributes.pop("_in_backward_optimizers", None):
            for handle in in_backward.param_to_optim_hook_handle_map.pop(parameter, []):
                handle.remove()
            in_backward.param_to_acc_grad_map.pop(parameter, None)
        classes, options = attributes.get("_optimizer_classes", []), attributes.get("_optimizer_kwargs", [])
        for settings in zip(classes, options, strict=True):
            same = next((members for *other, members in declared if tuple(other) == settings), None)
            if same is None:
                declared.append((*settings, [parameter]))
            else:
                same.append(parameter)
    return [optimizer_type(members, **options) for optimizer_type, options, members in declared]


def set_collection_device(collection: nn.Module, device: torch.device) -> None:
    """A collection remembers the device that it was built on, which may be meta."""
    vars(collection)["_device"] = device
