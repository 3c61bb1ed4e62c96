"""All that capturing asks of CUDA."""

import traceback
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from lightning_rec.callbacks._capture.probe import is_users

T = TypeVar("T")


class Uncapturable(Exception):
    """Its message completes "The step runs eagerly, because"."""


class Graphs:
    """Graphs that share their memory, and so must be replayed in the order of their capture."""

    def __init__(self, device: torch.device) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """What replays the work, and its result, whose tensors get their values from each replay."""
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        # A loader's thread may pin memory meanwhile, which the other modes forbid.
        with warnings.catch_warnings(), torch.cuda.graph(graph, self._pool, self._stream, "relaxed"):
            warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
            # torch then raises before it asks CUDA to wait, which would leave the capture beyond repair.
            torch.cuda.set_sync_debug_mode("error")
            try:
                result = work()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return graph.replay, result


def explain(error: Exception) -> Uncapturable:
    """Why a capture raised this, with the last line of the user's that it came through."""
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame)]
    place = "".join(f" at {frame.f_code.co_filename}:{line}" for frame, line in frames[-1:])
    if "synchronizing CUDA operation" in str(error):
        return Uncapturable(f"it waits for the GPU{place}, to read a value or a size, or to copy from the host")
    summary = str(error).strip().partition("\n")[0].rstrip(".")
    return Uncapturable(f"it could not be captured{place}: {summary}")
