"""Shows a model, for the length of a ``with`` block, as the ordinary unsharded one that it was written as."""

import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_rec._common.sharded import SpreadTensor
from lightning_rec._common.tables import TableModule, find_tables, is_collection
from lightning_rec.nn.dynamic import DynamicTable


@contextmanager
def disguised(module: nn.Module, cls: type[nn.Module], **attributes: Any) -> Iterator[None]:
    """Give a module another class and other attributes. Copying it instead would miss references to it."""
    own_class, own_attributes = type(module), vars(module)
    object.__setattr__(module, "__dict__", own_attributes | attributes)
    object.__setattr__(module, "__class__", cls)
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", own_class)
        object.__setattr__(module, "__dict__", own_attributes)


@contextmanager
def substituted(model: nn.Module, stand_ins: Mapping[type[nn.Module], type[nn.Module]]) -> Iterator[None]:
    """Give the modules of some classes the methods of a subclass."""
    with ExitStack() as stack:
        for module in model.modules():
            for base, stand_in in stand_ins.items():
                if isinstance(module, base):
                    # The user's subclass keeps its own forward, whose super().forward() then reaches the stand-in.
                    own = type(module)
                    cls = stand_in if own is base else types.new_class(own.__name__, (own, stand_in))
                    stack.enter_context(disguised(module, cls))
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, with ``max_norm`` applied to a copy of all rows, and not in place to those looked up."""
    with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        for module in model.modules():
            if isinstance(module, TableModule) and module.max_norm is not None:
                weight = nn.Parameter(module.weight.renorm(module.norm_type, 0, module.max_norm))
                stack.enter_context(disguised(module, type(module), max_norm=None, _parameters=_with(module, weight)))
        yield


@contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """Restore the user's classes. A sharded weight gets its full shape, as zeros that take no memory."""
    stand_ins = {
        id(weight): nn.Parameter(torch.zeros((), dtype=weight.dtype, device=weight.device).expand(weight.shape))
        for weight in model.parameters()
        if isinstance(weight, SpreadTensor)
    }
    with ExitStack() as stack:
        for module in model.modules():
            parameters = {name: stand_ins.get(id(weight), weight) for name, weight in module._parameters.items()}
            is_tied = any(id(weight) in stand_ins for weight in module._parameters.values())
            if is_tied or isinstance(module, TableModule) or is_collection(module):
                own = next(c for c in type(module).__mro__ if not c.__module__.startswith("lightning_rec.strategies"))
                stack.enter_context(disguised(module, own, _parameters=parameters, **_frozen(module)))
        yield


def _frozen(module: nn.Module) -> dict[str, Any]:
    """A table of raw ids as plain operators have it. With no gradient, its row of zeros is like any other."""
    if not isinstance(module, DynamicTable):
        return {}
    pooling = {"mode": "mean", "divides": False} if getattr(module, "divides", False) else {}
    return {"frozen": module.frozen_map(), "padding_idx": None, **pooling}


def _with(module: nn.Module, weight: nn.Parameter) -> dict[str, nn.Parameter | None]:
    return {**module._parameters, "weight": weight}


def weight_key(path: str) -> str:
    return f"{path}.weight" if path else "weight"


def table_modules(model: nn.Module) -> dict[str, tuple[str, TableModule]]:
    """Each table's path and module, by its name: that in its config if it is unique, or else its path."""
    found = find_tables(model)
    names = [table.name or "weight" for table in found]
    return {
        name if names.count(name) == 1 else table.path: (table.path, table.module)
        for name, table in zip(names, found, strict=True)
    }


class RowsFrom(TorchFunctionMode):
    """Runs PyTorch's own lookups on just the rows that they need, which ``fetch(weight, ids)`` supplies."""

    def __init__(self, fetch: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._fetch = fetch

    def __torch_function__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func not in (F.embedding, F.embedding_bag):
            return func(*args, **kwargs)
        ids, weight = args
        padding = kwargs["padding_idx"]
        needed, places = ids.unique(return_inverse=True)
        # One more row stands for the padding, whether or not any id is.
        rows = F.pad(self._fetch(weight, needed.long()).to(weight), (0, 0, 0, 1))
        if func is F.embedding:
            return F.embedding(places, rows)
        if padding is not None:
            places = places.masked_fill(ids == padding % len(weight), len(needed))
            kwargs["padding_idx"] = len(needed)
        if kwargs["per_sample_weights"] is not None:
            kwargs["per_sample_weights"] = kwargs["per_sample_weights"].to(rows)
        return F.embedding_bag(places, rows, **kwargs)
