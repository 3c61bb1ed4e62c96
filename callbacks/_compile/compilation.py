"""What the two compile callbacks share: the call of ``torch.compile``, and the count of what it did."""

import pkgutil
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch._dynamo.utils import counters, graph_break_reasons

from lightning_rec._compat.torch import INTENDED_BREAK

F = TypeVar("F", bound=Callable[..., Any])

_QUIET_STEPS = 10
_SKIPPED_FOR_A_LOOP = re.compile(r"graph break in loop.*frame skipped: ([^\n]+)", re.DOTALL)


def resolve_backend(backend: str | Callable[..., Any], mode: str | None) -> str | Callable[..., Any]:
    """A function may be given by its import path, which is how it stands in a config file."""
    if isinstance(backend, str) and "." in backend:
        try:
            return cast(Callable[..., Any], pkgutil.resolve_name(backend))
        except (AttributeError, ImportError, ValueError) as error:
            raise ValueError(f"`backend` got {backend!r}, which cannot be imported: {error}") from error
    if isinstance(backend, str) and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(
            f"`backend` got {backend!r}, which torch.compile does not know. Use one of "
            f"{', '.join(torch.compiler.list_backends())}, aot_eager, or a function."
        )
    if backend == "inductor" and mode is not None and mode not in (modes := torch._inductor.list_mode_options()):
        raise ValueError(f"`mode` got {mode!r}. Use one of {', '.join(modes)}.")
    return backend


def with_own_cache(function: F) -> F:
    """A copy of the function. Dynamo keeps its graphs, and its limit on them, with the code object."""
    original = cast(FunctionType, function)
    code = original.__code__.replace()
    return cast(F, FunctionType(code, original.__globals__, closure=original.__closure__))


@dataclass
class Compilation:
    """What one callback has compiled in one fit."""

    name: str
    graphs: int = 0
    breaks: dict[str, str] = field(default_factory=dict)
    """The cause at each place, without the breaks that are intended."""
    seconds: float = 0.0
    """The length of the calls that compiled something."""
    remarks: list[str] = field(default_factory=list)
    _steps: int = 0
    _last_busy_step: int = 0
    _logged: bool = False

    @contextmanager
    def watch(self, strict: bool = False) -> Iterator[None]:
        """Count what is compiled within the block. Dynamo's counters are those of the whole process."""
        graphs, frames, breaks = (
            counters["stats"]["unique_graphs"],
            counters["frames"]["total"],
            len(graph_break_reasons),
        )
        failures, start = counters["unimplemented"].copy(), time.perf_counter()
        yield
        if counters["frames"]["total"] == frames:
            return
        self.graphs += counters["stats"]["unique_graphs"] - graphs
        self.seconds += time.perf_counter() - start
        self._last_busy_step = self._steps
        for found in graph_break_reasons[breaks:]:
            if INTENDED_BREAK not in found.reason:
                place = "".join(f" at {frame.filename}:{frame.lineno}" for frame in found.user_stack[-1:])
                self.breaks.setdefault(place, f"{found.reason.strip().splitlines()[0]}{place}")
        for message in counters["unimplemented"] - failures:
            if skipped := _SKIPPED_FOR_A_LOOP.search(message):
                cause = f"{skipped[1]} runs eagerly, because it has a graph break, such as a lookup, in a loop"
                self.breaks[skipped[1]] = cause
                if strict:
                    raise RuntimeError(
                        f"{self.name} has fullgraph=True, but {cause}. Unroll the loop, or set fullgraph=False."
                    )

    def end_step(self) -> None:
        self._steps += 1
        if self._steps - self._last_busy_step > _QUIET_STEPS:
            self.log_once()

    def log_once(self) -> None:
        if self._logged or not self._steps:
            return
        self._logged = True
        summary = f"{self.name}: graphs {self.graphs}, breaks {len(self.breaks)}, compile time {self.seconds:.1f} s"
        rank_zero_info("\n  ".join([summary, *self.breaks.values(), *self.remarks]))
