"""The ranks of a run, and the small messages that keep them in step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

T = TypeVar("T")

_STATUS_SIZE = 12


@lru_cache(maxsize=1)
def control_group(world: object, timeout: timedelta | None) -> dist.ProcessGroup:
    """A gloo group over all ranks, made once for each default group. Its messages never wait for a GPU."""
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))


class StatusAllReduce:
    """An exchange in flight, of what each rank is about to do (its topic) and of a few flags."""

    def __init__(self, group: dist.ProcessGroup | None, tag: int, flags: Sequence[bool]) -> None:
        # Ballots all have one size, so that ranks which have drifted apart can tell, instead of hanging.
        self._votes = [tag, -tag, *map(int, flags)]
        self._work = None
        if group is not None:
            self._tensor = torch.tensor(self._votes + [0] * (_STATUS_SIZE - len(self._votes)))
            self._work = dist.all_reduce(self._tensor, dist.ReduceOp.MAX, group, async_op=True)

    def _result(self) -> list[int]:
        if self._work is not None:
            self._work.wait()
            self._work, self._votes = None, self._tensor.tolist()[: len(self._votes)]
        return self._votes

    def unanimous(self) -> bool:
        highest, negated_lowest, *_ = self._result()
        return highest == -negated_lowest

    def flags(self) -> list[bool]:
        """For each flag, whether any rank raised it."""
        return [bool(vote) for vote in self._result()[2:]]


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

    @classmethod
    def of_default_group(cls, device: torch.device) -> "Ranks":
        return cls(device, dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls(device)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add up the ranks' tensors, in place."""
        if self.size > 1 and tensor.numel():
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def vote(self, tag: int, *flags: bool) -> StatusAllReduce:
        return StatusAllReduce(self.control, tag, flags)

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
