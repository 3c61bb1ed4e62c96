"""Tells the user, once, if sweeps take most of a step."""

import logging
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero

from lightning_rec._common.ranks import Ranks
from lightning_rec.strategies.tables.table import ShardedTable

_WINDOW = 10
_STEPS_WATCHED = 400
"""Sweeps grow until the first rows come to rest."""


class SweepMeter:
    """Times one optimizer's sweeps against the time from each to the next. It never waits, for a GPU or for a rank."""

    def __init__(self, ranks: Ranks, swept: Sequence[ShardedTable]) -> None:
        elements = Counter[int]()
        for shard in (shard for table in swept for shard in table.placement.shards):
            elements[shard.rank] += shard.rows * shard.width
        # The rank with the most to sweep speaks for all, since the others wait for it.
        self._left = _STEPS_WATCHED if elements.most_common(1)[0][0] == ranks.rank else 0
        self._on_cuda = ranks.device.type == "cuda"
        self._largest = max(swept, key=lambda table: table.rows * table.width).name
        self._spans: list[tuple[Any, Any]] = []

    @contextmanager
    def timing(self) -> Iterator[None]:
        if not self._left:
            yield
            return
        self._left -= 1
        if len(self._spans) > _WINDOW and (not self._on_cuda or self._spans[_WINDOW][1].query()):
            self._judge(self._spans[: _WINDOW + 1])
            del self._spans[:_WINDOW]
        start = self._now()
        yield
        self._spans.append((start, self._now()))

    def _now(self) -> Any:
        if not self._on_cuda:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def _between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) if self._on_cuda else end - start)

    def _judge(self, spans: Sequence[tuple[Any, Any]]) -> None:
        share = statistics.median(
            self._between(start, end) / self._between(start, next_start)
            for (start, end), (next_start, _) in pairwise(spans)
        )
        if share > 0.5:
            self._left = 0
            logging.getLogger(rank_zero.__name__).info(
                f"Sweeps take {share:.0%} of a step: they update the rows that a batch leaves out, as torch does under "
                "Adam, momentum and weight decay. RecShardedStrategy(lazy_updates=True), or "
                f"lazy_updates=['{self._largest}'], leaves those rows alone. That is faster, and gives other numbers."
            )
