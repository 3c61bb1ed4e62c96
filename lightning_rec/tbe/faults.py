"""Turns the faults that a forward kernel finds in its input into errors.

They are in ``status``, an int64 ``[4]`` on the device: a code, the feature, the id or the bag, and the layout's number.
Forward reads nothing out of bounds, and leaves one fault there. No update does anything while the code is not 0, so
the host need not wait for the verdict, and learns of it a step or two later.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lightning_rec._common import devices
from lightning_rec.tbe.spec import Layout

_BAD_ID, _BAD_OFFSETS, _CHANGED_UNSEEN = 1, 2, 3
MOST_AHEAD = 3
"""Steps that the host may queue before it waits. More would gain nothing, and each holds a batch on the device."""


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
    status: devices.Download
    batch: str | None
    undo: list[Callable[[], None]]


class FaultMonitor:
    """Owns the ``status`` of one device. On CUDA, forward calls must not overlap."""

    def __init__(self, device: torch.device) -> None:
        # The kernel may be built during validation and then used for training.
        with torch.inference_mode(False):
            self.status = torch.zeros(4, dtype=torch.int64, device=device)
        self.is_late = devices.runs_ahead(device)
        self.unreported = False
        """Whether a kernel that can find a fault has been queued since the last report."""
        self._batch: str | None = None
        self._layouts = WeakValueDictionary[int, Layout]()
        self._pending: deque[_Report] = deque()

    def watch(self, layout: Layout) -> None:
        """Call after each forward. A fault raises here on the CPU, and on CUDA in `poll` or `wait`."""
        self._layouts[layout.number] = layout
        if self.is_late:
            self.unreported = True
        else:
            self._raise_any(self.status.tolist(), None)

    def forbid(self, changed: Tensor) -> None:
        """Make it a fault if this flag on the device says that ids have changed since they were read ahead."""
        code = self.status[0]
        code.copy_(code.where(code > 0, changed * _CHANGED_UNSEEN))
        self.unreported = True

    def start(self, batch: str | None) -> None:
        """Say which batch the following lookups are of."""
        self.poll()
        self._batch = batch

    def poll(self) -> None:
        """Ask for the verdict on the lookups so far, and raise any fault that has arrived."""
        if devices.is_capturing():
            return
        if self.unreported:
            self.unreported = False
            self._pending.append(_Report(devices.Download(self.status), self._batch, []))
        while self._pending and (len(self._pending) > MOST_AHEAD or self._pending[0].status.has_arrived):
            self._read_oldest()

    def wait(self) -> None:
        """Raise any fault of the lookups so far."""
        self.poll()
        while self._pending:
            self._read_oldest()

    def if_skipped(self, undo: Callable[[], None]) -> None:
        """Call this should the device turn out to have skipped the update that follows the last `poll`."""
        if self._pending:
            self._pending[-1].undo.append(undo)

    def _read_oldest(self) -> None:
        # A fault stays in `status`, so the first report that shows it is of the batch that caused it.
        self._raise_any(self._pending[0].status.wait(), self._pending[0].batch)
        self._pending.popleft()

    def _raise_any(self, status: list[int], batch: str | None) -> None:
        code, index, value, number = status
        if not code:
            return
        self.status.zero_()
        while self._pending:
            for undo in reversed(self._pending.pop().undo):
                undo()
        where = "" if batch is None else f" That was in {batch}, and no weight has changed since."
        if code == _CHANGED_UNSEEN:
            raise RuntimeError(
                "The step changed a batch's ids through `.data` or another library, after they had been read ahead. "
                f"Change them with torch's own operations, under torch.no_grad() if need be.{where}"
            )
        name, table, _ = self._layouts[number].features[index]
        if code == _BAD_ID:
            raise IndexError(bad_id_message(name, value, table.name, len(table.weight)) + where)
        raise ValueError(bad_lengths_message(name) + where)
