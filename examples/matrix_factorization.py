"""Biased matrix factorization on generated ratings, with plain ``nn.Embedding`` tables."""

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_rec  # noqa: F401

USERS, ITEMS = 500, 300


class MatrixFactorization(L.LightningModule):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.user, self.item = nn.Embedding(USERS, width), nn.Embedding(ITEMS, width)
        self.user_bias, self.item_bias = nn.Embedding(USERS, 1), nn.Embedding(ITEMS, 1)
        self.mean = nn.Parameter(torch.zeros(()))
        for table in (self.user, self.item, self.user_bias, self.item_bias):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        biases = (self.user_bias(users) + self.item_bias(items)).squeeze(1)
        return self.mean + biases + (self.user(users) * self.item(items)).sum(dim=1)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        users, items, ratings = batch
        loss = nn.functional.mse_loss(self(users, items), ratings)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=0.2, initial_accumulator_value=1e-4)


def dataset(size: int = 20_000) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    tastes, traits = (torch.randn(count, 2, generator=generator) for count in (USERS, ITEMS))
    users, items = (torch.randint(count, (size,), generator=generator) for count in (USERS, ITEMS))
    return TensorDataset(users, items, 3 + (tastes[users] * traits[items]).sum(dim=1))


if __name__ == "__main__":
    L.seed_everything(0)
    trainer = L.Trainer(strategy="rec_sharded", max_epochs=3)
    trainer.fit(MatrixFactorization(), DataLoader(dataset(), batch_size=256, shuffle=True))
