"""Private names of Lightning. tests/_compat/test_private_names.py lists those that we override or set."""

from typing import Any

import torch
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.strategies import DDPStrategy


def set_batch_size(trainer: Trainer, size: int) -> None:
    """Tell ``self.log`` the size of the batch, which it cannot read from a KeyedJaggedTensor."""
    if trainer._results is not None:
        trainer._results.batch_size = size


def sync_batch_norm(strategy: DDPStrategy, module: LightningModule) -> None:
    if strategy._layer_sync:
        strategy._layer_sync.apply(module)


def broadcast_dense_state(module: torch.nn.Module) -> None:
    _sync_module_states(module)


def process_group_timeout(strategy: DDPStrategy) -> Any:
    return strategy._timeout


def move_state_to_device(optimizers: list[torch.optim.Optimizer], device: torch.device) -> None:
    _optimizers_to_device(optimizers, device)
