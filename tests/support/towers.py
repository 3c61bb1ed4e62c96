"""The smallest model of plain tables, for tests that each change one thing about it, and stock Lightning to compare."""

import lightning as L
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn

from tests.support import ranks
from tests.support.toy import Loader, assert_same, make_trainer, this_rank, weights

ROWS, WIDTH, SIZE = 12, 4, 8


def batches(count=6):
    draw = {"generator": torch.Generator().manual_seed(1)}
    return [[*torch.randint(ROWS, (2, SIZE), **draw).clone(), torch.rand(SIZE, **draw)] for _ in range(count)]


def share(world, whole=None):
    """This rank's samples of each batch."""
    return Loader([part[this_rank() :: world].clone() for part in batch] for batch in whole or batches())


class Network:
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items, self.head = nn.Embedding(ROWS, WIDTH), nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, 1)
        self.seen = []

    def forward(self, users, items):
        return self.head(self.users(users) * self.items(items)).squeeze(1)

    def loss(self, users, items, labels):
        return nn.functional.mse_loss(self(users, items), labels)

    def training_step(self, batch, index):
        return self.loss(*batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Towers(Network, L.LightningModule):
    pass


class Manual(Towers):
    """Subclasses give `find_gradients`."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.find_gradients(*batch)
        self.optimizers().step()


def stock(**options):
    """Plain Lightning on one device, also inside a rank of a larger job."""
    return make_trainer(strategy="auto", plugins=[LightningEnvironment()], **options)


def fit_alike(make_model, world=1, sharding="auto", strategy=None, validate=False, callbacks=list, **options):
    """Train on every rank, and compare the weights and what the model kept in ``seen`` with stock Lightning's."""

    def outcome(make_trainer, data):
        model = make_model()
        validation = Loader(batches(2)) if validate else None
        make_trainer(callbacks=callbacks(), num_sanity_val_steps=0, **options).fit(model, data, validation)
        return weights(model) | {f"seen[{index}]": value.detach() for index, value in enumerate(model.seen)}

    def ours(**options):
        return make_trainer(world, strategy={"sharding": sharding, **(strategy or {})}, **options)

    expected = outcome(stock, Loader(batches()))
    for actual in ranks.run(lambda: outcome(ours, share(world)), world=world, time_limit=60):
        assert_same(actual, expected)
