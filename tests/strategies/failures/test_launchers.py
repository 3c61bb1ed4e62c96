"""Failures under Lightning's own launcher and under torchrun's agent.

Every process that can be is forked, since a new interpreter takes seconds to import torch.
"""

import logging
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch.distributed.launcher import LaunchConfig, elastic_launch

from tests.strategies.checkpoints.resuming import adagrad, uninterrupted
from tests.strategies.failures import launched
from tests.support.ranks import outcomes
from tests.support.toy import assert_same


def launch(folder, start):
    """Run ``start`` as a shell would a command, in a process group of its own, of which nothing outlasts this."""

    def leader():
        os.setsid()
        (folder / "group").write_text(str(os.getpid()))
        del os.environ["LOCAL_RANK"], os.environ["NODE_RANK"]
        return start()

    try:
        return outcomes(leader, world=1, time_limit=280)[0]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(int((folder / "group").read_text()), signal.SIGKILL)


def test_ctrl_c_ends_all_ranks_with_status_1(tmp_path):
    def script():
        # A shell starts a background job with SIGINT ignored, and Python would keep it so.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        logging.getLogger("lightning.pytorch").addHandler(logging.FileHandler(tmp_path / "log"))
        # Lightning starts the other rank with this process's module and arguments.
        os.chdir(Path(launched.__file__).parents[3])
        sys.modules["__main__"].__spec__, sys.argv[1:] = launched.__spec__, [str(tmp_path), "ctrl-c", "0"]
        with pytest.raises(SystemExit) as ending:
            launched.main(tmp_path, "ctrl-c", 0)
        with suppress(ChildProcessError):
            while True:
                os.wait()
        return ending.value.code

    assert launch(tmp_path, script) == 1
    assert "Detected KeyboardInterrupt" in (tmp_path / "log").read_text()
    assert not list(tmp_path.glob("weights-*"))


def test_torchrun_restarts_from_the_last_checkpoint_after_a_rank_is_killed(tmp_path):
    def torchrun():
        place = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1", "run_id": "run"}
        config = LaunchConfig(1, 1, 2, max_restarts=1, start_method="fork", **place)
        return elastic_launch(config, launched.main)(tmp_path, "SIGKILL", 1)

    assert launch(tmp_path, torchrun) == {0: None, 1: None}
    assert sorted(path.name for path in tmp_path.glob("step-1-*")) == [f"step-1-{n}" for n in range(5, 10)]
    assert_same(torch.load(tmp_path / "weights-1.pt"), uninterrupted(adagrad))
