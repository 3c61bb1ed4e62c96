"""What the strategy asks of a kernel."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from lightning_rec.tbe.spec import Gradient, Lookup, Rule, Step, Table


class Backend(Protocol):
    """Holds some tables of one device, looks them up and updates them.

    Its weights and state are contiguous tensors, so our kernel can always stand in: it takes the norms, the lookups
    of other layouts, and the steps that a backend does not support.
    """

    checks_its_input: bool
    """Whether `forward` reports bad ids and offsets. If not, the caller must."""
    reads_strips: bool
    """Whether there may be gaps between the rows of a gradient."""

    def allocate(self, table: Table, present: Tensor | None = None) -> Tensor:
        """Memory in the shape of ``table.weight``. It may be ``present``, a tensor that fits and holds the values."""

    def state(self, table: Table, rule: Rule) -> Sequence[Tensor]:
        """The memory in which the backend must keep the rule's state, if any. Each is ``[rows, state width]``."""

    def supports(self, table: Table, step: Step) -> bool:
        """Whether `update` can take this step."""

    def forward(self, lookup: Lookup, training: bool = False) -> Tensor:
        """Look up every feature in one call. ``training`` says that an update is likely to follow."""

    def update(self, updates: Sequence[tuple[Gradient, Step]]) -> None:
        """Sum each gradient per distinct row and apply its step in place."""
