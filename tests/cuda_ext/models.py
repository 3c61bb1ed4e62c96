"""Small models for whole fits on a GPU, real or simulated. All tables have one width, so that few kernels are built."""

from dataclasses import dataclass

import lightning as L
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

from tests.support.toy import Loader, make_trainer, weights

ROWS, WIDTH, SIZE = 30, 16, 8
KEYS = ["a", "b", "c"]


@dataclass
class Batch:
    features: KeyedJaggedTensor
    columns: torch.Tensor
    ids: torch.Tensor
    offsets: torch.Tensor
    labels: torch.Tensor

    def to(self, device):
        return Batch(*(part.to(device) for part in vars(self).values()))


def make_batch(seed, size=SIZE, lengths=(1, 4), keys=KEYS):
    draw = {"generator": torch.Generator().manual_seed(seed)}
    lengths = torch.randint(*lengths, (len(keys) + 1, size), **draw)
    values, ids = (torch.randint(ROWS, (int(part.sum()),), **draw) for part in (lengths[1:], lengths[0]))
    return Batch(
        KeyedJaggedTensor(keys, values, lengths=lengths[1:].flatten().clone()),
        torch.randint(ROWS, (size, 3), **draw),
        ids,
        lengths[0].cumsum(0) - lengths[0],
        torch.rand(size, **draw),
    )


def batches(count, **options):
    return [make_batch(seed, **options) for seed in range(count)]


def collection(keys):
    return EmbeddingBagCollection([EmbeddingBagConfig(ROWS, WIDTH, key) for key in keys])


class Pooled(L.LightningModule):
    """One collection. Subclasses give other `tables` and `embed`."""

    def __init__(self, optimizer=lambda model: torch.optim.Adagrad(model.parameters(), lr=0.05, eps=1e-3)):
        super().__init__()
        torch.manual_seed(0)
        self.optimizer, self.parts = optimizer, nn.ModuleList(self.tables())
        self.head = nn.Sequential(nn.Linear(self.embed(make_batch(0)).shape[1], 4), nn.Tanh(), nn.Linear(4, 1))

    def tables(self):
        return [collection(KEYS)]

    def embed(self, batch):
        return torch.cat([part(batch.features).values() for part in self.parts], dim=1)

    def loss(self, batch):
        return nn.functional.mse_loss(self.head(self.embed(batch)).squeeze(1), batch.labels)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.optimizer(self)


class TwoTowers(Pooled):
    """Each takes some of the batch's keys, in another order."""

    def tables(self):
        return [collection(["c", "a"]), collection(["b"])]


class Sequences(Pooled):
    def tables(self):
        return [EmbeddingCollection([EmbeddingConfig(ROWS, WIDTH, key) for key in "ba"], need_indices=True)]

    def embed(self, batch):
        sums = []
        for jagged in self.parts[0](batch.features).values():
            rows = jagged.values() * (1 + jagged.weights()[:, None] / ROWS)
            samples = torch.repeat_interleave(jagged.lengths(), output_size=len(rows))
            sums.append(rows.new_zeros(len(batch.labels), WIDTH).index_add(0, samples, rows))
        return torch.cat(sums, dim=1)


class Plain(Pooled):
    """Ids from columns, from a list with offsets, and worked out in the step. Some are padding."""

    def tables(self):
        bags = [nn.EmbeddingBag(ROWS, WIDTH, mode="sum", padding_idx=row) for row in (3, None)]
        return [*(nn.Embedding(ROWS, WIDTH, padding_idx=row) for row in (None, 2, None)), *bags]

    def embed(self, batch):
        first, second, computed, padded, plain = self.parts
        rows = [first(batch.columns[:, 0]), second(batch.columns[:, 1]), computed(batch.columns.sum(1) % ROWS)]
        return torch.cat([*rows, padded(batch.ids, batch.offsets), plain(batch.columns)], dim=1)


def train(model, data, *callbacks, **options):
    make_trainer(callbacks=list(callbacks), **options).fit(model, Loader(data))
    return weights(model)
