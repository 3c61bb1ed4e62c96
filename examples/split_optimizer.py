"""Gives fused tables, non-fused tables and dense layers a learning rate each, and reports which of them change.

python examples/split_optimizer.py --fused 0.1 --non-fused 0 --dense 0.1
"""

import argparse
from functools import partial

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_rec.optim import RowWiseAdagrad, SplitOptimizer
from lightning_rec.strategies import RecShardedStrategy


class Model(L.LightningModule):
    def __init__(self, fused: float, non_fused: float, dense: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.users = nn.Embedding(1000, 8)
        self.countries = nn.Embedding(20, 8)
        self.head = nn.Linear(16, 1)

    def forward(self, users: Tensor, countries: Tensor) -> Tensor:
        return self.head(torch.cat([self.users(users), self.countries(countries)], dim=1)).squeeze(1)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        users, countries, targets = batch
        return nn.functional.mse_loss(self(users, countries), targets)

    def configure_optimizers(self) -> SplitOptimizer:
        return SplitOptimizer(
            self,
            tables=partial(RowWiseAdagrad, lr=self.hparams.fused),
            non_fused_tables=partial(RowWiseAdagrad, lr=self.hparams.non_fused),
            dense=partial(torch.optim.Adagrad, lr=self.hparams.dense),
        )


def changed(fused: float, non_fused: float, dense: float) -> dict[str, bool]:
    L.seed_everything(0)
    model = Model(fused, non_fused, dense)
    data = TensorDataset(torch.randint(1000, (256,)), torch.randint(20, (256,)), torch.randn(256))

    def probe() -> dict[str, Tensor]:
        with torch.no_grad():
            users, countries = model.users(torch.arange(1000)), model.countries(torch.arange(20))
            return {"fused": users, "non-fused": countries, "dense": model.head.weight.clone()}

    before = probe()
    strategy = RecShardedStrategy(sharding={"users": "row_wise", "countries": "data_parallel"})
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, barebones=True)
    trainer.fit(model, DataLoader(data, batch_size=32))
    return {group: not torch.equal(after, before[group]) for group, after in probe().items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for group in ("fused", "non-fused", "dense"):
        parser.add_argument(f"--{group}", type=float, default=0.1)
    # One write, so that the ranks' lines do not mix.
    print(f"Changed: {changed(**vars(parser.parse_args()))}\n", end="")
