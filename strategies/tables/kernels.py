"""Which kernel serves each of this rank's shards."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from torch import Tensor

from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec
from lightning_rec.strategies.tables.table import ShardedTable
from lightning_rec.tbe.backends.choice import Choice
from lightning_rec.tbe.backends.native import NativeKernel
from lightning_rec.tbe.backends.protocol import Backend
from lightning_rec.tbe.spec import Gradient, Layout, Step, Table


class Kernels:
    """The kernels of this rank, and which of them owns each fused table."""

    def __init__(self, ranks: Ranks, choices: Mapping[ShardedTable, Choice]) -> None:
        self.ranks = ranks
        self.native = NativeKernel(ranks.device)
        self.on_fbgemm = {table for table, choice in choices.items() if not choice.ours}
        """Their kernel serves one layout, so their lookups should not be joined with others."""
        self.defers_checks = self.native.faults.is_late and ranks.size == 1 and not self.on_fbgemm
        """Whether a GPU checks each batch, and skips the update after a bad one, while the host goes on.

        Ranks must all know of a fault before any of them sends or steps, and FBGEMM's kernel checks nothing.
        """
        self._choices = choices
        self._owners: dict[Table, Backend] = {}

    def owner(self, shard: Table) -> Backend:
        return self._owners.get(shard, self.native)

    def key(self, source: FeatureSpec) -> Hashable:
        """Features can share a kernel call if they share this."""
        return source.table.dtype, self._choices[source.table].key(pools_by_mean(source))

    def build(self, layout: Layout, tables: Sequence[ShardedTable]) -> Backend:
        """A backend may take the tables of their first layout for its own. Our kernel reads them for any other."""
        if any(table.local in self._owners for table in tables):
            return self.native
        kernel = self._choices[tables[0]].build(layout, self.ranks.device) or self.native
        self._owners.update(dict.fromkeys(layout.tables, kernel))
        return kernel

    def allocate(self, shard: Table, present: Tensor | None) -> Tensor:
        """Memory for the weights. From here on the shard's owner stays as it is."""
        return self._owners.setdefault(shard, self.native).allocate(shard, present)

    def update(self, updates: Sequence[tuple[Gradient, Step]], scalars: Tensor) -> None:
        if not self.on_fbgemm:
            self.native.update(updates, scalars)
            return
        calls: dict[Backend, list[tuple[Gradient, Step]]] = defaultdict(list)
        for gradient, step in updates:
            if gradient.lookups:
                owner = self._owners[gradient.table]
                supported = owner is self.native or owner.supports(gradient.table, step)
                calls[owner if supported else self.native].append((gradient, step))
        for kernel, call in calls.items():
            kernel.update(call)


def pools_by_mean(source: FeatureSpec) -> bool:
    """A shard with some of the rows sees part of each bag, so it sums, and the division comes after the exchange."""
    return source.mean and not source.table.placement.splits_rows
