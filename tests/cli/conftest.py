import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def real_data():
    if "LIGHTNING_REC_DATA" not in os.environ:
        pytest.skip("LIGHTNING_REC_DATA does not name the folder of real data")
    return Path(os.environ["LIGHTNING_REC_DATA"])
