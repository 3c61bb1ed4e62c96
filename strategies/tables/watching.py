"""Notices any use of a whole table's weight, between a lookup that was made early and the call that it was made for.

A tensor's version would not do, since it misses writes through ``.data`` and NumPy.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rec.strategies.weights.operators import describes


class _Watched(nn.Parameter):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Copies are made by calling the class."""
        return nn.Parameter(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watched = [] if describes(func) else torch.utils._pytree.tree_leaves((args, kwargs))
        for parameter in watched:
            if type(parameter) is cls:
                on_use = vars(parameter)["_on_use"]
                unwatch(parameter)
                on_use()
        if any(kind is not cls for kind in types) and watched:
            return func(*args, **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def is_watched(parameter: Tensor) -> bool:
    return type(parameter) is _Watched


def watch(parameter: Tensor, on_use: Callable[[], None]) -> None:
    """Until its first use, or `unwatch`."""
    parameter.__class__, vars(parameter)["_on_use"] = _Watched, on_use


def unwatch(parameter: Tensor) -> None:
    if is_watched(parameter):
        parameter.__class__ = nn.Parameter
        del vars(parameter)["_on_use"]
