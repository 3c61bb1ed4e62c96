"""The fused form of each optimizer: its rule, its coefficients and its state."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_rec.optim import RowWiseAdagrad
from lightning_rec.tbe.spec import Coefficients, Rule, Step

Group = dict[str, Any]

STATE_NAMES: dict[Rule, tuple[str, ...]] = {
    Rule.SGD: (),
    Rule.MOMENTUM: ("momentum_buffer",),
    Rule.ADAGRAD: ("sum",),
    Rule.ROW_WISE_ADAGRAD: ("sum",),
    Rule.ADAM: ("exp_avg", "exp_avg_sq"),
}
"""Where each rule keeps its state in ``optimizer.state``. These are torch's names, so checkpoints carry over."""

_FOLLOWED = frozenset(
    {"lr", "eps", "maximize", "weight_decay", "decoupled_weight_decay", "momentum", "dampening", "nesterov"}
    | {"lr_decay", "initial_accumulator_value", "betas"}
    | {"foreach", "fused", "capturable"}  # These choose torch's implementation, and leave the result as it is.
)


def state_width(rule: Rule, width: int) -> int:
    """How many columns each state tensor of a table has."""
    return rule.state_width(width)


def leaves_other_rows_alone(step: Step) -> bool:
    """Whether a row with a gradient of zero keeps its value, so that the looked-up-rows rule changes nothing."""
    return step.rule not in (Rule.MOMENTUM, Rule.ADAM) and not step.coefficients.l2


def _common(group: Group) -> dict[str, float]:
    return {"sign": -1.0 if group["maximize"] else 1.0, "l2": float(group.get("weight_decay", 0.0))}


def _sgd(group: Group, number: int) -> tuple[Rule, Coefficients]:
    momentum = group["momentum"]
    gain = 1.0 if number == 1 else 1.0 - group["dampening"]
    return Rule.MOMENTUM if momentum else Rule.SGD, Coefficients(
        float(group["lr"]),
        beta1=momentum,
        gain1=gain if momentum else 0.0,
        lookahead=float(group["nesterov"]),
        **_common(group),
    )


def _adagrad(group: Group, number: int) -> tuple[Rule, Coefficients]:
    lr = float(group["lr"]) / (1 + (number - 1) * group["lr_decay"])
    return Rule.ADAGRAD, Coefficients(lr, group["eps"], **_common(group))


def _row_wise_adagrad(group: Group, number: int) -> tuple[Rule, Coefficients]:
    return Rule.ROW_WISE_ADAGRAD, _adagrad(group, number)[1]


def _adam(group: Group, number: int) -> tuple[Rule, Coefficients]:
    """SparseAdam's arithmetic, which adds eps before the bias correction, where Adam adds it after."""
    lr, (beta1, beta2), common = float(group["lr"]), map(float, group["betas"]), _common(group)
    if group.get("decoupled_weight_decay"):
        common["shrink"] = 1 - lr * common.pop("l2")
    corrected = lr * math.sqrt(1 - beta2**number) / (1 - beta1**number)
    return Rule.ADAM, Coefficients(
        corrected, group["eps"], beta1=beta1, gain1=1 - beta1, beta2=beta2, gain2=1 - beta2, **common
    )


# Looked up by exact class, because a subclass may do anything in its step.
_FORMS: dict[type, Callable[[Group, int], tuple[Rule, Coefficients]]] = {
    torch.optim.SGD: _sgd,
    torch.optim.Adagrad: _adagrad,
    RowWiseAdagrad: _row_wise_adagrad,
    torch.optim.Adam: _adam,
    torch.optim.AdamW: _adam,
    torch.optim.SparseAdam: _adam,
}


def _form(optimizer: Optimizer) -> Callable[[Group, int], tuple[Rule, Coefficients]] | None:
    kind = type(optimizer)
    # By name, so that TorchRec need not be imported.
    is_torchrecs = kind.__name__ == "RowWiseAdagrad" and kind.__module__.startswith("torchrec.")
    return _row_wise_adagrad if is_torchrecs else _FORMS.get(kind)


def no_fused_form(optimizer: Optimizer, group: Group) -> str | None:
    """What keeps a parameter group from being fused, if anything does."""
    name = type(optimizer).__name__
    if _form(optimizer) is None:
        return name
    option = next((key for key in optimizer.defaults if key not in _FOLLOWED and group.get(key)), None)
    return option and f"{name}({option}={group[option]})"


def fused_step(optimizer: Optimizer, group: Group, number: int = 1) -> Step:
    """The group's update for the step of that number, still without its state."""
    form = _form(optimizer)
    assert form is not None
    return Step(*form(group, number), number=number)
