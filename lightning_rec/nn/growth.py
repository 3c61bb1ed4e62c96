"""Moves an optimizer's state after its table was loaded with another ``max_rows``.

A module never sees its optimizer, and that loads its own state later, in any shape. So this waits for its next step.
"""

from functools import cache
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_rec.nn.stripes import move_rows

_rows_before = WeakTensorKeyDictionary()


def follow_in_optimizers(weight: Tensor, rows_before: int) -> None:
    _install()
    _rows_before[weight] = rows_before


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups if _rows_before else ():
        for weight in [weight for weight in group["params"] if weight in _rows_before]:
            state, before = optimizer.state.get(weight, {}), _rows_before.pop(weight)
            for name, old in list(state.items()):
                if isinstance(old, Tensor) and old.dim() and len(old) == before:
                    old, fill = old.to_dense(), group.get("initial_accumulator_value", 0.0)
                    state[name] = move_rows(
                        old, old.new_empty(len(weight), *old.shape[1:]), (0, 0), len(weight) - 1, fill
                    )
