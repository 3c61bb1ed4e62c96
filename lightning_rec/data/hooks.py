"""The callback that ``TabularData`` adds to its Trainer, for what a data module has no hook to do."""

from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from typing_extensions import override

from lightning_rec.data.errors import DataError
from lightning_rec.data.loader import Loader

# ModelCheckpoint, EarlyStopping and Timer keep these. They were measured on the earlier rows.
_ABOUT_EARLIER_ROWS = {"best_model_score", "best_score", "time_elapsed"}


class DataHooks(Callback):
    """Makes every row count alike on any number of ranks, and tells resuming a run from continuing it on new rows.

    Args:
        count_anew: Whether epochs and steps on new rows count from 0 even if the Trainer's limits leave room.
    """

    loss_weight = 1.0

    def __init__(self, count_anew: bool = False) -> None:
        self.count_anew = count_anew

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        loader = trainer.train_dataloader
        self.loss_weight = loader.loss_weight(batch_idx) if isinstance(loader, Loader) else 1.0

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        # Every strategy averages the ranks' gradients, which would make the rows of a smaller share count more.
        if (weight := self.loss_weight) != 1 and loss.requires_grad:
            loss.register_hook(lambda gradient: gradient * weight)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _require_same_rows(trainer, trainer.train_dataloader)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _require_same_rows(trainer, trainer.val_dataloaders)

    @override
    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _require_same_rows(trainer, trainer.test_dataloaders)

    @override
    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _require_same_rows(trainer, trainer.predict_dataloaders)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Lightning counts an epoch that max_steps or max_time cut short as done. Its other batches are still due."""
        loop = checkpoint["loops"]["fit_loop"]
        if isinstance(trainer.train_dataloader, Loader):
            batches, epochs = loop["epoch_loop.batch_progress"]["current"], loop["epoch_progress"]
            if 0 < batches["ready"] < trainer.num_training_batches:
                for counts in (epochs["total"], epochs["current"]):
                    counts["processed"] = counts["completed"] = counts["started"] - 1

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """On new rows the weights and the optimizer go on, but no position, best score or patience does."""
        has_new_rows = getattr(getattr(trainer, "datamodule", None), "has_new_rows", None)
        if trainer.state.fn != "fit" or has_new_rows is None or not has_new_rows(checkpoint):
            return
        saved = checkpoint.pop("loops")["fit_loop"]
        states = checkpoint["callbacks"]
        checkpoint["callbacks"] = {key: state for key, state in states.items() if not _ABOUT_EARLIER_ROWS & set(state)}

        progress = saved["epoch_progress"]["current"]
        epochs = progress["started" if saved["epoch_loop.batch_progress"]["is_last_batch"] else "processed"]
        limits = ((epochs, trainer.max_epochs), (checkpoint["global_step"], trainer.max_steps))
        if self.count_anew or any(limit is not None and 0 <= limit <= done for done, limit in limits):
            rank_zero_info("Continuing on new rows. Epochs and steps count from 0.")
            return
        rank_zero_info(f"Continuing on new rows, from epoch {epochs} and step {checkpoint['global_step']}.")
        counts, epoch_loop = dict.fromkeys(progress, epochs), trainer.fit_loop.epoch_loop
        trainer.fit_loop.epoch_progress.load_state_dict({"total": counts, "current": counts})
        epoch_loop.on_load_checkpoint(saved["epoch_loop.state_dict"])
        for loop, name in (
            ("automatic_optimization", "optim_progress"),
            ("manual_optimization", "optim_step_progress"),
        ):
            getattr(getattr(epoch_loop, loop), name).load_state_dict(saved[f"epoch_loop.{loop}.{name}"])


def _require_same_rows(trainer: Trainer, loader: object) -> None:
    if trainer.world_size == 1 or not isinstance(loader, Loader):
        return
    contents = loader.rows.encoded.contents
    found: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(found, (contents.fingerprint, contents.rows))
    if len(set(found)) > 1:
        raise DataError(
            f"The ranks read different files, with {[rows for _, rows in found]} rows. Give every rank the same ones. "
            "If they are still being written, train on a copy."
        )
