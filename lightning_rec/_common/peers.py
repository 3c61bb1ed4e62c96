"""Lets a table's module agree on something with its copies on the other ranks, under any strategy or none."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch.distributed as dist
from torch import nn

from lightning_rec._compat.torch import running_ddp_group

_given: ContextVar[tuple[dist.ProcessGroup | None] | None] = ContextVar("peers", default=None)


class Served:
    """A module that ``rec_sharded`` has taken over. Ranks that do not call it take part all the same."""

    def gather_with_peers(self, value: Any, then: str | None) -> Any:
        raise NotImplementedError

    def has_peers(self) -> bool:
        raise NotImplementedError


@contextmanager
def spanning(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Within this, plain modules have the ranks of that group for peers, as they do within DDP's forward."""
    token = _given.set((group,))
    try:
        yield
    finally:
        _given.reset(token)


def _group() -> tuple[dist.ProcessGroup | None] | None:
    ddp = running_ddp_group()
    return _given.get() or (None if ddp is None else (ddp,))


def has_peers(module: nn.Module) -> bool:
    if isinstance(module, Served):
        return module.has_peers()
    return (group := _group()) is not None and dist.get_world_size(*group) > 1


def gather(module: nn.Module, value: Any, then: str | None = None) -> Any:
    """Each rank's value, or None where a rank has not made this call.

    ``then`` names a method of the module, which every rank calls with that list. Its result is returned instead.
    """
    if isinstance(module, Served):
        return module.gather_with_peers(value, then)
    values = [value]
    if (group := _group()) is not None:
        values = [None] * dist.get_world_size(*group)
        dist.all_gather_object(values, value, *group)
    return values if then is None else getattr(module, then)(values)
