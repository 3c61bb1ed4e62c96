import gc
import logging
import os

import pytest

import tests.support.overheads  # noqa: F401

# isort: split
import torch

from tests.support import ranks


def pytest_collection_finish():
    """All that is imported by now stays, so no collection of garbage need look at it."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="module")
def _end_unusual_ranks():
    """Gloo's threads poll even in an idle rank, so only the two ranks that most files use are kept."""
    yield
    ranks.end_shared(but=[(2, 1)])


@pytest.fixture(autouse=True)
def _leave_the_process_as_it_was():
    """Lightning seeds through the environment, and some scripts turn logging off. Files run in any order."""
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)
    logging.disable(logging.NOTSET)


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    from tests.cuda_ext.backends import Emulator

    return Emulator(tmp_path_factory.mktemp("emulated"))
