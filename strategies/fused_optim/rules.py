"""The fused form of each optimizer: its rule, its coefficients and its state."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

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
    Rule.AMSGRAD: ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
    Rule.RMSPROP: ("square_avg",),
    Rule.RMSPROP_MOMENTUM: ("square_avg", "momentum_buffer"),
}
"""Where each rule keeps its state in ``optimizer.state``. These are torch's names, so checkpoints carry over."""

_FOLLOWED = frozenset(
    {"lr", "eps", "maximize", "weight_decay", "decoupled_weight_decay", "momentum", "dampening", "nesterov"}
    | {"lr_decay", "initial_accumulator_value", "betas", "amsgrad", "alpha"}
    | {"foreach", "fused", "capturable"}  # These choose torch's implementation, and leave the result as it is.
)


def state_width(rule: Rule, width: int) -> int:
    """How many columns each state tensor of a table has."""
    return rule.state_width(width)


class _Progress(NamedTuple):
    """What a step's coefficients depend on, beside the group."""

    number: int
    lazy: bool
    no_momentum_yet: bool


def _common(group: Group) -> dict[str, float]:
    return {"sign": -1.0 if group["maximize"] else 1.0, "l2": float(group.get("weight_decay", 0.0))}


def _sgd(group: Group, progress: _Progress) -> tuple[Rule, Coefficients]:
    momentum = group["momentum"]
    gain = 1.0 if progress.number == 1 or progress.no_momentum_yet else 1.0 - group["dampening"]
    return Rule.MOMENTUM if momentum else Rule.SGD, Coefficients(
        float(group["lr"]),
        beta1=momentum,
        gain1=gain if momentum else 0.0,
        lookahead=float(group["nesterov"]),
        **_common(group),
    )


def _adagrad(group: Group, progress: _Progress) -> tuple[Rule, Coefficients]:
    lr = float(group["lr"]) / (1 + (progress.number - 1) * group["lr_decay"])
    return Rule.ADAGRAD, Coefficients(lr, group["eps"], **_common(group))


def _row_wise_adagrad(group: Group, progress: _Progress) -> tuple[Rule, Coefficients]:
    return Rule.ROW_WISE_ADAGRAD, _adagrad(group, progress)[1]


def _adam(group: Group, progress: _Progress) -> tuple[Rule, Coefficients]:
    lr, (beta1, beta2), common = float(group["lr"]), map(float, group["betas"]), _common(group)
    if group.get("decoupled_weight_decay"):
        common["shrink"] = 1 - lr * common.pop("l2")
    root = math.sqrt(1 - beta2**progress.number)
    # Adam adds eps after the bias correction. The lazy rule is SparseAdam's, which adds it before.
    eps = group["eps"] * (1.0 if progress.lazy else root)
    return Rule.AMSGRAD if group.get("amsgrad") else Rule.ADAM, Coefficients(
        lr * root / (1 - beta1**progress.number),
        eps,
        beta1=beta1,
        gain1=1 - beta1,
        beta2=beta2,
        gain2=1 - beta2,
        **common,
    )


def _rmsprop(group: Group, progress: _Progress) -> tuple[Rule, Coefficients]:
    alpha, momentum = group["alpha"], group["momentum"]
    return Rule.RMSPROP_MOMENTUM if momentum else Rule.RMSPROP, Coefficients(
        float(group["lr"]), group["eps"], beta1=alpha, gain1=1 - alpha, beta2=momentum, **_common(group)
    )


# Looked up by exact class, because a subclass may do anything in its step.
_FORMS: dict[type, Callable[[Group, _Progress], tuple[Rule, Coefficients]]] = {
    torch.optim.SGD: _sgd,
    torch.optim.Adagrad: _adagrad,
    RowWiseAdagrad: _row_wise_adagrad,
    torch.optim.Adam: _adam,
    torch.optim.AdamW: _adam,
    torch.optim.SparseAdam: _adam,
    torch.optim.RMSprop: _rmsprop,
}


def _form(optimizer: Optimizer) -> Callable[[Group, _Progress], tuple[Rule, Coefficients]] | None:
    kind = type(optimizer)
    # By name, so that TorchRec need not be imported.
    is_torchrecs = kind.__name__ == "RowWiseAdagrad" and kind.__module__.startswith("torchrec.")
    return _row_wise_adagrad if is_torchrecs else _FORMS.get(kind)


def has_fused_form(optimizer: Optimizer) -> bool:
    """Whether its class has. An option may still stand in the way."""
    return _form(optimizer) is not None


def no_fused_form(optimizer: Optimizer, group: Group) -> str | None:
    """What keeps a parameter group from being fused, if anything does."""
    name = type(optimizer).__name__
    if not has_fused_form(optimizer):
        return name
    option = next((key for key in optimizer.defaults if key not in _FOLLOWED and group.get(key)), None)
    return option and f"{name}({option}={group[option]})"


def only_lazy(optimizer: Optimizer, group: Group, sparse: bool) -> bool:
    """Whether torch leaves the other rows alone too, or refuses. ``sparse`` is that of the table's module."""
    # Of all that moves other rows, only SGD's momentum takes sparse gradients.
    takes_sparse = type(optimizer) is torch.optim.SGD and not group["weight_decay"]
    return type(optimizer) is torch.optim.SparseAdam or (sparse and not takes_sparse)


def fused_step(
    optimizer: Optimizer, group: Group, number: int = 1, lazy: bool = False, no_momentum_yet: bool = False
) -> Step:
    """The group's update for the step of that number, still without its state."""
    form = _form(optimizer)
    assert form is not None
    return Step(*form(group, _Progress(number, lazy, no_momentum_yet)), number=number)
