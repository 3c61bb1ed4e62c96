"""A two-tower model, trained with sampled negatives: python examples/retrieval/two_tower.py ratings.dat"""

import torch
from next_movie import NextMovie, padded, run
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from lightning_rec.retrieval import softmax_loss

LENGTH, NEGATIVES = 10, 1024


class TwoTower(NextMovie):
    """One tower reads a user's latest movies. The other is the table of movies itself."""

    def __init__(self, movies: int, width: int = 32) -> None:
        super().__init__()
        self.movies = nn.Embedding(movies, width, padding_idx=0)
        self.watched = nn.EmbeddingBag(movies, width, padding_idx=0)
        self.user = nn.Sequential(nn.Dropout(0.2), nn.Linear(2 * width, width), nn.LayerNorm(width))
        with torch.no_grad():
            self.movies.weight *= 0.02
            self.watched.weight *= 0.02

    def forward(self, history: Tensor) -> Tensor:
        return self.user(torch.cat([self.watched(history[:, -LENGTH:]), self.watched(history[:, -1:])], dim=1))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        history, following = batch
        return softmax_loss(self(history), self.movies, following, negatives=NEGATIVES)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.005)


def samples(histories: list[Tensor]) -> TensorDataset:
    """Every movie, with those before it."""
    windows = padded([own[max(end - LENGTH, 0) : end + 1] for own in histories for end in range(1, len(own))])
    return TensorDataset(windows[:, :-1], windows[:, -1])


if __name__ == "__main__":
    ndcg = run(TwoTower, samples, batch_size=512, epochs=5)
