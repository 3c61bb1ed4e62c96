"""A training script for the real launchers: ``python -m tests.strategies.failures.launched FOLDER ACTION RANK``."""

import os
import signal
import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from tests.strategies.checkpoints.resuming import adagrad, train
from tests.support.toy import Toy


def main(folder, action, culprit):
    def before_batch(trainer, module, batch, batch_idx):
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        (folder / f"step-{attempt}-{batch_idx}").touch()
        if (trainer.global_rank, batch_idx, attempt) != (culprit, 7, "0"):
            return
        if action == "raise":
            raise ArithmeticError("the cause")
        if action == "ctrl-c":
            os.killpg(0, signal.SIGINT)
        else:
            os.kill(os.getpid(), signal.Signals[action])

    saver = ModelCheckpoint(folder, every_n_train_steps=5, save_last=True)
    options = {"callbacks": [saver, LambdaCallback(on_train_batch_start=before_batch)]}
    result = train(Toy(adagrad), 2, "row_wise", "last", enable_checkpointing=True, **options)
    torch.save(result, folder / f"weights-{os.environ['LOCAL_RANK']}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
