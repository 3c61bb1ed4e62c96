import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The command seeds through the environment, which must not outlive the test.
    environment = dict(os.environ)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.getbasetemp() / "cache")
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def real_data():
    if "LIGHTNING_REC_DATA" not in os.environ:
        pytest.skip("LIGHTNING_REC_DATA does not name the folder of real data")
    return Path(os.environ["LIGHTNING_REC_DATA"])
