"""Keeps track of the rows that steps leave out, so that a sweep can pass by those that no longer move.

With no gradient and no L2 decay, a row's step shrinks by a fixed ratio each time: under Adam, ``beta1 / sqrt(beta2)``.
After a *horizon* of steps, all that remain add up to less than fp32 resolves of the way that the row has come. From
then on the row is at rest. Its state would only be multiplied by the betas, and that can wait until it is needed.
"""

import math
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from lightning_rec.tbe.spec import NO_HORIZON, Coefficients, Idle, Rule, Step

_RESOLUTION = 2.0**-24
_SHORTEST_HORIZON = 32
"""Catching up changes the state's last bits. With this, reading it does not change a short run at all."""
_LONGEST_HORIZON = 2**20
_MOST_MISSED = 2048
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


class IdleRows:
    """The idle rows of one table under one optimizer. Call `settle` before anyone else reads the state.

    Args:
        may_rest: If False, every row is swept in every step, and the state never lags.
    """

    def __init__(self, weight: Tensor, may_rest: bool = True) -> None:
        self._stamps = torch.zeros(len(weight), dtype=torch.int32, device=weight.device)
        self._decays = _no_decays(weight.device)
        self._may_rest = may_rest
        # A row with no stamp is beyond any horizon.
        self._now = _LONGEST_HORIZON
        self._horizon = NO_HORIZON
        self._all_move_until = self._none_lags_until = self._missed = 0
        self._state: tuple[Tensor, ...] = ()
        self._marks: object = None

    def advance(self, step: Step) -> Idle:
        """Count a step that is about to be taken."""
        needed = horizon_of(step.rule, step.coefficients) if self._may_rest else NO_HORIZON
        # The kernels write by address, so a new version means that someone else has changed the state.
        marks = step.rule, [(id(tensor), tensor._version) for tensor in step.state]
        if needed > self._horizon or self._horizon == NO_HORIZON or marks != self._marks:
            self._restart(step, needed)
            self._marks = marks
        elif self._missed == _MOST_MISSED:
            self.settle()
        self._now += 1
        horizon = NO_HORIZON if self._now < self._all_move_until else self._horizon
        idle = Idle(self._stamps, self._decays, self._now, horizon, self._missed)
        if self._horizon != NO_HORIZON:
            self._missed += self._now >= self._none_lags_until
            self._decays = _with_one_more_step(self._decays, step.coefficients.beta1, step.coefficients.beta2)
        return idle

    def _restart(self, step: Step, horizon: int) -> None:
        """Take every row for one that has just had a gradient."""
        self.settle()
        if self._horizon < horizon < NO_HORIZON:
            # A schedule is raising the betas, and each restart costs a horizon of full sweeps.
            horizon = min(horizon + horizon // 4, _LONGEST_HORIZON)
        self._horizon, self._state = horizon, step.state
        self._all_move_until = self._none_lags_until = self._now + 1 + horizon
        if step.number == 1 and horizon != NO_HORIZON and not any(map(torch.count_nonzero, step.state)):
            self._all_move_until = 0

    def settle(self) -> None:
        """Bring the state of the rows at rest up to date. They stay at rest."""
        missed, self._missed = self._missed, 0
        if not missed or not len(self._stamps):
            return
        rows = max(_ELEMENTS_AT_ONCE // self._state[0].shape[1], 1)
        for start in range(0, len(self._stamps), rows):
            lags = (self._now - self._horizon - self._stamps[start : start + rows]).clamp_(0, missed)
            for tensor, factors in zip(self._state, self._decays[lags].split(1, dim=1), strict=False):
                tensor.data[start : start + rows].mul_(factors)


@cache
def _no_decays(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(_MOST_MISSED + 1, 2, dtype=torch.float64, device=device)


@lru_cache(maxsize=16)
def _with_one_more_step(decays: Tensor, *betas: float) -> Tensor:
    """Cached, so that tables which step together share one."""
    result = torch.ones_like(decays)
    for slot, beta in enumerate(betas):
        # As the kernels and torch have it.
        torch.mul(decays[:-1, slot], float(np.float32(beta)), out=result[1:, slot])
    return result
