"""What the two models share: MovieTweetings as histories, the search that judges them, and the popularity baseline.

The data is by Simon Dooms, under the MIT licence: https://github.com/sidooms/MovieTweetings. Each user's last rating is
left out of training, and is to be found among all the movies that the user has not rated before it.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_rec.retrieval import RankingMetrics, top_k

K = 10


def read_histories(path: Path) -> list[Tensor]:
    """Each user's movies, oldest first. They are numbered from 1, since 0 is padding."""
    ratings = [[int(field) for field in line.split("::")] for line in path.read_text().splitlines()]
    numbers: dict[int, int] = {}
    histories = defaultdict(list)
    for user, movie, _, _ in sorted(ratings, key=lambda rating: rating[3]):
        histories[user].append(numbers.setdefault(movie, len(numbers) + 1))
    return [torch.tensor(history) for history in histories.values()]


def padded(histories: list[Tensor]) -> Tensor:
    return pad_sequence(histories, batch_first=True, padding_side="left")


class NextMovie(L.LightningModule):
    """``forward`` turns histories into queries, and ``movies`` is the catalogue."""

    movies: nn.Embedding

    def __init__(self) -> None:
        super().__init__()
        self.metrics = RankingMetrics(K)

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        history, last = batch
        # Each history has some padding, so row 0 is excluded too.
        _, found = top_k(self(history), self.movies, K, exclude=history)
        self.metrics.update(found, last)

    def on_test_epoch_end(self) -> None:
        self.log_dict(self.metrics.compute())
        self.metrics.reset()


def most_popular(training: list[Tensor], held_out: TensorDataset, movies: int) -> float:
    counts = nn.Embedding.from_pretrained(torch.cat(training).bincount(minlength=movies).float()[:, None])
    (history, last), metrics = held_out.tensors, RankingMetrics(K)
    metrics.update(top_k(torch.ones(len(last), 1), counts, K, exclude=history)[1], last)
    return float(metrics.compute()[f"ndcg@{K}"])


def run(
    model_for: Callable[[int], NextMovie], samples_of: Callable[[list[Tensor]], Dataset], batch_size: int, epochs: int
) -> tuple[float, float]:
    """Trains, and gives the NDCG of the model and of the most popular movies."""
    parser = argparse.ArgumentParser()
    parser.add_argument("ratings", type=Path, help="MovieTweetings' ratings.dat")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--devices", type=int, default=1)
    options = parser.parse_args()
    L.seed_everything(0)
    histories = read_histories(options.ratings)
    movies, training = int(torch.cat(histories).max()) + 1, [history[:-1] for history in histories]
    tested = [history for history in histories if len(history) > 1]
    everything = nn.functional.pad(padded(tested), (1, 0))
    held_out = TensorDataset(everything[:, :-1], everything[:, -1])

    model = model_for(movies)
    trainer = L.Trainer(strategy="rec_sharded", devices=options.devices, max_epochs=options.epochs)
    trainer.fit(model, DataLoader(samples_of(training), batch_size, shuffle=True))
    ours = trainer.test(model, DataLoader(held_out, 1024))[0][f"ndcg@{K}"]
    popular = most_popular(training, held_out, movies)
    trainer.print(f"NDCG@{K}: {ours:.4f}, and {popular:.4f} for the most popular movies")
    return ours, popular
