"""Private names of Lightning. tests/_compat/test_private_names.py lists those that we override or set."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.fabric.plugins.io import torch_io
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core import saving
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.strategies import DDPStrategy


def explain_failed_loads(explain: Callable[[Any, IsADirectoryError], None]) -> None:
    """Lightning has no hook around the opening of a checkpoint, so wrap its function. Only the error changes."""
    load = vars(saving)["pl_load"]

    def load_or_explain(path_or_url: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return load(path_or_url, *args, **kwargs)
        except IsADirectoryError as error:
            explain(path_or_url, error)
            raise

    vars(saving)["pl_load"] = vars(torch_io)["pl_load"] = load_or_explain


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
