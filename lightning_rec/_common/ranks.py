"""The ranks of a run, and the small messages that keep them in step."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

T = TypeVar("T")


def digest(*parts: object) -> int:
    """A number that is the same in every process, which ``hash`` is not. Seeds come from it, so it must not change."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


@lru_cache(maxsize=1)
def own_groups(world: object, timeout: timedelta | None) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
    """A control group and one for tensors, made once for each default group.

    The first is on gloo, so its messages never wait for a GPU. The second keeps exchanges apart from DDP's buckets,
    which ranks with different graphs send at different times.
    """
    control, tensors = (cast(dist.ProcessGroup, dist.new_group(None, timeout, backend)) for backend in ("gloo", None))
    return control, tensors


@dataclass(frozen=True)
class Ranks:
    """Every method is collective, and costs nothing on one rank."""

    device: torch.device
    rank: int = 0
    size: int = 1
    per_node: int = 1
    control: dist.ProcessGroup | None = None
    """Carries Python objects. None stands for the default group."""
    group: dist.ProcessGroup | None = None
    """Carries tensors. None stands for the default group."""

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add up the ranks' tensors, in place."""
        if self.size > 1 and tensor.numel():
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.control)
        return values

    def raise_together(self, error: Exception | None) -> None:
        """Raise on every rank if any has an error, naming the first such rank and its cause."""
        causes = self.gather(None if error is None else (_builtin_type(error), str(error)))
        if error is not None:
            raise error
        for rank, cause in enumerate(causes):
            if cause is not None:
                raise cause[0](f"Rank {rank} failed: {cause[1]}")

    def from_first(self, compute: Callable[[], T]) -> T:
        """Run ``compute`` on rank 0, and give its result or its error to every rank."""
        result: Any = None
        error = None
        if self.rank == 0:
            try:
                result = compute()
            except Exception as caught:
                error = caught
        self.raise_together(error)
        shared: T = self.gather(result)[0]
        return shared


def _builtin_type(error: Exception) -> type[Exception]:
    # An error's own class may not survive pickling, or take a message as its one argument.
    kinds = (IndexError, MemoryError, OSError, TypeError, ValueError)
    return next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
