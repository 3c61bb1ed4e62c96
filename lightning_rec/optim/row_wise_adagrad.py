"""Adagrad with one accumulator per row."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict


class RowWiseAdagrad(Optimizer):
    """Adagrad that accumulates each row's mean squared gradient, so its state is one number a row.

    The options and their defaults are those of :class:`torch.optim.Adagrad`. A row is a slice along a parameter's
    first dimension. With a sparse gradient, only the rows that it holds change.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        options = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
        }
        for name, value in options.items():
            if not value >= 0:
                raise ValueError(f"RowWiseAdagrad got {name}={value}. Give a value of 0 or more.")
        super().__init__(params, {**options, "maximize": maximize})

    def load_state_dict(self, state_dict: StateDict) -> None:
        super().load_state_dict(state_dict)
        widen_sums(self, state_dict, [self])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        weight = torch.atleast_1d(parameter)
        state = self.state[parameter]
        if not state:
            dtype = torch.promote_types(weight.dtype, torch.float32)
            state["step"] = torch.tensor(0.0)
            state["sum"] = weight.new_full((len(weight), 1), group["initial_accumulator_value"], dtype=dtype)
        state["step"] += 1
        rows: Tensor | slice = slice(None)
        if grad.is_sparse:
            grad = grad.coalesce()
            rows, grad = grad.indices()[0], grad.values()
        grad = torch.atleast_1d(-grad if group["maximize"] else grad).to(state["sum"].dtype)
        if group["weight_decay"]:
            grad = grad + group["weight_decay"] * weight[rows]
        state["sum"][rows] += grad.unsqueeze(-1).flatten(1).square().mean(dim=1, keepdim=True)
        rate = group["lr"] / (1 + (state["step"] - 1) * group["lr_decay"])
        divisor = state["sum"][rows].sqrt() + group["eps"]
        weight[rows] -= rate * grad / divisor.view(-1, *[1] * (grad.dim() - 1))


def widen_sums(optimizer: Optimizer, loaded: StateDict, parts: Iterable[Optimizer]) -> None:
    """Load the row-wise parts' sums again. torch casts state to its parameter's type, where small squares are lost."""
    row_wise = {p for part in parts if isinstance(part, RowWiseAdagrad) for g in part.param_groups for p in g["params"]}
    for group, saved_group in zip(optimizer.param_groups, loaded["param_groups"], strict=True):
        for parameter, key in zip(group["params"], saved_group["params"], strict=True):
            sums = loaded["state"].get(key, {}).get("sum")
            if parameter in row_wise and sums is not None and parameter.element_size() < 4:
                optimizer.state[parameter]["sum"] = sums.to(parameter.device, torch.float32, copy=True)
