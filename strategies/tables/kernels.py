"""Which kernel serves each of this rank's shards."""

from collections.abc import Hashable, Mapping, Sequence

from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec
from lightning_rec.strategies.tables.table import ShardedTable
from lightning_rec.tbe.backends.fbgemm import FbgemmKernel
from lightning_rec.tbe.backends.native import NativeKernel
from lightning_rec.tbe.spec import Layout, Rule

Kernel = NativeKernel | FbgemmKernel


class Kernels:
    """The kernels of this rank, and which of them owns each fused table."""

    def __init__(self, ranks: Ranks, on_fbgemm: Mapping[ShardedTable, tuple[Rule, float]]) -> None:
        """``on_fbgemm`` gives the rule and eps of FBGEMM's tables, since its kernel fixes both when it is built."""
        self.ranks = ranks
        self.native = NativeKernel(ranks.device)
        self.on_fbgemm = on_fbgemm
        self._owners: dict[ShardedTable, FbgemmKernel] = {}

    def owner(self, table: ShardedTable) -> Kernel:
        return self._owners.get(table, self.native)

    def key(self, source: FeatureSpec) -> Hashable:
        """Features can share a kernel call if they share this."""
        settings = self.on_fbgemm.get(source.table)
        return source.table.dtype, settings and (*settings, pools_by_mean(source))

    def build(self, layout: Layout, tables: Sequence[ShardedTable]) -> Kernel:
        """FBGEMM's kernel keeps the weights for the one layout that it was built for. Ours reads them for any other."""
        if tables[0] not in self.on_fbgemm or any(table in self._owners for table in tables):
            return self.native
        kernel = FbgemmKernel(layout, self.ranks.device, *self.on_fbgemm[tables[0]], experimental=False)
        for table in tables:
            self._owners[table] = kernel
            table.show_local()
        return kernel


def pools_by_mean(source: FeatureSpec) -> bool:
    """A shard with some of the rows sees part of each bag, so it sums, and the division comes after the exchange."""
    return source.mean and not source.table.placement.splits_rows
