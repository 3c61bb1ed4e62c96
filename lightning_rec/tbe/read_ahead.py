"""Asks for the pages that a lookup in tables on disk is going to touch."""

import resource
import threading
from array import array
from collections import deque

from torch import Tensor

from lightning_rec.tbe import host
from lightning_rec.tbe.spec import Layout
from lightning_rec.tbe.storage import Disk

_PATIENCE = 8


class ReadAhead:
    """Asking costs a system call for each page, so it stops once the disk has not been needed for some lookups."""

    def __init__(self, layout: Layout) -> None:
        self._tables = layout.readers
        self._disks = [table.storage for table in layout.tables if isinstance(table.storage, Disk)]
        self._faults, self._left = _major_faults(), _PATIENCE
        self._asked: deque[Tensor] = deque(maxlen=2)

    def early(self, ids: Tensor, offsets: Tensor) -> None:
        """For a later training step, on another thread."""
        if self._is_cold():
            self._asked.append(ids)
            threading.Thread(target=self._ask, args=(ids, offsets, True), name="lightning_rec read-ahead").start()

    def now(self, ids: Tensor, offsets: Tensor, training: bool) -> None:
        for disk in self._disks if training else ():
            disk.before_scattered_writes()
        if not any(ids is asked for asked in self._asked) and self._is_cold():
            self._ask(ids, offsets, training)

    def _is_cold(self) -> bool:
        before, self._faults = self._faults, _major_faults()
        self._left = _PATIENCE if self._faults > before else self._left - 1
        return self._left > 0

    def _ask(self, ids: Tensor, offsets: Tensor, with_state: bool) -> None:
        batch, blocks = (len(offsets) - 1) // len(self._tables), resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
        bounds = offsets[::batch].tolist() if batch else []
        for table, start, end in zip(self._tables, bounds, bounds[1:], strict=False):
            if isinstance(table.storage, Disk):
                own, weight = ids[start:end].contiguous(), table.weight.data_ptr()
                # The weights come first, since the lookup needs them before the update needs the state.
                matrices = sorted((m.data_ptr() != weight, m.data_ptr(), n) for m, n in table.storage.matrices.items())
                fields = array("q", [n for is_state, *rest in matrices if with_state or not is_state for n in rest])
                host.call(
                    "rec_ask_for_rows", fields.tobytes(), len(fields) // 2, len(table.weight), own.data_ptr(), len(own)
                )
        if resource.getrusage(resource.RUSAGE_THREAD).ru_inblock > blocks:
            self._left = _PATIENCE


def _major_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
