"""The values behind a sharded tensor, and the names by which ranks recognise each other's."""

import zlib
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol
from uuid import uuid4
from weakref import WeakSet

import torch
from torch import Tensor

from lightning_rec._common.ranks import Ranks, digest
from lightning_rec._common.sharded import ShardSpec


@dataclass(frozen=True)
class Spread:
    """How a matrix lies on the ranks. A rank holds at most one shard."""

    ranks: Ranks
    shape: tuple[int, int]
    shards: tuple[ShardSpec, ...]
    kind: str

    @cached_property
    def own(self) -> ShardSpec:
        nothing = ShardSpec(self.ranks.rank, 0, 0, 0, self.shards[0].width)
        return next((shard for shard in self.shards if shard.rank == self.ranks.rank), nothing)

    def part_of(self, whole: Tensor) -> Tensor:
        """What this rank's shard meets of a tensor that broadcasts to the matrix."""
        for dim, index in zip(range(-whole.dim(), 0), self.own.slices[2 - whole.dim() :], strict=True):
            if whole.shape[dim] == self.shape[dim]:
                whole = whole[index] if dim == -whole.dim() else whole[:, index]
        return whole


class Owner(Protocol):
    """A table, for its weight, or a table's gradient."""

    def key(self) -> Hashable: ...

    def wrote(self, edit: int) -> None: ...


class Values:
    """One rank's shard, shared by the tensors that alias it.

    Its ``key`` says how the values came about, so equal keys on all ranks mean shards of one matrix. That is how a rank
    finds its shard of what another asks for, and how ranks notice that they computed different things.
    """

    alive: ClassVar["WeakSet[Values]"] = WeakSet()

    def __init__(
        self, local: Tensor, spread: Spread, table: str, most_bytes: int, label: Hashable, owner: Owner | None = None
    ) -> None:
        self.local, self.spread, self.table, self.most_bytes = local, spread, table, most_bytes
        self.owner, self._label = owner, label
        self.whole: Tensor | None = None
        """All of the matrix, once a copy has become this rank's own. ``local`` is then a view of it."""
        self.alive.add(self)

    @property
    def key(self) -> int:
        return digest(self._label if self.owner is None else self.owner.key())

    def like(self, local: Tensor, label: Hashable) -> "Values":
        return Values(local, self.spread, self.table, self.most_bytes, label)

    def wrote(self, edit: int) -> None:
        """``edit`` stands for what was done, and must be the same on all ranks."""
        if self.owner is None:
            self._label = digest(self._label, edit)
        else:
            self.owner.wrote(edit)

    def become_private(self, whole: Tensor) -> None:
        self.whole, self.local, self._label = whole, whole[self.spread.own.slices], uuid4().int

    def disown(self) -> None:
        if self.owner is not None:
            self._label, self.owner = self.owner.key(), None

    def _bytes(self, rows: int) -> int:
        return rows * self.spread.shape[1] * self.local.element_size()

    def has_room(self, rows: int) -> bool:
        return self._bytes(rows) <= self.most_bytes

    def require_room(self, rows: int, use: str) -> None:
        if not self.has_room(rows):
            size = self._bytes(rows)
            raise MemoryError(
                f"{use} would gather {size / 2**20:,.1f} MiB of table '{self.table}' on each rank, and the limit for "
                f"each table is {self.most_bytes / 2**20:,.1f} MiB. Lookups, rows, elementwise work and reductions "
                "need no gather, and nor do softmax_loss and top_k in lightning_rec.retrieval. Use those, raise "
                "RecShardedStrategy(max_gather_mb=...), or consolidate a checkpoint."
            )


def fingerprint(operand: Any) -> Hashable:
    """Of a plain argument, which may differ from rank to rank."""
    if not isinstance(operand, Tensor):
        # A device may be named by its index.
        return operand.type if isinstance(operand, torch.device) else repr(operand).partition(":")[0]
    # An expanded tensor is read once.
    distinct = operand.detach()[tuple(slice(None if stride else 1) for stride in operand.stride())]
    return tuple(operand.shape), zlib.crc32(
        distinct.to_dense().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data
    )
