"""Copies a model, a batch or an optimizer so that nothing done with the copy reaches the run."""

import copy
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

from lightning.pytorch import LightningModule
from lightning.pytorch.loggers.logger import DummyLogger, Logger
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lightning_rec.callbacks._baseline.isolation import isolated
from lightning_rec.optim.split import JoinedOptimizer, parts_of
from lightning_rec.strategies.lookup.modules import attachment_of

T = TypeVar("T")


class _ClonedTensors(TorchFunctionMode):
    """``deepcopy`` refuses a tensor with a graph, and for a slice of a data set it copies the data set."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad and args[0].is_leaf)
        return func(*args, **kwargs or {})


def copy_of(value: T, memo: dict[int, Any] | None = None) -> T:
    if value is None or isinstance(value, int | float | str):
        return value
    with _ClonedTensors():
        return copy.deepcopy(value, memo)


class _MuteLogger(DummyLogger):
    def __init__(self, original: Logger) -> None:
        super().__init__()
        self._original = original

    @property
    def save_dir(self) -> str | None:
        return self._original.log_dir or self._original.save_dir


def plain_copy(
    model: LightningModule, weights: Mapping[Tensor, Tensor], shared: Sequence[Any], memo: dict[int, Any]
) -> LightningModule:
    """The model as it would be unsharded and uncompiled, with the given parameters in place of its own."""
    trainer: Any = model.trainer
    kept = [*shared, *(getattr(module, "process_group", None) for module in model.modules())]
    memo |= {id(value): value for value in kept}
    memo |= {id(ours): theirs for ours, theirs in weights.items()}
    memo |= {id(buffer): _unmade(buffer) for buffer in model.buffers() if is_lazy(buffer)}
    memo |= {id(logger): _MuteLogger(logger) for logger in trainer.loggers}
    # The model may hold any of these itself, as it does through the partials that LightningCLI gives it.
    parts = [trainer, trainer.strategy, trainer.precision_plugin, trainer.profiler, trainer.datamodule]
    parts += [*trainer.callbacks, *trainer.optimizers, *parts_of(trainer.optimizers)]
    for part in [*parts, *(config.scheduler for config in trainer.lr_scheduler_configs)]:
        if not isinstance(part, nn.Module):
            isolated(part, memo)
    memo[id(trainer)].save_checkpoint = _ignore
    sharded = {module: found for module in model.modules() if (found := attachment_of(module))}
    for module, attachment in sharded.items():
        memo[id(module)] = object.__new__(attachment.plain_class)
        memo[id(attachment)] = None
    try:
        reference = copy_of(model, memo)
        for module in sharded:
            vars(memo[id(module)]).update(copy_of(module.__getstate__(), memo))
    except Exception as error:
        raise TypeError(
            f"BaselineComparison cannot copy the model for its reference model: {error}. Name the attribute that holds "
            "this in `share`, and the reference model will use the model's own."
        ) from error
    reference.trainer = memo[id(trainer)]
    attributes = vars(reference)
    # `torch.compile(model)` leaves methods on the instance, which are bound to the run's model.
    for name in [name for name, value in attributes.items() if hasattr(type(reference), name) and _is_compiled(value)]:
        del attributes[name]
    attributes.update(dict.fromkeys(("log", "log_dict", "print"), _ignore))
    return reference


def _is_compiled(value: object) -> bool:
    return hasattr(value, "_torchdynamo_orig_callable")


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _unmade(tensor: T) -> T:
    """For a lazy layer. The reference model gives it the same values, since it draws the same random numbers."""
    lazy: Any = tensor
    return cast(T, type(lazy)(lazy.requires_grad, lazy.device, lazy.dtype))


def copy_of_parameter(weight: nn.Parameter) -> nn.Parameter:
    if is_lazy(weight):
        return _unmade(weight)
    reference = nn.Parameter(weight.detach().clone(), weight.requires_grad)
    vars(reference).update(vars(weight))
    for hook in (weight._backward_hooks or {}).values() if weight.requires_grad else ():
        reference.register_hook(hook)
    return reference


def plain_optimizer(optimizer: Optimizer, weights: Mapping[Tensor, Tensor], state: dict[Tensor, Any]) -> Optimizer:
    """An optimizer of the same class and settings for other parameters, without the run's hooks."""
    reference = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name not in ("state", "param_groups", "parts", "step"):
            vars(reference)[name] = OrderedDict() if name.endswith("_hooks") else copy_of(value)
    reference.state = state  # type: ignore[assignment]
    if isinstance(reference, JoinedOptimizer):
        reference.parts = [plain_optimizer(part, weights, state) for part in cast(JoinedOptimizer, optimizer).parts]
        reference.param_groups = [group for part in reference.parts for group in part.param_groups]
    else:
        reference.param_groups = [
            {name: [weights[p] for p in value] if name == "params" else copy_of(value) for name, value in group.items()}
            for group in optimizer.param_groups
        ]
    return reference
