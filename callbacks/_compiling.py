"""What the two compile callbacks share: the call of ``torch.compile``, and the count of what it did."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch._dynamo.utils import counters

F = TypeVar("F", bound=Callable[..., Any])

INTENDED_BREAK = "lightning_rec runs this call eagerly"

_QUIET_STEPS = 10


def check_backend(backend: str | Callable[..., Any], mode: str | None) -> None:
    if isinstance(backend, str) and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(
            f"`backend` got {backend!r}, which torch.compile does not know. Use one of "
            f"{', '.join(torch.compiler.list_backends())}, aot_eager, or a function."
        )
    if (
        backend == "inductor"
        and mode is not None
        and mode not in (modes := torch._inductor.list_mode_options())
    ):
        raise ValueError(f"`mode` got {mode!r}. Use one of {', '.join(modes)}.")


def with_own_cache(function: F) -> F:
    """A copy of the function. Dynamo keeps its graphs, and its limit on their number, with the code object."""
    original = cast(FunctionType, function)
    code = original.__code__.replace()
    return cast(F, FunctionType(code, original.__globals__, closure=original.__closure__))


@dataclass
class Compilation:
    """What one callback has compiled in one fit."""

    name: str
    graphs: int = 0
    breaks: Counter[str] = field(default_factory=Counter)
    """By cause, without those that are intended."""
    seconds: float = 0.0
    """The length of the calls that compiled something."""
    remarks: list[str] = field(default_factory=list)
    _steps: int = 0
    _last_busy_step: int = 0
    _logged: bool = False

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Count what is compiled within the block. Dynamo's counters are those of the whole process."""
        graphs, breaks, start = (
            counters["stats"]["unique_graphs"],
            counters["graph_break"].copy(),
            time.perf_counter(),
        )
        yield
        new_graphs = counters["stats"]["unique_graphs"] - graphs
        for message, count in (counters["graph_break"] - breaks).items():
            if INTENDED_BREAK not in message:
                self.breaks[message.strip().partition("\n")[0]] += count
        if new_graphs:
            self.graphs += new_graphs
            self.seconds += time.perf_counter() - start
            self._last_busy_step = self._steps

    def end_step(self) -> None:
        self._steps += 1
        if self._steps - self._last_busy_step > _QUIET_STEPS:
            self.log_once()

    def log_once(self) -> None:
        if self._logged or not self._steps:
            return
        self._logged = True
        summary = f"{self.name}: graphs {self.graphs}, breaks {self.breaks.total()}, compile time {self.seconds:.1f} s"
        causes = [f"{count} x {cause}" for cause, count in self.breaks.items()]
        rank_zero_info("\n  ".join([summary, *causes, *self.remarks]))
