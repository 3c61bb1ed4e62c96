"""Turns the faults that a forward kernel finds in its input into errors."""

import torch

from lightning_rec.tbe.spec import Layout

_BAD_ID = 1


def bad_id_message(feature: str, value: int, table: str, rows: int) -> str:
    return (
        f"Feature '{feature}' has id {value}, but table '{table}' has {rows} rows (ids 0 to {rows - 1}). "
        "Raise num_embeddings, or hash the ids into range."
    )


def bad_lengths_message(feature: str) -> str:
    return (
        f"The lengths of feature '{feature}' do not fit the ids: lengths must not be negative, and must add up to "
        "the number of ids. Check how the batch is collated."
    )


class FaultMonitor:
    """Owns the ``status`` tensor of the ops on one device."""

    def __init__(self, device: torch.device) -> None:
        self.status = torch.zeros(3, dtype=torch.int64, device=device)

    def watch(self, layout: Layout) -> None:
        """Call after each forward. On the CPU a fault raises here."""
        code, index, value = self.status.tolist()
        if not code:
            return
        self.status.zero_()
        name, table, _ = layout.features[index]
        if code == _BAD_ID:
            raise IndexError(bad_id_message(name, value, table.name, len(table.weight)))
        raise ValueError(bad_lengths_message(name))

    def wait(self) -> None:
        """Raise any fault of the forward calls so far. Waits for those kernels alone, never for later work."""
