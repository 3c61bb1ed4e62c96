"""Measures each rank's memory while it builds, saves and loads one large table, and over a long run.

python -m tests.strategies.checkpoints.memory --table-mib 512
python -m tests.strategies.checkpoints.memory --steps 5000
"""

import logging
import re
import tempfile
import threading
from argparse import ArgumentParser
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from tabulate import tabulate
from torch import nn

from lightning_rec.strategies import consolidate
from tests.support.ranks import Failure, outcomes
from tests.support.toy import Loader, Toy, make_batch, make_trainer, this_rank

WIDTH = 64


class OneTable(L.LightningModule):
    def __init__(self, mib):
        super().__init__()
        self.table = nn.EmbeddingBag(mib * 2**20 // (4 * WIDTH), WIDTH, device="meta")
        self.dense = nn.Linear(WIDTH, 1)

    def training_step(self, ids, batch_idx):
        return self.dense(self.table(ids)).sum()

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters())


class Bags(Toy):
    def __init__(self):
        super().__init__()
        del self.weighted, self.sequences
        self.dense = nn.Linear(40, 1)

    def forward(self, features):
        return self.dense(self.bags(features).values()).squeeze(1)


def status(*fields):
    text = Path("/proc/self/status").read_text()
    return sum(int(re.search(rf"{field}:\s+(\d+)", text)[1]) for field in fields) / 1024


def allocated():
    """MiB that the kernel cannot take back, unlike the pages of a mapped file."""
    return status("RssAnon", "RssShmem")


@contextmanager
def peak(results, name, base):
    """Record, in MiB above ``base``, the kernel's high-water mark and the highest sample of `allocated`."""
    done, samples = threading.Event(), [allocated()]

    def sample():
        while not done.wait(0.002):
            samples.append(allocated())

    Path("/proc/self/clear_refs").write_text("5")
    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    yield
    done.set()
    thread.join()
    results[name] = round(status("VmHWM") - base[0]), round(max(samples) - base[1])


def fit(mib, world, sharding, steps=1, resume=None):
    logging.disable(logging.INFO)
    trainer = make_trainer(world, strategy={"sharding": sharding}, max_epochs=steps)
    trainer.fit(OneTable(mib), Loader([torch.arange(64).view(8, 8)]), ckpt_path=resume)
    return trainer


def warmed_up(world):
    fit(1, world, "row_wise")
    return {}, (status("VmRSS"), allocated())


def build_and_save(mib, folder):
    results, base = warmed_up(2)
    with peak(results, "build and train, row-wise", base):
        trainer = fit(mib, 2, "row_wise")
    with peak(results, "save", base):
        trainer.save_checkpoint(folder / "sharded.ckpt")
    return results


def load(mib, path):
    results, base = warmed_up(2)
    with peak(results, f"load {path.name}, column-wise", base):
        fit(mib, 2, "column_wise", 2, path)
    return results


def join(folder):
    results = {}
    with peak(results, "consolidate", (status("VmRSS"), allocated())):
        consolidate(folder / "sharded.ckpt", folder / "one-file.ckpt")
    return results


def fresh(function, *args, world=2):
    results = outcomes(function, *args, world=world, time_limit=1800)
    assert not any(isinstance(result, Failure) for result in results), results
    return results


def peaks(mib, folder):
    """Each phase's (resident, allocated) peak on any rank. A rank's shard and its state come to ``mib``."""
    phases = [
        fresh(build_and_save, mib, folder),
        fresh(load, mib, folder / "sharded.ckpt"),
        fresh(join, folder, world=1),
        fresh(load, mib, folder / "one-file.ckpt"),
    ]
    return {name: max(rank[name] for rank in ranks) for ranks in phases for name in ranks[0]}


def long_run(steps, folder):
    """Allocated MiB at every tenth of a run on two ranks, with a checkpoint at each."""
    logging.disable(logging.INFO)
    marks, tenth = {}, steps // 10

    def mark(trainer, *_):
        if trainer.global_step % tenth == 0:
            marks[trainer.global_step] = round(allocated(), 1)

    batches = Loader(make_batch(1000 * this_rank() + step, size=64) for step in range(100))
    callbacks = [LambdaCallback(on_train_batch_end=mark), ModelCheckpoint(folder, every_n_train_steps=tenth)]
    options = {"max_epochs": -1, "max_steps": steps, "callbacks": callbacks, "enable_checkpointing": True}
    make_trainer(2, strategy={"sharding": "row_wise"}, **options).fit(Bags(), batches)
    return marks


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--table-mib", type=int)
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.table_mib:
            rows = [(name, *figures) for name, figures in peaks(arguments.table_mib, Path(scratch)).items()]
            print(tabulate(rows, ["phase", "resident MiB", "allocated MiB"], "github"))
        if arguments.steps:
            first, second = fresh(long_run, arguments.steps, Path(scratch))
            rows = [(step, first[step], second[step]) for step in first]
            print(tabulate(rows, ["step", "rank 0 MiB", "rank 1 MiB"], "github"))
