"""Replays a batch, takes that back, runs the batch eagerly, and compares the two.

No table is copied. A replay that updates nothing shows which rows the batch reaches, and the one that counts leaves out
the sweep, so those rows are all that it changes.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_rec._common.random_state import RandomState
from lightning_rec.callbacks._capture.buffers import FlatBatch
from lightning_rec.callbacks._capture.gradients import GradientState
from lightning_rec.callbacks._capture.recording import Recording
from lightning_rec.strategies.fused_optim.updates import PreparedStep
from lightning_rec.tbe.faults import FaultMonitor
from lightning_rec.tbe.scalars import Skip

_OF_AN_OUTPUT, _OF_A_CHANGE = 1e-4, 0.01
"""Both runs have the same kernels, but some of those add in any order, and Adam magnifies what that does to noise."""


class _Part(NamedTuple):
    """A tensor that the step may change, or some rows of one."""

    kind: str
    name: str
    tensor: Tensor
    rows: Tensor | None = None

    def read(self) -> Tensor:
        return self.tensor.detach().clone() if self.rows is None else self.tensor.detach()[self.rows]

    def write(self, values: Tensor) -> None:
        # Through `data`, so that nothing takes it for an edit.
        self.tensor.data[... if self.rows is None else self.rows] = values


class Trial:
    """Make it before the eager step, and ask for `difference` after that. ``tensors`` are all but the fused tables."""

    def __init__(
        self,
        recording: Recording,
        index: int,
        flat: FlatBatch,
        steps: Sequence[PreparedStep],
        tensors: Mapping[str, Tensor],
        faults: FaultMonitor,
    ) -> None:
        trained = set(map(id, recording.parameters))
        self._parts = [_Part("weight" if id(t) in trained else name, f"`{name}`", t) for name, t in tensors.items()]
        self._parts += _dense_parts(steps, set(map(id, tensors.values())))
        # The graphs add to gradients of their own, unless those are zeroed in place.
        shared = [_Part("", "", grad) for grad in GradientState(recording.parameters).tensors()]

        def replay(skip: Skip, also: Sequence[_Part]) -> list[Tensor]:
            parts = [*self._parts, *also]
            before = [part.read() for part in parts]
            with RandomState(faults.status.device).replayed():
                recording.launch(index, flat, steps, skip)
            after = [part.read() for part in self._parts]
            for part, values in zip(parts, before, strict=True):
                part.write(values)
            faults.wait()
            self._before = before[: len(after)]
            return after

        if steps:
            earlier = recording.phases[index - 1].gradients.tensors() if index else []
            replay(Skip.ALL, [*shared, *(_Part("", "", grad) for grad in earlier)])
            self._parts += _table_parts(steps)
        self._replayed = replay(Skip.SWEEP, shared)
        self._outputs = [tensor.clone() for tensor in _tensors_in(recording.phases[index].output)]
        self._logged = [tensor.clone() for tensor in recording.phases[index].calls.tensors()]

    def difference(self, output: Any, logged: Sequence[Tensor]) -> str | None:
        """What the replay got wrong, if anything."""
        outputs = _tensors_in(output)
        if len(outputs) != len(self._outputs) or not all(map(_is_close, self._outputs, outputs)):
            return "the step's output"
        if not all(any(_is_close(replayed, each) for each in logged) for replayed in self._logged):
            return "what the step logs"
        errors, of_kind = [], defaultdict[str, float](float)
        for part, before, replayed in zip(self._parts, self._before, self._replayed, strict=True):
            eager = part.read()
            errors.append(_distance(replayed, eager))
            of_kind[part.kind] += _distance(before, eager) ** 2
        # Threads fill a hash index in any order.
        each = [pair for pair in zip(self._parts, errors, strict=True) if not pair[0].name.endswith("index.buckets`")]
        return next((part.name for part, error in each if not error <= _OF_A_CHANGE * of_kind[part.kind] ** 0.5), None)


def _dense_parts(steps: Sequence[PreparedStep], known: Collection[int]) -> Iterator[_Part]:
    for step in steps:
        weights = {id(weight) for _, pairs in step.dense_groups for weight, _ in pairs}
        grads = {id(grad) for _, pairs in step.dense_groups for _, grad in pairs}
        for tensors, _ in step.dense.calls.values() if step.dense else ():
            for tensor in (t for t in tensors if id(t) not in grads and id(t) not in known):
                kind = "weight" if id(tensor) in weights else "state"
                yield _Part(kind, f"the {kind} of a dense layer", tensor)


def _table_parts(steps: Sequence[PreparedStep]) -> Iterator[_Part]:
    for gradient, step in (update for prepared in steps for update in prepared.updates):
        table, ids = gradient.table, []
        for lookup in gradient.lookups:
            bounds = lookup.offsets[:: max((len(lookup.offsets) - 1) // len(lookup.layout.features), 1)].tolist()
            spans = zip(lookup.layout.readers, bounds, bounds[1:], strict=False)
            ids += [lookup.ids[start:end] for reader, start, end in spans if reader is table]
        rows = torch.cat([table.weight.new_empty(0, dtype=torch.int64), *ids]).unique()
        rows = rows[rows >= 0]
        yield _Part("rows", f"table '{table.name}'", table.weight, rows)
        yield from (_Part("their state", f"the state of table '{table.name}'", state, rows) for state in step.state)
        if step.idle:
            yield _Part(f"stamps of {table.name}", f"the stamps of table '{table.name}'", step.idle.stamps, rows)


def _tensors_in(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _distance(one: Tensor, other: Tensor) -> float:
    """Equal infinities and NaNs are no distance apart."""
    same = (one == other) | (one.isnan() & other.isnan())
    return float((one.double() - other.double()).masked_fill_(same, 0).norm())


def _is_close(replayed: Tensor, eager: Tensor) -> bool:
    rounding = torch.finfo(eager.dtype).eps if eager.is_floating_point() else 0.0
    size = float(eager.detach().double().nan_to_num(0, 0, 0).norm())
    return replayed.shape == eager.shape and _distance(replayed, eager.detach()) <= max(_OF_AN_OUTPUT, rounding) * size


def noting(logged: list[Tensor], method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Goes around an eager step's logs and metrics."""
    logged += [tensor.detach().clone() for tensor in _tensors_in((args, kwargs))]
    return method(*args, **kwargs)
