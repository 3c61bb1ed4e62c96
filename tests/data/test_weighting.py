import os

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torchmetrics import MeanMetric

from lightning_rec.data import DataError, TabularData
from lightning_rec.ranker import Ranker
from tests.support import ranks

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Biases(L.LightningModule):
    """A user's own module, whose loss is a plain mean."""

    def __init__(self):
        super().__init__()
        self.users = torch.nn.Embedding.from_pretrained(torch.zeros(4096, 1), freeze=False)
        self.bias = torch.nn.Parameter(torch.zeros(()))
        self.loss = MeanMetric()

    def predict_step(self, batch, index):
        return self.users(batch.sparse["user"].values()).squeeze(1) + self.bias

    def training_step(self, batch, index):
        return (self.predict_step(batch, index) - batch.labels).square().mean()

    def validation_step(self, batch, index):
        loss = self.training_step(batch, index)
        self.loss.update(loss, len(batch.labels))
        self.log("val_loss", self.loss, batch_size=len(batch.labels))
        # Lightning's own ddp rounds the ranks' mean count of rows down.
        if type(self.trainer.strategy) is not DDPStrategy and self.trainer.world_size > 1:
            self.log("synced_loss", loss, batch_size=len(batch.labels), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def validated(path, make_model, strategy, devices, batch_size, accumulate):
    L.seed_everything(0, verbose=False)
    data = TabularData(path, "clicked", val_path=path, batch_size=batch_size)
    trainer = L.Trainer(
        accelerator="cpu",
        strategy=strategy,
        devices=devices,
        plugins=[LightningEnvironment()],
        max_epochs=2,
        accumulate_grad_batches=accumulate,
        num_sanity_val_steps=0,
        **QUIET,
    )
    trainer.fit(make_model(), data)
    metrics = trainer.callback_metrics
    torch.testing.assert_close(metrics.get("synced_loss", metrics["val_loss"]), metrics["val_loss"])
    return {name: value.item() for name, value in trainer.callback_metrics.items() if name.startswith("val")}


@pytest.mark.parametrize(
    ("make_model", "strategy", "rows", "batch_size", "accumulate"),
    [
        (Biases, "rec_sharded", 11, 4, 1),  # the last batch splits unevenly
        (Biases, "rec_sharded", 13, 3, 2),  # so does every batch, and the last has fewer rows than there are ranks
        (Biases, "ddp", 13, 3, 2),
        (Ranker, "rec_sharded", 16, 5, 1),
    ],
)
def test_two_ranks_give_the_result_of_one(write, make_model, strategy, rows, batch_size, accumulate):
    path = write("clicked,user\n" + "".join(f"{n % 3 == 0:d},u{n % 7}\n" for n in range(rows)))
    alone = validated(path, make_model, "auto" if make_model is Biases else strategy, 1, batch_size, accumulate)
    assert "val_loss" in alone
    for result in ranks.run(validated, path, make_model, strategy, 2, batch_size, accumulate):
        assert result == pytest.approx(alone, rel=1e-5)


def test_ranks_that_read_different_files_are_stopped(write):
    def fit(paths):
        with pytest.raises(DataError, match=r"different files, with \[4, 5\] rows"):
            validated(paths[int(os.environ["LOCAL_RANK"])], Biases, "ddp", 2, 8, 1)

    ranks.run(fit, [write("clicked,user\n" + "0,a\n" * n + "1,b\n", f"{n}.csv") for n in (3, 4)])
