"""Runs that stop and resume. All of them see the same global batches, whatever their world size."""

from functools import cache
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rec._common.ranks import Ranks
from lightning_rec.optim import RowWiseAdagrad, SplitOptimizer
from lightning_rec.strategies.checkpoints import loading
from lightning_rec.strategies.checkpoints.location import Location
from tests.support.toy import Reference, Toy, join, make_batch, make_trainer, this_rank, weights

STEPS = 10


def scheduled(optimizer):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)
    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def adagrad(model):
    return scheduled(torch.optim.Adagrad(model.parameters(), lr=0.05, lr_decay=0.1, eps=1e-3))


def adam(model):
    # Tables add eps where SparseAdam does, and the reference where Adam does, so it is kept negligible.
    return scheduled(torch.optim.Adam(model.parameters(), lr=0.02, eps=1e-14))


def momentum(model):
    return scheduled(torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, dampening=0.1))


def split(model):
    return scheduled(
        SplitOptimizer(
            model,
            tables=lambda tables: RowWiseAdagrad(tables, lr=0.05, eps=1e-3),
            dense=lambda dense: torch.optim.Adam(dense, lr=0.02, eps=1e-4),
        )
    )


OPTIMIZERS = [adagrad, adam, momentum, split]
MIXED = {"shared": "row_wise", "mean": "table_wise", "history": "row_wise", "tiny": "data_parallel"}


class Positioned:
    """A loader that knows its position. A global batch has six parts, which 1, 2 or 3 ranks share evenly."""

    def __init__(self, world=1, rank=None):
        self.world, self.rank, self.position = world, this_rank() if rank is None else rank, 0

    def __len__(self):
        return STEPS

    def __iter__(self):
        while self.position < STEPS:
            self.position += 1
            yield join([make_batch(6 * self.position + p, size=2) for p in range(self.rank, 6, self.world)])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def train(model, world=1, sharding="auto", resume=None, save_in=None, strategy=None, **options):
    """Train to the last step, and return the weights. With ``save_in``, save every fifth step."""
    if save_in is not None:
        saver = ModelCheckpoint(save_in, "{step}", every_n_train_steps=5, save_top_k=-1)
        options = {"enable_checkpointing": True, "callbacks": [saver], **options}
    if not isinstance(strategy, str):
        strategy = {"sharding": sharding, **(strategy or {})}
    trainer = make_trainer(world, strategy=strategy, **options)
    trainer.fit(model, Positioned(world), ckpt_path=resume)
    return weights(model)


def fitted(world=1, steps=1, sharding="row_wise", **options):
    trainer = make_trainer(world, strategy={"sharding": sharding}, max_steps=steps, **options)
    trainer.fit(Toy(adagrad), Positioned(world))
    return trainer


def opened(path):
    return loading.load(Location.of(path), Ranks(torch.device("cpu")), None)


class Touches:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@cache
def uninterrupted(optimizer, steps=STEPS, lazy=False):
    """In plain float64 PyTorch."""
    return Reference(Toy(optimizer)).train(list(Positioned(rank=0))[:steps], lazy=lazy)
