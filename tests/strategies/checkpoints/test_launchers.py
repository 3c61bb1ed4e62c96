"""Failures under Lightning's own launcher and under torchrun."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

from tests.strategies.checkpoints.resuming import adagrad, uninterrupted
from tests.support.toy import assert_same


def launch(folder, action, culprit, launcher=()):
    """Returns once every process has ended, since they all hold the pipe."""
    command = [sys.executable, *launcher, "-m", "tests.strategies.checkpoints.launched", folder, action, str(culprit)]
    with subprocess.Popen(
        command,
        cwd=Path(__file__).parents[3],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # A shell starts a background job with SIGINT ignored, and Python would keep it so.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            output, _ = process.communicate(timeout=280)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL if not launcher else signal.SIGTERM)
            raise
    return process.returncode, output


def test_ctrl_c_ends_all_ranks_with_status_1(tmp_path):
    status, output = launch(tmp_path, "ctrl-c", 0)
    assert status == 1, output
    assert "Detected KeyboardInterrupt" in output
    assert not list(tmp_path.glob("weights-*"))


def test_torchrun_restarts_from_the_last_checkpoint_after_a_rank_is_killed(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    place = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    status, output = launch(tmp_path, "SIGKILL", 1, [*torchrun, *place])
    assert status == 0, output
    assert sorted(path.name for path in tmp_path.glob("step-1-*")) == [f"step-1-{n}" for n in range(5, 10)]
    assert_same(torch.load(tmp_path / "weights-1.pt"), uninterrupted(adagrad))
