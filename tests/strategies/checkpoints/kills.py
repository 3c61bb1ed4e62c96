"""Kills ranks at seeded random moments of a save, and checks what they leave.

python -m tests.strategies.checkpoints.kills 100
"""

import logging
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from itertools import count
from pathlib import Path

import lightning as L
import torch
from torch import nn

from lightning_rec._common.sharded import SpreadTensor
from lightning_rec.strategies import consolidate
from tests.support.ranks import Failure, outcomes
from tests.support.toy import Loader, make_trainer, this_rank


class Stamped(L.LightningModule):
    """Each save is of one number, in every weight and all of the optimizer's state, so that any mix shows."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(20_000, 16) for _ in range(3))
        self.dense = nn.Linear(16, 1)

    def training_step(self, ids, batch_idx):
        return self.dense(sum(table(ids) for table in self.tables)).sum()

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["stamp"] = self.stamp
        for tensor in tensors_of(checkpoint):
            shards = [tensor.local] if isinstance(tensor, SpreadTensor) else [tensor]
            for shard in shards:
                shard.fill_(self.stamp)


def tensors_of(checkpoint):
    sums = [state["sum"] for state in checkpoint["optimizer_states"][0]["state"].values()]
    return [*checkpoint["state_dict"].values(), *sums]


def save_until_killed(folder, first_stamp, world, victims, moment):
    logging.disable(logging.INFO)
    model, trainer = Stamped(), make_trainer(world, strategy={"sharding": "row_wise"})
    trainer.fit(model, Loader([torch.arange(4)]))
    model.stamp = 0
    for path in (folder / "timing.ckpt", folder / ("timing.ckpt" if first_stamp > 1 else "target.ckpt")):
        started = time.monotonic()
        trainer.save_checkpoint(path)
    if this_rank() in victims:
        # With no handler, the kernel ends the process at that moment, as it does for SIGKILL.
        signal.setitimer(signal.ITIMER_REAL, moment * (time.monotonic() - started))
    for model.stamp in count(first_stamp):
        if this_rank() == 0:
            (folder / f"began-{model.stamp}").touch()
        trainer.save_checkpoint(folder / "target.ckpt")


def kill_and_check(kills, folder, seed=0):
    """Each round overwrites what the last one left. Counts the old and the new that survived."""
    generator, survivors, stamp = random.Random(seed), Counter(), 0
    for number in range(kills):
        world, victims = generator.choice([(2, [0]), (2, [1]), (2, [0, 1]), (2, [0, 1]), (1, [0])])
        first, moment = 1000 * number + 1, generator.uniform(0.001, 1)
        results = outcomes(save_until_killed, folder, first, world, victims, moment, world=world)
        assert Failure("exit", str(-signal.SIGALRM)) in results, results
        began = max([first, *(int(path.name.removeprefix("began-")) for path in folder.glob("began-*"))])
        old = stamp if began == first else began - 1

        consolidate(folder / "target.ckpt", folder / "found.ckpt")
        found = torch.load(folder / "found.ckpt")
        stamp, tensors = found["stamp"], tensors_of(found)
        assert stamp in (old, began), f"kill {number} left save {stamp}, and not {old} or {began}"
        assert len(tensors) == 10
        assert all((tensor == stamp).all() for tensor in tensors), f"kill {number} left a mix"
        survivors["old" if stamp == old else "new"] += 1
    assert len(list(folder.glob(".*.saving-*"))) <= 1, "killed saves pile up"
    return survivors


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(f"Whole checkpoints: {dict(kill_and_check(int(sys.argv[1]), Path(scratch)))}")
