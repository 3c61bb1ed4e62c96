"""Leaves ``grad`` after a replay as the eager step would, for hooks, and for an eager step that adds to it."""

from collections.abc import Sequence
from dataclasses import replace
from operator import is_

from torch import Tensor

from lightning_rec.strategies.fused_optim.recorded_grad import RecordedGrad
from lightning_rec.strategies.fused_optim.table_gradient import TableGradient
from lightning_rec.strategies.tables.table import unguarded
from lightning_rec.tbe.spec import Lookup


class GradientState:
    """The parameters' gradients as they are now. A table's is a record that later steps add to, so it is copied."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self.grads = [parameter.grad for parameter in parameters]
        self._recorded = {place: _copy(grad) for place, grad in enumerate(self.grads) if type(grad) is RecordedGrad}
        self._shown = {place: _copy(grad) for place, grad in self._recorded.items()}

    def lookups(self) -> set[Lookup]:
        return {lookup for grad in self._recorded.values() for lookup in grad.record.recorded.lookups}

    def tensors(self) -> list[Tensor]:
        dense = [self._recorded[p].record.dense_values if p in self._recorded else g for p, g in enumerate(self.grads)]
        return [tensor for tensor in dense if tensor is not None]

    def show(self) -> None:
        for place in self._edited():
            self._shown[place] = _copy(self._recorded[place])
        for shown in self._shown.values():
            shown.record.squares = None
        with unguarded():
            for parameter, grad in zip(self._parameters, self._to_show(), strict=True):
                parameter.grad = grad

    def is_shown(self) -> bool:
        """Whether nobody has replaced a gradient since `show`, or changed a table's."""
        return not self._edited() and all(map(is_, [p.grad for p in self._parameters], self._to_show()))

    def _to_show(self) -> list[Tensor | None]:
        return list(map(self._shown.get, range(len(self.grads)), self.grads))

    def _edited(self) -> list[int]:
        return [
            place
            for place, grad in self._shown.items()
            if grad.record.edits or grad.record.dense_values is not self._recorded[place].record.dense_values
        ]


def _copy(grad: RecordedGrad) -> RecordedGrad:
    record = TableGradient(grad.record.table, grad.record.dense_values)
    record.recorded = replace(grad.record.recorded, lookups=list(grad.record.recorded.lookups))
    return RecordedGrad(record, grad.owner)
