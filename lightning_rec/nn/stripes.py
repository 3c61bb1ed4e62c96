"""Which row the n-th id of a table gets. Checkpoints depend on this, so it must never change.

The rows are cut into equal *stripes*, which take new ids in turn. So the shards of a row-wise table fill evenly, and
the popular ids, which tend to come first, are spread over them, whatever the number of ranks.
"""

from torch import Tensor

STRIPES = 64


def start_of(stripe: int, max_rows: int) -> int:
    return stripe * (max_rows // STRIPES) + min(stripe, max_rows % STRIPES)


def row_of(places: Tensor, max_rows: int) -> Tensor:
    stripes = places % STRIPES
    return stripes * (max_rows // STRIPES) + stripes.clamp(max=max_rows % STRIPES) + places // STRIPES


def move_rows(saved: Tensor, shard: Tensor, corner: tuple[int, int], max_rows: int, fill: float = 0.0) -> Tensor:
    """Fill a shard from weights or state that were saved with another ``max_rows``. It reads only what it needs."""
    (first_row, first_column), before = corner, len(saved) - 1
    shard.fill_(fill)
    for stripe in range(STRIPES):
        old, new = start_of(stripe, before), start_of(stripe, max_rows)
        length = min(start_of(stripe + 1, before) - old, start_of(stripe + 1, max_rows) - new)
        low, high = max(new, first_row), min(new + length, first_row + len(shard))
        if low < high:
            rows = saved[old + low - new : old + high - new]
            is_cut = saved.dim() > 1 and shard.shape[1] < saved.shape[1]
            shard[low - first_row : high - first_row].copy_(
                rows[:, first_column : first_column + shard.shape[1]] if is_cut else rows
            )
    return shard
