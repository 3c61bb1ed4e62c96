"""The callback that ``TabularData`` adds to its Trainer, for what a data module has no hook to do."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from typing_extensions import override

from lightning_rec.data.loader import Loader


class DataHooks(Callback):
    """Makes every row count alike, however a batch splits among the ranks."""

    loss_weight = 1.0

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        loader = trainer.train_dataloader
        self.loss_weight = loader.loss_weight(batch_idx) if isinstance(loader, Loader) else 1.0

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        # Every strategy averages the ranks' gradients, which would make the rows of a smaller share count more.
        if (weight := self.loss_weight) != 1 and loss.requires_grad:
            loss.register_hook(lambda gradient: gradient * weight)
