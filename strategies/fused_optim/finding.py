"""Finds the optimizers that ``configure_optimizers()`` does not return."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rec.optim.split import JoinedOptimizer, parts_of

_FEW = 256
_FBGEMM_RULES: dict[str, tuple[type[Optimizer], dict[str, float]]] = {
    "SGD": (torch.optim.SGD, {}),
    "Adagrad": (torch.optim.Adagrad, {"eps": 1e-8}),
    "Adam": (torch.optim.AdamW, {"weight_decay": 0.0}),
}


def held_optimizers(model: nn.Module) -> list[Optimizer]:
    """Those that the model's modules keep as attributes, alone or in a list or dict."""
    values = (value for module in model.modules() for held in vars(module).values() for value in _members(held))
    return list(dict.fromkeys(value for value in values if isinstance(value, Optimizer)))


def _members(value: object) -> Iterator[object]:
    if isinstance(value, list | tuple | dict) and len(value) <= _FEW:
        yield from value.values() if isinstance(value, dict) else value
    else:
        yield value


def is_in_backward(parameter: Tensor) -> bool:
    return bool(vars(parameter).get("_optimizer_classes"))


def take_in_backward_optimizers(model: nn.Module) -> list[Optimizer]:
    """Turn what ``apply_optimizer_in_backward`` declared into ordinary optimizers, and remove its hooks."""
    declared: list[tuple[type[Optimizer], dict[str, Any], list[Tensor]]] = []
    for parameter in filter(is_in_backward, model.parameters()):
        attributes = vars(parameter)
        for settings in zip(attributes["_optimizer_classes"], attributes.get("_optimizer_kwargs", []), strict=True):
            same = next((members for *other, members in declared if tuple(other) == settings), None)
            if same is None:
                declared.append((*settings, [parameter]))
            else:
                same.append(parameter)
    optimizers = [_build(*declaration) for declaration in declared]
    for parameter in model.parameters():
        if vars(parameter).pop("_in_backward_optimizers", None):
            _remove_hooks(parameter)
    return optimizers


def _remove_hooks(parameter: Tensor) -> None:
    from torch.distributed.optim import apply_optimizer_in_backward as registry

    for handle in registry.param_to_optim_hook_handle_map.pop(parameter, []):
        handle.remove()
    registry.param_to_acc_grad_map.pop(parameter, None)


def _build(kind: type[Optimizer], options: dict[str, Any], parameters: list[Tensor]) -> Optimizer:
    if not kind.__module__.startswith("torchrec."):
        return kind(parameters, **options)
    given, options = f"apply_optimizer_in_backward got torchrec.optim.{kind.__name__}", _in_torchs_terms(kind, options)
    # These classes only name a rule of FBGEMM's, and have no step and no defaults.
    if kind.__module__ == "torchrec.optim.optimizers":
        if kind.__name__ not in _FBGEMM_RULES:
            raise TypeError(f"{given}, which only TorchRec's own sharding can run. Use an optimizer of torch.optim.")
        kind, defaults = _FBGEMM_RULES[kind.__name__]
        options = {"lr": 0.01, **defaults, **options}
    # TorchRec's classes take any option, for FBGEMM's kernel.
    known = [name for name, p in inspect.signature(kind).parameters.items() if p.kind is not p.VAR_KEYWORD][1:]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(
            f"{given} with {', '.join(unknown)}, which only TorchRec's own sharding would follow. As in torch.optim, "
            f"its options are {', '.join(known)}. To clip gradients, use the Trainer's gradient_clip_val."
        )
    return kind(parameters, **options)


def _in_torchs_terms(kind: type[Optimizer], options: dict[str, Any]) -> dict[str, Any]:
    """Those of FBGEMM's options that torch has another name for, or that ask for what happens anyway."""
    anyway: dict[str, object] = {"stochastic_rounding": True, "gradient_clipping": False}
    anyway |= {"weight_decay_mode": "L2"} if kind.__name__ == "RowWiseAdagrad" else {}
    options = {name: v for name, v in options.items() if name not in anyway or getattr(v, "name", v) != anyway[name]}
    if "learning_rate" in options:
        options.setdefault("lr", options.pop("learning_rate"))
    if kind.__name__ == "Adam" and "betas" not in options:
        options["betas"] = options.pop("beta1", 0.9), options.pop("beta2", 0.999)
    return options


def with_in_backward_optimizers(model: nn.Module, optimizers: list[Optimizer]) -> list[Optimizer]:
    """Those become part of the first optimizer, and so get Lightning's accumulation, clipping and loss scaling."""
    in_backward = take_in_backward_optimizers(model)
    if not in_backward:
        return optimizers
    taken = {id(p) for optimizer in in_backward for group in optimizer.param_groups for p in group["params"]}
    for optimizer in parts_of(optimizers):
        for group in optimizer.param_groups:
            for parameter in [p for p in group["params"] if id(p) in taken]:
                optimizer.state.pop(parameter, None)
            group["params"] = [p for p in group["params"] if id(p) not in taken]
    own = [optimizer for optimizer in optimizers[:1] if optimizer.param_groups]
    return [JoinedOptimizer([*in_backward, *own]), *optimizers[1:]]
