import shutil

import pytest

from tests.strategies.checkpoints.resuming import MIXED, OPTIMIZERS, adagrad, train
from tests.support.ranks import run
from tests.support.toy import Toy


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """For each optimizer, what two ranks saved mid-epoch, at step 5 of 10. Tests must leave it unchanged."""
    root = tmp_path_factory.mktemp("saved")
    run(lambda: [train(Toy(o), 2, MIXED, save_in=root / o.__name__) for o in OPTIMIZERS])
    return {o: root / o.__name__ / "step=5.ckpt" for o in OPTIMIZERS}


@pytest.fixture
def copied(saved, tmp_path):
    return shutil.copytree(saved[adagrad], tmp_path / "copy.ckpt")
