"""Keeps track of the rows that steps leave out, so that a sweep can pass by those that no longer move.

With no gradient and no L2 decay, a row's step shrinks by a fixed ratio each time: under Adam, ``beta1 / sqrt(beta2)``.
After a *horizon* of steps, all that remain add up to less than fp32 resolves of the way that the row has come. From
then on the row is at rest. Its state would only be multiplied by the betas, and that can wait until it is needed.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_rec._common import devices
from lightning_rec.tbe.spec import NO_HORIZON, Coefficients, Idle, Rule, Step

_RESOLUTION = 2.0**-24
_SHORTEST_HORIZON = 32
"""Catching up changes the state's last bits. With this, reading it does not change a short run at all."""
_LONGEST_HORIZON = 2**20
MOST_MISSED = 2048
_NO_DECAYS = np.ones(2).tobytes()
_ELEMENTS_AT_ONCE = 2**18


def needs_sweep(rule: Rule, coefficients: Coefficients) -> bool:
    """Whether a gradient of zero changes a row or its state."""
    return rule not in (Rule.SGD, Rule.ADAGRAD, Rule.ROW_WISE_ADAGRAD) or coefficients.l2 != 0


def horizon_of(rule: Rule, c: Coefficients) -> int:
    """How many steps a row goes on moving after its last gradient, decoupled decay aside."""
    if c.l2 != 0 or (rule is not Rule.MOMENTUM and not c.eps):
        # Without eps, a row that never had a gradient takes a step of 0 / 0.
        return NO_HORIZON
    if rule is Rule.ADAM:
        ratio = c.beta1 / math.sqrt(c.beta2) if c.beta2 else math.inf
    else:
        ratio = c.beta2 if rule in (Rule.RMSPROP, Rule.RMSPROP_MOMENTUM) else c.beta1
    if not 0 <= ratio < 1:
        return NO_HORIZON
    steps = math.ceil(math.log(_RESOLUTION, ratio)) if ratio else 0
    return max(steps, _SHORTEST_HORIZON) if steps <= _LONGEST_HORIZON else NO_HORIZON


class Clock(NamedTuple):
    """Where a table stands in time. Tables that step together have equal ones, and share the work on them."""

    now: int = _LONGEST_HORIZON
    """It starts so that a row with no stamp is beyond any horizon."""
    horizon: int = NO_HORIZON
    all_move_until: int = 0
    none_lags_until: int = 0
    missed: int = 0
    decays: bytes = _NO_DECAYS
    """As `Idle.decays`."""

    def table_of_decays(self) -> Tensor:
        return torch.frombuffer(bytearray(self.decays), dtype=torch.float64).view(-1, 2)

    def after(self, coefficients: Coefficients) -> "Clock":
        now = self.now + 1
        missed = self.missed + (self.horizon != NO_HORIZON and now >= self.none_lags_until)
        # In fp32, as the kernels and torch have them.
        betas = np.array([coefficients.beta1, coefficients.beta2], np.float32)
        older = np.frombuffer(self.decays).reshape(-1, 2)[:missed] * betas
        return self._replace(now=now, missed=missed, decays=_NO_DECAYS + older.tobytes())


class IdleRows:
    """The idle rows of one table under one optimizer. Call `settle` before anyone else reads the state.

    Args:
        may_rest: If False, every row is swept in every step, and the state never lags.
    """

    def __init__(self, stamps: Tensor, may_rest: bool = True) -> None:
        self.stamps, self.may_rest, self.clock = stamps.zero_(), may_rest, Clock()
        self.marks: object = None
        """Stand for the state as the last step left it."""
        self._state: tuple[Tensor, ...] = ()

    def restart(self, step: Step, horizon: int, marks: object) -> None:
        """Take every row for one that has just had a gradient."""
        self.settle()
        now, before = self.clock.now, self.clock.horizon
        if before < horizon < NO_HORIZON:
            # A schedule is raising the betas, and each restart costs a horizon of full sweeps.
            horizon = min(horizon + horizon // 4, _LONGEST_HORIZON)
        is_new = step.number == 1 and horizon != NO_HORIZON and not any(map(torch.count_nonzero, step.state))
        self.clock = Clock(now, horizon, 0 if is_new else now + 1 + horizon, now + 1 + horizon)
        self._state, self.marks = step.state, marks

    def settle(self) -> None:
        """Bring the state of the rows at rest up to date. They stay at rest."""
        clock, self.clock = self.clock, self.clock._replace(missed=0, decays=_NO_DECAYS)
        if not clock.missed or not len(self.stamps):
            return
        rows = max(_ELEMENTS_AT_ONCE // self._state[0].shape[1], 1)
        decays = devices.upload(clock.decays, self.stamps.device).view(torch.float64).view(-1, 2)
        for start in range(0, len(self.stamps), rows):
            lags = (clock.now - clock.horizon - self.stamps[start : start + rows]).clamp_(0, clock.missed)
            for tensor, factors in zip(self._state, decays[lags].split(1, dim=1), strict=False):
                tensor.data[start : start + rows].mul_(factors)


def prepare(tables: Sequence[IdleRows], steps: Sequence[Step]) -> None:
    """Give each step its ``idle``. They share a rule. Nothing is counted yet, so this may be done again."""
    rule, states = steps[0].rule, list(zip(*[step.state for step in steps], strict=True))
    # The kernels write by address, so a new version means that someone else has changed the state.
    versions = [[tensor._version for tensor in slot] for slot in states]
    marks = zip([rule] * len(steps), *(map(id, slot) for slot in states), *versions, strict=True)
    horizons = {c: horizon_of(rule, c) for c in {step.coefficients for step in steps}}
    for rows, step, own in zip(tables, steps, marks, strict=True):
        needed, horizon = horizons[step.coefficients] if rows.may_rest else NO_HORIZON, rows.clock.horizon
        if needed > horizon or needed < horizon == NO_HORIZON or own != rows.marks:
            rows.restart(step, needed, own)
    shared = {
        c: (c.table_of_decays(), c.now + 1, NO_HORIZON if c.now + 1 < c.all_move_until else c.horizon, c.missed)
        for c in {rows.clock for rows in tables}
    }
    for rows, step in zip(tables, steps, strict=True):
        step.idle = Idle(rows.stamps, *shared[rows.clock])


def count(tables: Sequence[IdleRows], steps: Sequence[Step]) -> Callable[[], None]:
    """Count the prepared steps, once they have been launched. Returns what takes that back."""
    keys = [(rows.clock, step.coefficients) for rows, step in zip(tables, steps, strict=True)]
    after = {key: key[0].after(key[1]) for key in set(keys)}
    for rows, key in zip(tables, keys, strict=True):
        rows.clock = after[key]
        if rows.clock.missed == MOST_MISSED:
            rows.settle()

    def undo() -> None:
        for rows, key in zip(tables, keys, strict=True):
            # Otherwise the state has been settled since, as of a later step.
            if rows.clock == after[key]:
                rows.clock = key[0]

    return undo
