"""The updates of torch's SGD, Adagrad and Adam, in a form that is one graph under any scheduler.

Compiled as it is, ``optimizer.step`` takes every hyperparameter but the rate for a constant, so a schedule of
momentum recompiles it at each step. Here all of them, and the bias corrections, are worked out on the host
and come in a tensor.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from lightning_rec.strategies.fused_optim.rules import STATE_NAMES, Group, fused_step
from lightning_rec.strategies.fused_optim.updates import steps_taken
from lightning_rec.tbe.spec import Coefficients, Rule

_AMSGRAD_STATE = "max_exp_avg_sq"


class Bucket(NamedTuple):
    """Parameters that take the same update."""

    rule: str
    weights: list[Tensor]
    grads: list[Tensor]
    state: list[list[Tensor]]
    coefficients: Tensor


def why_eager(optimizer: Optimizer, group: Group) -> str | None:
    """What leaves a parameter group to the optimizer's own step, if anything does."""
    name = type(optimizer).__name__
    # By exact class, because a subclass may do anything in its step.
    if type(optimizer) not in (SGD, Adagrad, Adam, AdamW):
        return name
    option = next((key for key in ("fused", "capturable", "differentiable") if group.get(key)), None)
    return option and f"{name}({option}=True)"


def next_buckets(optimizer: Optimizer) -> Iterator[Bucket]:
    """Count a step for each parameter that `update` can take, and give it its state if it has none."""
    for group in optimizer.param_groups:
        alike: dict[tuple[int, torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
        for weight in () if why_eager(optimizer, group) else filter(_has_plain_gradient, group["params"]):
            taken = steps_taken(optimizer.state.get(weight, {}))
            alike[taken + 1, weight.dtype, weight.device].append(weight)
        for (number, dtype, device), weights in alike.items():
            step = fused_step(optimizer, group, number)
            values, names = step.coefficients, STATE_NAMES[step.rule]
            if step.rule is Rule.ADAM:
                # The tables' form adds eps before the bias correction, and Adam after it.
                values = values._replace(eps=values.eps * math.sqrt(1 - values.beta2**number))
                names += (_AMSGRAD_STATE,) if group["amsgrad"] else ()
            states = [_state(optimizer, group, weight, names) for weight in weights] if names else []
            if states and not isinstance(optimizer, SGD):
                torch._foreach_add_([state["step"] for state in states], 1)
            coefficients = torch.tensor(values, dtype=torch.promote_types(dtype, torch.float32))
            yield Bucket(
                step.rule.name,
                weights,
                [weight.grad for weight in weights if weight.grad is not None],
                [[state[name] for state in states] for name in names],
                coefficients.to(device, non_blocking=True),
            )


def _has_plain_gradient(weight: Tensor) -> bool:
    grad = weight.grad
    return type(weight) is nn.Parameter and type(grad) is Tensor and not (grad.is_sparse or grad.is_complex())


def _state(optimizer: Optimizer, group: Group, weight: Tensor, names: tuple[str, ...]) -> dict[str, Any]:
    state: dict[str, Any] = optimizer.state[weight]
    if state.get(names[0]) is None:
        if not isinstance(optimizer, SGD):
            state["step"] = torch.tensor(0.0, device="cpu")
        for name in names:
            state[name] = torch.full_like(weight, group.get("initial_accumulator_value", 0.0))
    return state


def update(buckets: list[Bucket]) -> None:
    """The function to compile. On a GPU, operations on whole lists become one kernel for many parameters."""
    for rule, weights, grads, state, coefficients in buckets:
        c: Any = Coefficients(*coefficients.unbind())  # type: ignore[arg-type]
        direction = _mix(grads, c.sign, weights, c.l2)
        if rule == "MOMENTUM":
            velocity = _store(state[0], _mix(state[0], c.beta1, direction, c.gain1))
            direction = _mix(direction, c.lookahead, velocity, 1 + c.lookahead * (c.beta1 - 1))
        elif rule == "ADAGRAD":
            sums = _store(state[0], torch._foreach_addcmul(state[0], direction, direction))
            direction = _over_root(direction, sums, c.eps)
        elif rule == "ADAM":
            means = _store(state[0], _mix(state[0], c.beta1, direction, c.gain1))
            squares = _store(state[1], _mix(state[1], c.beta2, torch._foreach_mul(direction, direction), c.gain2))
            if len(state) > 2:
                squares = _store(state[2], torch._foreach_maximum(state[2], squares))
            direction = _over_root(means, squares, c.eps)
        _store(weights, _mix(weights, c.shrink, direction, -c.lr))


def _mix(first: Any, first_factor: Tensor, second: Any, second_factor: Tensor) -> Any:
    return torch._foreach_add(torch._foreach_mul(first, first_factor), torch._foreach_mul(second, second_factor))


def _over_root(values: Any, squares: Any, eps: Tensor) -> Any:
    return torch._foreach_div(values, torch._foreach_add(torch._foreach_sqrt(squares), [eps] * len(squares)))


def _store(targets: list[Tensor], values: Any) -> Any:
    torch._foreach_copy_(targets, values)
    return values
