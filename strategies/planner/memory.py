"""What the tables need, and whether the machines have it."""

import os
import resource
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from lightning_rec._common.progress import format_bytes
from lightning_rec._common.ranks import Ranks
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
    storage: str = "device"
    may_move: bool = False
    """Whether the planner may take it from a GPU to the host."""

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


class Memory:
    """The bytes that tables may take on the smallest device and the smallest host. Making it is collective."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.on_gpu = ranks, ranks.device.type == "cuda"
        host, cap = memory_of(torch.device("cpu")), resource.getrlimit(resource.RLIMIT_DATA)[0]
        host = host if cap == resource.RLIM_INFINITY else min(host, cap * ranks.per_node)
        sizes = ranks.gather((memory_of(ranks.device) if self.on_gpu else host, host))
        self.device, self.host = (int(_USABLE * min(size)) for size in zip(*sizes, strict=True))

    def shortage(self, needs: Sequence[TableConstraints], placements: Sequence[Placement]) -> MemoryError | None:
        """The refusal of a plan that does not fit. A disk's room is checked when it is reserved."""
        pools: dict[tuple[bool, int], Counter[TableConstraints]] = defaultdict(Counter)
        for need, placement in zip(needs, placements, strict=True):
            on_gpu = self.on_gpu and need.storage == "device"
            for shard in placement.shards if need.storage != "disk" else ():
                first = shard.rank if on_gpu else shard.rank - shard.rank % self._ranks.per_node
                pools[on_gpu, first][need] += need.bytes_in(shard)
        for (on_gpu, first), sizes in sorted(pools.items()):
            if sizes.total() > (memory := self.device if on_gpu else self.host):
                largest = max(sizes, key=sizes.__getitem__)
                return MemoryError(
                    f"The tables and their optimizer state need {format_bytes(sizes.total())} on the "
                    f"{'GPU' if on_gpu else 'host'} of rank {first}, which has {format_bytes(memory / _USABLE)}, of "
                    f"which they may take {_USABLE:.0%}. The largest there is '{largest.table.name}', with "
                    f"{format_bytes(sizes[largest])}. {self._remedy(largest, on_gpu)}"
                )
        return None

    def _remedy(self, largest: TableConstraints, on_gpu: bool) -> str:
        if largest.unfused:
            return f"It is not fused ({largest.unfused}), so every rank holds all of it and its gradient: change that."
        option = f"storage={{{largest.table.name!r}: '{'host' if on_gpu else 'disk'}'}}"
        return (
            f"{'Train on the CPU with' if self.on_gpu and not on_gpu else 'Give the strategy'} {option}, add memory, "
            "nodes or GPUs, leave `sharding` at 'auto', store the tables in fp16, or use RowWiseAdagrad, whose state "
            "is small."
        )
