"""SASRec, trained with the exact softmax: python examples/retrieval/sasrec.py ratings.dat"""

import torch
from next_movie import NextMovie, padded, run
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from lightning_rec.retrieval import softmax_loss

LENGTH = 10


class SASRec(NextMovie):
    """One table gives the inputs and is the catalogue."""

    def __init__(self, movies: int, width: int = 32) -> None:
        super().__init__()
        self.movies, self.positions = (
            nn.Embedding(movies, width, padding_idx=0),
            nn.Parameter(torch.zeros(LENGTH, width)),
        )
        self.block = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.2, batch_first=True)
        with torch.no_grad():
            self.movies.weight *= 0.02

    def states(self, history: Tensor) -> Tensor:
        future = nn.Transformer.generate_square_subsequent_mask(LENGTH, device=history.device)
        inputs = (self.movies(history) + self.positions) * (history != 0).unsqueeze(-1)
        return self.block(inputs, future, is_causal=True)

    def forward(self, history: Tensor) -> Tensor:
        return self.states(history[:, -LENGTH:])[:, -1]

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        history, following = batch
        # A target of 0, the table's padding_idx, is ignored.
        return softmax_loss(self.states(history).flatten(0, 1), self.movies, (following * (history != 0)).flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.003)


def samples(histories: list[Tensor]) -> TensorDataset:
    """Each history, cut into windows from its end."""
    windows = padded([own[max(end - LENGTH - 1, 0) : end] for own in histories for end in range(len(own), 1, -LENGTH)])
    return TensorDataset(windows[:, :-1], windows[:, 1:])


if __name__ == "__main__":
    ndcg = run(SASRec, samples, batch_size=128, epochs=4)
