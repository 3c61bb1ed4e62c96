"""Which rank holds which rows and columns of a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from lightning_rec._common.sharded import ShardSpec as ShardSpec

Kind = Literal["table_wise", "row_wise", "column_wise", "table_row_wise", "data_parallel"]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True)
class Placement:
    """A table's blocks. A rank holds at most one, so that a table stays one parameter."""

    kind: Kind
    shards: tuple[ShardSpec, ...]

    @classmethod
    def over(cls, kind: Kind, ranks: Sequence[int], rows: int, width: int) -> "Placement":
        """Spread a table over ``ranks`` as TorchRec does for that kind."""
        if kind in ("row_wise", "table_row_wise"):
            share = -(-rows // len(ranks))
            starts = [min(index * share, rows) for index in range(len(ranks))]
            shards = [ShardSpec(r, s, min(share, rows - s), 0, width) for r, s in zip(ranks, starts, strict=True)]
        elif kind == "column_wise":
            share = width // len(ranks)
            shards = [ShardSpec(rank, 0, rows, index * share, share) for index, rank in enumerate(ranks)]
        else:
            shards = [ShardSpec(rank, 0, rows, 0, width) for rank in ranks]
        return cls(kind, tuple(shards))

    @property
    def replicated(self) -> bool:
        return self.kind == "data_parallel"

    @property
    def splits_rows(self) -> bool:
        return self.kind in ("row_wise", "table_row_wise") and len(self.shards) > 1

    @property
    def splits_columns(self) -> bool:
        return self.kind == "column_wise" and len(self.shards) > 1

    def shard_of(self, rank: int) -> ShardSpec:
        """That rank's block, which has no rows if the rank holds nothing."""
        nothing = ShardSpec(rank, 0, 0, 0, self.shards[0].width)
        return next((shard for shard in self.shards if shard.rank == rank), nothing)
