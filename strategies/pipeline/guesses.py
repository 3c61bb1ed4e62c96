"""Decides whether a call's arguments are those that were read ahead for it."""

import torch
from torch import Tensor

from lightning_rec.strategies.lookup.adapters import Call
from lightning_rec.tbe.faults import FaultMonitor

_STEPS_ON_TRIAL = 2
_AS_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Guess:
    """A call as the batch stood before its step."""

    def __init__(self, call: Call, with_marks: bool) -> None:
        self.call, self.marks = call.copy(), _marks(call) if with_marks else None


class Matcher:
    """It compares values, because a write through NumPy or ``.data`` leaves no other trace.

    On a GPU that means waiting. So once some steps have shown no such write, it goes by the tensors' places and
    versions, and leaves the values to the device, where a difference is a fault that stops the update.
    """

    def __init__(self, faults: FaultMonitor) -> None:
        self._faults, self._honest_steps = faults, 0
        self.uses_marks = faults.is_late
        self._differences: list[Tensor] = []

    def matches(self, guess: Guess, call: Call) -> bool:
        if not self.uses_marks:
            return guess.call.equals(call)
        if guess.call.options != call.options or guess.marks != _marks(call):
            return False
        if self._honest_steps < _STEPS_ON_TRIAL:
            self.uses_marks = guess.call.equals(call)
            return self.uses_marks
        pairs = zip(guess.call.tensors, call.tensors, strict=True)
        self._differences += [_bits(a) != _bits(b) for a, b in pairs if a is not None and b is not None]
        return True

    def end_step(self) -> None:
        self._honest_steps += 1
        if self._differences:
            differences, self._differences = self._differences, []
            self._faults.forbid(torch.cat(list(map(Tensor.flatten, differences))).any())


def _marks(call: Call) -> list[object]:
    # Views share their version. An inference tensor has none, but neither is it a part of the batch.
    return [
        t
        if t is None
        else t.is_inference() or (t.data_ptr(), t.shape, t.stride(), t.dtype, t._version, t.requires_grad)
        for t in call.tensors
    ]


def _bits(tensor: Tensor) -> Tensor:
    """In which NaN equals itself."""
    return tensor.view(_AS_BITS[tensor.itemsize]) if tensor.is_floating_point() else tensor
