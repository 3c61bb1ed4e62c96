"""Names the parts of a step for whichever profiler is running."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

Span = AbstractContextManager[Any]

_NOTHING = nullcontext()
_profile: Callable[[str], Span] | None = None


def report_to(profile: Callable[[str], Span] | None) -> None:
    """``profile`` is that of a Trainer's profiler, for the length of its run."""
    global _profile
    _profile = profile


def span(part: str) -> Span:
    """Spans of one name must not nest."""
    if _profile is not None:
        return _profile(f"rec_sharded: {part}")
    is_watched = torch.autograd.profiler._is_profiler_enabled
    return torch.profiler.record_function(f"rec_sharded: {part}") if is_watched else _NOTHING
