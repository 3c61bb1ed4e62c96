"""Sends the pooled embeddings of table-wise tables to the ranks whose samples they are, and the gradients back.

The kernel's output goes to the exchange as it is, and a rank's own samples do not go at all. TorchRec's exchange makes
several copies each way, and on the CPU they cost as much as the lookup.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.exchange.input_dist import all_to_all
from lightning_rec.tbe import host


class Strip(NamedTuple):
    """Features that lie side by side, both on the rank that pools them and in the lookup's result."""

    features: list[int]
    rank: int
    columns: slice


class OutputDist:
    """Each feature has a rank that pools it, a width, and a position in the lookup's result."""

    def __init__(self, holders: Sequence[int], widths: Sequence[int], positions: Sequence[int], ranks: Ranks) -> None:
        self.ranks = ranks
        self.strips: list[Strip] = []
        self.widths = [0] * ranks.size
        """Of all that each rank pools."""
        for index, (rank, width) in enumerate(zip(holders, widths, strict=True)):
            features: list[int] = []
            first = self.widths[rank]
            if index and (holders[index - 1], positions[index - 1] + 1) == (rank, positions[index]):
                features, _, columns = self.strips.pop()
                first = columns.start
            self.widths[rank] += width
            self.strips.append(Strip([*features, index], rank, slice(first, self.widths[rank])))

    def start(self, pooled: Tensor, batches: list[int]) -> Callable[[], list[Tensor]]:
        """Returns a function that waits for each strip.

        ``pooled`` has the other ranks' samples in turn, and then this rank's, which stay out of the exchange.
        """
        splits = _Splits(self, batches)
        arriving = _buffer((sum(splits.from_holders),), pooled.device)
        work = all_to_all(self.ranks, arriving, splits.for_others(pooled), splits.from_holders, splits.to_owners)

        def wait() -> list[Tensor]:
            work.wait()
            return splits.strips_of(pooled, arriving)

        return wait

    def backward(self, grads: Sequence[Tensor], batches: list[int]) -> Tensor:
        """From each strip's gradient, that of what this rank pooled."""
        splits, device = _Splits(self, batches), self.ranks.device
        of_pooled, leaving = _buffer(splits.pooled_shape, device), _buffer((sum(splits.from_holders),), device)
        for grad, strip in zip(grads, splits.strips_of(of_pooled, leaving), strict=True):
            # DDP averages the dense gradients over the ranks.
            torch.mul(grad, 1 / self.ranks.size, out=strip)
        all_to_all(self.ranks, splits.for_others(of_pooled), leaving, splits.to_owners, splits.from_holders).wait()
        return of_pooled


class _Splits:
    """The sizes of one exchange, in which holders pool and owners have the samples."""

    def __init__(self, output_dist: OutputDist, batches: list[int]) -> None:
        self.output_dist, self.rank = output_dist, output_dist.ranks.rank
        self.batch, self.others = batches[self.rank], sum(batches) - batches[self.rank]
        self.pooled_shape = sum(batches), output_dist.widths[self.rank]
        self.to_owners = [batch * output_dist.widths[self.rank] for batch in batches]
        self.from_holders = [self.batch * width for width in output_dist.widths]
        self.to_owners[self.rank] = self.from_holders[self.rank] = 0

    def for_others(self, pooled: Tensor) -> Tensor:
        return pooled[: self.others].view(-1)

    def strips_of(self, pooled: Tensor, from_others: Tensor) -> list[Tensor]:
        shards = [
            pooled[self.others :] if rank == self.rank else shard.view(self.batch, self.output_dist.widths[rank])
            for rank, shard in enumerate(from_others.split_with_sizes(self.from_holders))
        ]
        return [shards[rank][:, columns] for _, rank, columns in self.output_dist.strips]


def _buffer(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return host.output(shape) if device.type == "cpu" else torch.empty(shape, dtype=torch.float32, device=device)
