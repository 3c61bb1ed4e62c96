"""A SASRec-style next-item model on generated histories, padded with id 0, with plain ``nn.Embedding`` tables."""

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_rec  # noqa: F401

ITEMS, LENGTH = 400, 12


class SASRec(L.LightningModule):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.item = nn.Embedding(ITEMS + 1, width, padding_idx=0)
        self.position = nn.Embedding(LENGTH, width)
        self.block = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)
        with torch.no_grad():
            self.item.weight *= width**-0.5

    def forward(self, history: Tensor) -> Tensor:
        states = self.item(history)
        states *= self.item.embedding_dim**0.5
        states += self.position(torch.arange(LENGTH, device=history.device))
        future = nn.Transformer.generate_square_subsequent_mask(LENGTH, device=history.device)
        return self.block(states * (history != 0).unsqueeze(-1), future, is_causal=True)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        history, following, negatives = batch
        states = self(history)
        right, wrong = ((states * self.item(items)).sum(dim=-1) for items in (following, negatives))
        losses = nn.functional.softplus(-right) + nn.functional.softplus(wrong)
        loss = (losses * (history != 0)).mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=0.1, initial_accumulator_value=1e-4)


def dataset(size: int = 8_000) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    strides = torch.randint(1, 3, (size, LENGTH + 1), generator=generator)
    walks = (torch.randint(ITEMS, (size, 1), generator=generator) + strides.cumsum(dim=1)) % ITEMS + 1
    walks *= torch.arange(LENGTH + 1) >= torch.randint(LENGTH - 2, (size, 1), generator=generator)
    return TensorDataset(walks[:, :-1], walks[:, 1:], torch.randint(1, ITEMS + 1, (size, LENGTH), generator=generator))


if __name__ == "__main__":
    L.seed_everything(0)
    trainer = L.Trainer(strategy="rec_sharded", max_epochs=3)
    trainer.fit(SASRec(), DataLoader(dataset(), batch_size=128, shuffle=True))
