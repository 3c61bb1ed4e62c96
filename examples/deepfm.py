"""DeepFM on generated clicks. Each field has two plain ``nn.Embedding`` tables, one of them of width 1."""

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_rec  # noqa: F401

FIELDS = (1000, 400, 50, 12, 3)


class DeepFM(L.LightningModule):
    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.linear = nn.ModuleList(nn.Embedding(rows, 1) for rows in FIELDS)
        self.factors = nn.ModuleList(nn.Embedding(rows, width) for rows in FIELDS)
        self.deep = nn.Sequential(nn.Linear(len(FIELDS) * width, 32), nn.ReLU(), nn.Linear(32, 1))
        for table in (*self.linear.parameters(), *self.factors.parameters()):
            nn.init.normal_(table, std=0.05)

    def forward(self, fields: Tensor) -> Tensor:
        linear = sum(table(fields[:, index]) for index, table in enumerate(self.linear))
        factors = torch.stack([table(fields[:, index]) for index, table in enumerate(self.factors)], dim=1)
        pairs = (factors.sum(dim=1).square() - factors.square().sum(dim=1)).sum(dim=1) / 2
        return (linear + self.deep(factors.flatten(1))).squeeze(1) + pairs

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        fields, clicks = batch
        loss = nn.functional.binary_cross_entropy_with_logits(self(fields), clicks)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=0.05, initial_accumulator_value=1e-4)


def dataset(size: int = 20_000) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    columns = [torch.randint(rows, (size,), generator=generator) for rows in FIELDS]
    logits = sum(torch.randn(rows, generator=generator)[ids] for rows, ids in zip(FIELDS, columns, strict=True))
    return TensorDataset(torch.stack(columns, dim=1), torch.bernoulli(torch.sigmoid(logits), generator=generator))


if __name__ == "__main__":
    L.seed_everything(0)
    trainer = L.Trainer(strategy="rec_sharded", max_epochs=3)
    trainer.fit(DeepFM(), DataLoader(dataset(), batch_size=256, shuffle=True))
