"""Turns the faults that a forward kernel finds in its input into errors."""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rec.tbe.spec import Layout

_BAD_ID = 1


def bad_id_message(feature: str, value: int, table: str, rows: int) -> str:
    return (
        f"Feature '{feature}' has id {value}, but table '{table}' has {rows} rows (ids 0 to {rows - 1}). "
        "Raise num_embeddings, or hash the ids into range."
    )


def bad_lengths_message(feature: str) -> str:
    return (
        f"The lengths of feature '{feature}' do not fit the ids: lengths must not be negative, and must "
        "add up to the number of ids. Check how the batch is collated."
    )


class _Report(NamedTuple):
    """``status`` as it was right after one forward, on its way to pinned memory."""

    status: Tensor
    arrived: torch.cuda.Event


class FaultMonitor:
    """Owns the ``status`` tensor of the ops on one device. On CUDA, forward calls must not overlap."""

    def __init__(self, device: torch.device) -> None:
        # The kernel may be built during validation and then used for training.
        with torch.inference_mode(False):
            self.status = torch.zeros(3, dtype=torch.int64, device=device)
        self._pending: deque[tuple[Layout, _Report]] = deque()
        self._spare: list[_Report] = []

    def watch(self, layout: Layout) -> None:
        """Call after each forward. A fault raises here on the CPU, and on CUDA in a later call or a wait."""
        if not self.status.is_cuda:
            self._raise_any(self.status, layout)
            return
        while self._pending and self._pending[0][1].arrived.query():
            self._read_oldest()
        report = self._spare.pop() if self._spare else _new_report()
        report.status.copy_(self.status, non_blocking=True)
        report.arrived.record(torch.cuda.current_stream(self.status.device))
        self._pending.append((layout, report))

    def wait(self) -> None:
        """Raise any fault of the forward calls so far. Waits for those kernels alone, not for later work."""
        while self._pending:
            self._pending[0][1].arrived.synchronize()
            self._read_oldest()

    def _read_oldest(self) -> None:
        # A fault stays in `status`, so the first report that shows it has the layout that caused it.
        layout, report = self._pending.popleft()
        self._spare.append(report)
        self._raise_any(report.status, layout)

    def _raise_any(self, status: Tensor, layout: Layout) -> None:
        code, index, value = status.tolist()
        if not code:
            return
        self.status.zero_()
        self._pending.clear()
        name, table, _ = layout.features[index]
        if code == _BAD_ID:
            raise IndexError(bad_id_message(name, value, table.name, len(table.weight)))
        raise ValueError(bad_lengths_message(name))


@torch.inference_mode(False)
def _new_report() -> _Report:
    return _Report(torch.empty(3, dtype=torch.int64, device="cpu", pin_memory=True), torch.cuda.Event())
