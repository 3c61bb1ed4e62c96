"""Sends the pooled embeddings of table-wise tables to the ranks whose samples they are, and the gradients back.

TorchRec's exchange copies the embeddings twice more on their way out and twice more on their way back, and leaves the
features in the order of their ranks. On the CPU each of those copies costs about as much as the lookup.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rec.strategies.gradients import Gradients
from lightning_rec.strategies.outbound import exchange
from lightning_rec.tbe import host


class Strip(NamedTuple):
    """Features that lie side by side, both on the rank that pools them and in the lookup's result."""

    features: list[int]
    rank: int
    columns: slice


class Homing:
    """Each feature has a rank that pools it, a width, and a position in the lookup's result."""

    def __init__(
        self, holders: Sequence[int], widths: Sequence[int], positions: Sequence[int], gradients: Gradients
    ) -> None:
        self.gradients = gradients
        self.strips: list[Strip] = []
        self.widths = [0] * dist.get_world_size()
        """Of all that each rank pools."""
        for index, (rank, width) in enumerate(zip(holders, widths, strict=True)):
            features: list[int] = []
            first = self.widths[rank]
            if index and (holders[index - 1], positions[index - 1] + 1) == (rank, positions[index]):
                features, _, columns = self.strips.pop()
                first = columns.start
            self.widths[rank] += width
            self.strips.append(Strip([*features, index], rank, slice(first, self.widths[rank])))

    def start(self, pooled: Tensor, batches: list[int]) -> Callable[[], tuple[Tensor, ...]]:
        """``pooled`` has a row for each sample of every rank. Returns a function that waits for each strip."""
        trip = _Trip(self, pooled.shape[1], batches)
        arriving = _buffer(sum(trip.from_holders), pooled.device)
        work = exchange(arriving, pooled.detach().view(-1), trip.from_holders, trip.to_owners)

        def wait() -> tuple[Tensor, ...]:
            work.wait()
            strips: tuple[Tensor, ...] = _Arrival.apply(pooled, arriving, trip)
            return strips

        return wait


class _Trip:
    """The sizes of one exchange, in which holders pool and owners have the samples."""

    def __init__(self, homing: Homing, width: int, batches: list[int]) -> None:
        self.homing, self.batch = homing, batches[dist.get_rank()]
        self.pooled_shape = sum(batches), width
        self.to_owners = [batch * width for batch in batches]
        self.from_holders = [self.batch * width for width in homing.widths]

    def strips_of(self, buffer: Tensor) -> list[Tensor]:
        widths, starts = self.homing.widths, list(accumulate(self.from_holders, initial=0))
        return [
            buffer.as_strided(
                (self.batch, columns.stop - columns.start), (widths[rank], 1), starts[rank] + columns.start
            )
            for _, rank, columns in self.homing.strips
        ]


class _Arrival(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pooled: Tensor, arrived: Tensor, trip: _Trip) -> tuple[Tensor, ...]:
        ctx.trip = trip
        # As views, they could not be changed in place.
        return tuple(strip.detach() for strip in trip.strips_of(arrived))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        trip, device = ctx.trip, grads[0].device
        leaving, arriving = _buffer(sum(trip.from_holders), device), _buffer(sum(trip.to_owners), device)
        for grad, strip in zip(grads, trip.strips_of(leaving), strict=True):
            # DDP averages the dense gradients over the ranks.
            torch.mul(grad.detach(), 1 / dist.get_world_size(), out=strip)
        work = exchange(arriving, leaving, trip.to_owners, trip.from_holders)
        # The next node only records this gradient, so it can travel until the step. Anomaly mode reads it at once.
        if torch.is_anomaly_enabled():
            work.wait()
        else:
            trip.homing.gradients.expect(work)
        return arriving.view(trip.pooled_shape), None, None


def _buffer(size: int, device: torch.device) -> Tensor:
    return host.output((size,)) if device.type == "cpu" else torch.empty(size, dtype=torch.float32, device=device)
