"""Private names of Lightning. tests/_compat/test_private_names.py lists those that we override or set."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors import accelerator_connector
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState


def in_notebook() -> bool:
    return bool(accelerator_connector._IS_INTERACTIVE)


def uploads_checkpoints(logger: object) -> bool:
    """Whether it was given ``log_model``, as W&B's and MLflow's take it."""
    return bool(getattr(logger, "_log_model", False))


def built_by_cli(module: LightningModule) -> bool:
    # The key is absent where `save_hyperparameters` was given names.
    savers = (base.__name__ for callback in vars(module.trainer)["callbacks"] for base in type(callback).__mro__)
    return "_instantiator" in module.hparams or "SaveConfigCallback" in savers


@contextmanager
def forget_saves(callback: object) -> Iterator[None]:
    """Keep a ``ModelCheckpoint`` from linking ``last.ckpt`` to a save that did not happen, and from counting it."""
    state = vars(callback)
    names: list[str] = ["save_last", "_last_global_step_saved", "_last_checkpoint_saved"]
    kept = {name: state[name] for name in names if name in state}
    if "save_last" in kept:
        state["save_last"] = False
    try:
        yield
    finally:
        state.update(kept)


def set_batch_size(trainer: Trainer, size: int) -> None:
    """Tell ``self.log`` the size of the batch, which it cannot read from a KeyedJaggedTensor."""
    if trainer._results is not None:
        trainer._results.batch_size = size


def is_profiler_hook(hook: object) -> bool:
    """Whether this is one of the hooks that ``profiler="pytorch"`` puts on every module, to name it in the trace."""
    return type(getattr(getattr(hook, "func", None), "__self__", None)).__name__ == "RegisterRecordFunction"


def profile_of(trainer: Trainer) -> Callable[[str], Any] | None:
    """How the Trainer's profiler times a block, if it has one."""
    profiler = vars(trainer)["profiler"]
    return None if type(profiler).__name__ == "PassThroughProfiler" else profiler.profile


def finds_unused_parameters(strategy: DDPStrategy) -> bool:
    options = strategy._ddp_kwargs
    return bool(options.get("find_unused_parameters")) and not options.get("static_graph")


def average_dense_layers(strategy: DDPStrategy, is_dense: Callable[[Any], bool]) -> None:
    """Start the periodic averaging of post-local SGD, if the strategy's hook asks for it."""
    if isinstance(strategy._ddp_comm_state, PostLocalSGDState):
        strategy._enable_model_averaging()
        averager: Any = strategy._model_averager
        average = averager.average_parameters
        averager.average_parameters = lambda parameters: average(filter(is_dense, parameters))


def sync_batch_norm(strategy: DDPStrategy, module: LightningModule) -> None:
    if strategy._layer_sync:
        strategy._layer_sync.apply(module)


def broadcast_dense_state(module: torch.nn.Module) -> None:
    _sync_module_states(module)


def process_group_timeout(strategy: DDPStrategy) -> Any:
    return strategy._timeout


def move_state_to_device(optimizers: list[torch.optim.Optimizer], device: torch.device) -> None:
    _optimizers_to_device(optimizers, device)
