"""The updates of torch's SGD, Adagrad and Adam, in a form that is one graph under any scheduler.

Compiled as it is, ``optimizer.step`` takes every hyperparameter but the rate for a constant, so a schedule of
momentum recompiles it at each step. Here all of them, and the bias corrections, are worked out on the host
and come in a tensor.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

Group = dict[str, Any]


class Bucket(NamedTuple):
    """Parameters that take the same update."""

    weights: list[Tensor]
    grads: list[Tensor]
    state: dict[str, list[Tensor]]
    names: tuple[str, ...]
    scalars: Tensor
    """One for each name. A term that torch leaves out has no name, since zero times an infinite weight is NaN."""


def why_eager(optimizer: Optimizer, group: Group) -> str | None:
    """What leaves a parameter group to the optimizer's own step, if anything does."""
    name = type(optimizer).__name__
    # By exact class, because a subclass may do anything in its step.
    if type(optimizer) not in (SGD, Adagrad, Adam, AdamW):
        return name
    option = next((key for key in ("fused", "capturable", "differentiable") if group.get(key)), None)
    return option and f"{name}({option}=True)"


def next_buckets(optimizer: Optimizer, fused: Container[Tensor]) -> Iterator[Bucket]:
    """Count a step for each parameter that `update` can take, and give it its state if it has none."""
    for group in optimizer.param_groups:
        alike: dict[tuple[int, torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
        for weight in () if why_eager(optimizer, group) else group["params"]:
            if weight not in fused and _has_plain_gradient(weight):
                state = optimizer.state.get(weight, {})
                # SGD keeps no count, and has a momentum buffer only once it has stepped.
                taken = state.get("momentum_buffer") is not None if type(optimizer) is SGD else state.get("step", 0)
                alike[int(taken) + 1, weight.dtype, weight.device].append(weight)
        for (number, dtype, device), weights in alike.items():
            names, scalars = _form(optimizer, group, number)
            states = [_state(optimizer, group, weight, names) for weight in weights] if names else []
            if type(optimizer) is not SGD:
                torch._foreach_add_([state["step"] for state in states], 1)
            values = torch.tensor(list(scalars.values()), dtype=torch.promote_types(dtype, torch.float32))
            yield Bucket(
                weights,
                [weight.grad for weight in weights if weight.grad is not None],
                {name: [state[name] for state in states] for name in names},
                tuple(scalars),
                values.to(device, non_blocking=True),
            )


def _form(optimizer: Optimizer, group: Group, number: int) -> tuple[tuple[str, ...], dict[str, float]]:
    """The names of the group's state, and its scalars in the step of that number."""
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    scalars = {"lr": lr, "sign": -1.0 if group["maximize"] else 1.0}
    if decay:
        scalars |= {"shrink": 1 - lr * decay} if group.get("decoupled_weight_decay") else {"l2": decay}
    if isinstance(optimizer, Adagrad):
        return ("sum",), scalars | {"lr": lr / (1 + (number - 1) * group["lr_decay"]), "eps": group["eps"]}
    if isinstance(optimizer, Adam):
        beta1, beta2 = map(float, group["betas"])
        root = math.sqrt(1 - beta2**number)
        scalars |= {"lr": lr * root / (1 - beta1**number), "eps": group["eps"] * root}
        scalars |= {"beta1": beta1, "gain1": 1 - beta1, "beta2": beta2, "gain2": 1 - beta2}
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2], scalars
    if not group["momentum"]:
        return (), scalars
    scalars |= {"beta1": group["momentum"], "gain1": 1.0 if number == 1 else 1 - group["dampening"]}
    return ("momentum_buffer",), scalars | ({"nesterov": group["momentum"]} if group["nesterov"] else {})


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
    for weights, grads, state, names, scalars in buckets:
        c = dict(zip(names, scalars.unbind(), strict=True))
        direction = torch._foreach_mul(grads, c["sign"])
        if "l2" in c:
            direction = _plus(direction, weights, c["l2"])
        if "momentum_buffer" in state:
            velocity = _average(state["momentum_buffer"], c["beta1"], direction, c["gain1"])
            direction = _plus(direction, velocity, c["nesterov"]) if "nesterov" in c else velocity
        elif "sum" in state:
            sums = _store(state["sum"], torch._foreach_addcmul(state["sum"], direction, direction))
            direction = _over_root(direction, sums, c["eps"])
        elif "exp_avg" in state:
            means = _average(state["exp_avg"], c["beta1"], direction, c["gain1"])
            squares = _average(state["exp_avg_sq"], c["beta2"], torch._foreach_mul(direction, direction), c["gain2"])
            if "max_exp_avg_sq" in state:
                squares = _store(state["max_exp_avg_sq"], torch._foreach_maximum(state["max_exp_avg_sq"], squares))
            direction = _over_root(means, squares, c["eps"])
        kept = torch._foreach_mul(weights, c["shrink"]) if "shrink" in c else weights
        _store(weights, _plus(kept, direction, -c["lr"]))


def _plus(first: Any, second: Any, factor: Tensor) -> Any:
    return torch._foreach_add(first, torch._foreach_mul(second, factor))


def _average(averages: list[Tensor], beta: Tensor, values: Any, gain: Tensor) -> Any:
    return _store(averages, _plus(torch._foreach_mul(averages, beta), values, gain))


def _over_root(values: Any, squares: Any, eps: Tensor) -> Any:
    return torch._foreach_div(values, torch._foreach_add(torch._foreach_sqrt(squares), [eps] * len(squares)))


def _store(targets: list[Tensor], values: Any) -> Any:
    torch._foreach_copy_(targets, values)
    return values
