"""Ways to run the command, and small files to run it on."""

import contextlib
import io
import os
import random
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch

from lightning_rec.cli import main

CONFIGS = Path(__file__).parents[2] / "configs"
COMMAND = str(Path(sys.executable).with_name("lightning-rec"))
QUIET = ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false", "--trainer.accelerator=cpu"]


def results(output):
    """What fit prints when it ends."""
    found = dict(re.findall(r"^(train_loss|val_\S+|checkpoint): (.+)$", output, re.MULTILINE))
    return {name: value if name == "checkpoint" else float(value) for name, value in found.items()}


def metric(output, name):
    """A figure from the table that validate and test print."""
    return float(re.search(rf"{name}\W+(0\.\d+)", output)[1])


def command(subcommand, *args, folder="."):
    """Runs the command in this process, and gives what it printed. A warning to the user is an error."""
    argv = ["lightning-rec", subcommand, *map(str, args), *QUIET]
    output, threads = io.StringIO(), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with (
            mock.patch("sys.argv", argv),
            contextlib.redirect_stdout(output),
            contextlib.chdir(folder),
            warnings.catch_warnings(action="error", category=UserWarning),
        ):
            warnings.filterwarnings("ignore", "GPU available but not used")
            main()
    finally:
        torch.set_num_threads(threads)
    return output.getvalue()


def process(*argv, **environment):
    """The exit status and all the output of a fresh process. Its ranks do not outlive the time limit."""
    with subprocess.Popen(
        list(map(str, argv)),
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as started:
        try:
            output, _ = started.communicate(timeout=240)
        except subprocess.TimeoutExpired:
            os.killpg(started.pid, signal.SIGKILL)
            raise
    return started.returncode, output


def write_clicks(path, rows=1000, day=0):
    """Even users click far more than odd ones. Each day brings new users."""
    draw = random.Random(day)
    users = [draw.randrange(30 + 10 * day) for _ in range(rows)]
    lines = [f"{u},i{draw.randrange(9)},{int(draw.random() < (0.15 if u % 2 else 0.85))}\n" for u in users]
    Path(path).write_text("user,item,clicked\n" + "".join(lines))
    return Path(path).resolve()


def write_criteo(path, rows=3000):
    """Criteo's layout, in which the first count decides the label."""
    draw = random.Random(0)
    with Path(path).open("w") as file:
        for _ in range(rows):
            counts = [draw.randrange(100), *(draw.choice(["", -1, 3, 900]) for _ in range(12))]
            ids = [draw.choice(["", "68fd1e64", "05db9164", "12e45678"]) for _ in range(26)]
            print(int(counts[0] < 25), *counts, *ids, sep="\t", file=file)
    return Path(path).resolve()


def export(checkpoint):
    with mock.patch("sys.argv", ["lightning-rec", "export", "--ckpt_path", str(checkpoint)]):
        main()
