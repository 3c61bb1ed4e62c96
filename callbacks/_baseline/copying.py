"""Copies a model, a batch or an optimizer so that nothing done with the copy reaches the run."""

import copy
import random
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lightning_rec.optim.split import JoinedOptimizer
from lightning_rec.strategies.lookup.modules import attachment_of

T = TypeVar("T")


class RandomState:
    """The global generators of Python, NumPy and torch, as they were when this was made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def torch_matches(self, other: "RandomState") -> bool:
        pairs = (self._cpu, other._cpu), (self._accelerator, other._accelerator)
        return all(ours is None or theirs is None or torch.equal(ours, theirs) for ours, theirs in pairs)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw from this state within the block, and go on afterwards as if nothing had been drawn."""
        present = RandomState(self._device)
        self._apply()
        try:
            yield
        finally:
            present._apply()

    def _apply(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._accelerator is not None:
            torch.get_device_module(self._device).set_rng_state(self._accelerator, self._device)


class _ClonedTensors(TorchFunctionMode):
    """``deepcopy`` refuses a tensor with a graph, and for a slice of a data set it copies the data set."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad and args[0].is_leaf)
        return func(*args, **kwargs or {})


def copy_of(value: T, memo: dict[int, Any] | None = None) -> T:
    with _ClonedTensors():
        return copy.deepcopy(value, memo)


class _QuietTrainer:
    """The Trainer as the reference model sees it. What it assigns stays here, and what it logs goes nowhere."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.loggers = [DummyLogger() for _ in trainer.loggers]
        self.logger = self.loggers[0] if self.loggers else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


def plain_copy(model: LightningModule, weights: Mapping[Tensor, Tensor], shared: Sequence[Any]) -> LightningModule:
    """The model as it would be unsharded and uncompiled, with the given parameters in place of its own."""
    trainer = model.trainer
    kept = [*shared, getattr(trainer, "datamodule", None), *trainer.loggers, *trainer.optimizers]
    kept += [getattr(module, "process_group", None) for module in model.modules()]
    memo: dict[int, Any] = {id(value): value for value in kept}
    memo |= {id(ours): theirs for ours, theirs in weights.items()}
    quiet = memo[id(trainer)] = _QuietTrainer(trainer)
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
    reference.trainer = cast(Trainer, quiet)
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


def copy_of_parameter(weight: nn.Parameter) -> nn.Parameter:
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
