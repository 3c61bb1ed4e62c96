"""Tells TorchRec's objects without importing it, and reaches what it keeps in their private attributes."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.optim import apply_optimizer_in_backward as in_backward
from torch.optim import Optimizer

from lightning_rec.tbe.spec import Rule


def is_a(value: object, *names: str, module: str = "torchrec") -> bool:
    """``isinstance`` for classes of that module. While nobody has imported it, nothing can be one."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in names))


def declare_optimizer_state(parameter: Tensor, rule: Rule) -> None:
    """Tell the planner how much state a table has."""
    from torchrec.optim import RowWiseAdagrad

    alike = {Rule.SGD: torch.optim.SGD, Rule.ADAM: torch.optim.Adam, Rule.ROW_WISE_ADAGRAD: RowWiseAdagrad}
    vars(parameter)["_optimizer_classes"] = [alike.get(rule, torch.optim.Adagrad)]


def take_in_backward_optimizers(model: nn.Module) -> list[Optimizer]:
    """Turn what ``apply_optimizer_in_backward`` declared into ordinary optimizers, and remove its hooks."""
    declared: list[tuple[type[Optimizer], dict[str, Any], list[Tensor]]] = []
    for parameter in model.parameters():
        attributes = vars(parameter)
        if attributes.pop("_in_backward_optimizers", None):
            for handle in in_backward.param_to_optim_hook_handle_map.pop(parameter, []):
                handle.remove()
            in_backward.param_to_acc_grad_map.pop(parameter, None)
        classes, options = attributes.get("_optimizer_classes", []), attributes.get("_optimizer_kwargs", [])
        for settings in zip(classes, options, strict=True):
            same = next((members for *other, members in declared if tuple(other) == settings), None)
            if same is None:
                declared.append((*settings, [parameter]))
            else:
                same.append(parameter)
    return [optimizer_type(members, **options) for optimizer_type, options, members in declared]


def set_collection_device(collection: nn.Module, device: torch.device) -> None:
    """A collection remembers the device that it was built on, which may be meta."""
    vars(collection)["_device"] = device
