"""Sends the bags of table-wise tables to the ranks that hold them."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.tables.jagged_ids import JaggedIds, offsets_of


class InputDist:
    """``holders`` gives the rank of each feature's table."""

    def __init__(self, holders: Sequence[int], ranks: Ranks) -> None:
        self.ranks = ranks
        self.features: list[list[int]] = [[] for _ in range(ranks.size)]
        """Those that each rank holds."""
        self.runs: list[list[tuple[int, int]]] = [[] for _ in self.features]
        """The same, as the starts and ends of runs of neighbours."""
        for rank, group in groupby(range(len(holders)), holders.__getitem__):
            run = list(group)
            self.features[rank] += run
            self.runs[rank].append((run[0], run[-1] + 1))
        self.held = len(self.features[ranks.rank])
        self.order = sorted(range(len(self.features)), key=ranks.rank.__eq__)


class PendingInputDist:
    """One batch's bags. Making it starts the exchange of sizes. Then come `send` and `receive`."""

    batches: list[int]
    """Each rank's batch size, once `send` has run."""

    def __init__(self, plan: InputDist, bags: JaggedIds) -> None:
        self._plan, self._bags = plan, bags
        batch, counts = bags.batch, bags.counts
        self._leaving = [[batch, *(counts[feature] for feature in features)] for features in plan.features]
        sizes = torch.tensor([size for sizes in self._leaving for size in sizes], device=bags.ids.device)
        self._sizes = _Message(plan.ranks, sizes, list(map(len, self._leaving)), [1 + plan.held] * len(plan.features))

    def send(self) -> None:
        """For each rank, one message has its lengths and then its ids. Weights go in a second."""
        plan, bags = self._plan, self._bags
        self._arriving: list[list[int]] = self._sizes.wait().view(len(plan.features), -1).tolist()
        self.batches = [sizes[0] for sizes in self._arriving]
        lengths, batch, bounds = bags.offsets.diff(), bags.batch, bags.bounds
        parts = []
        for runs in plan.runs:
            parts += [lengths[start * batch : end * batch] for start, end in runs]
            parts += [bags.ids[bounds[start] : bounds[end]] for start, end in runs]
        both = self._leaving, self._arriving
        self._ids = _Message(
            plan.ranks, torch.cat(parts), *([n * len(ids) + sum(ids) for n, *ids in sizes] for sizes in both)
        )
        if bags.weights is not None:
            parts = [bags.weights[bounds[start] : bounds[end]] for runs in plan.runs for start, end in runs]
            self._weights = _Message(
                plan.ranks, torch.cat(parts).detach(), *([sum(ids) for _, *ids in sizes] for sizes in both)
            )

    def receive(self) -> JaggedIds | None:
        """The bags of this rank's features, if it has any: for the other ranks' samples in turn, then for its own."""
        held, words = self._plan.held, self._ids.wait()
        weights = None if self._bags.weights is None else self._weights.wait()
        if not held:
            return None
        parts = words.split_with_sizes([size for batch, *ids in self._arriving for size in (held * batch, *ids)])
        order = self._plan.order
        lengths = [parts[rank * (held + 1)].view(held, self.batches[rank]) for rank in order]
        ids = torch.cat([parts[rank * (held + 1) + 1 + feature] for feature in range(held) for rank in order])
        if weights is not None:
            parts = weights.split_with_sizes([count for _, *counts in self._arriving for count in counts])
            weights = torch.cat([parts[rank * held + feature] for feature in range(held) for rank in order])
        _, *counts = map(sum, zip(*self._arriving, strict=True))
        offsets = offsets_of(torch.cat(lengths, dim=1).view(-1))
        return JaggedIds(ids, held, offsets, weights, list(accumulate(counts, initial=0)))


def all_to_all(
    ranks: Ranks, arriving: Tensor, leaving: Tensor, arriving_sizes: list[int], leaving_sizes: list[int]
) -> dist.Work:
    work = dist.all_to_all_single(arriving, leaving, arriving_sizes, leaving_sizes, ranks.group, async_op=True)
    return cast(dist.Work, work)


class _Message:
    def __init__(self, ranks: Ranks, leaving: Tensor, leaving_sizes: list[int], arriving_sizes: list[int]) -> None:
        self._arriving = leaving.new_empty(sum(arriving_sizes))
        self._work = all_to_all(ranks, self._arriving, leaving, arriving_sizes, leaving_sizes)

    def wait(self) -> Tensor:
        self._work.wait()
        return self._arriving
