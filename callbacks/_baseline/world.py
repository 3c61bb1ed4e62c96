"""The few collectives that the comparison needs, under any data-parallel strategy."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    size: int
    device: torch.device

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def union(self, ids: Tensor) -> Tensor:
        """The sorted ids that any rank has."""
        everyones = [ids] if self.size == 1 else self.gather(ids.cpu())
        distinct: Tensor = torch.cat(everyones).to(self.device).unique()
        return distinct

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1 and tensor.numel():
            dist.all_reduce(tensor)
        return tensor
