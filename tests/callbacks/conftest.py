import logging

import pytest
import torch

# pytest listens to every logger that does not propagate, and torch then works out a trace of each compilation.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True)
def _fresh(tmp_path, monkeypatch):
    """Reports go to the working directory, and graphs would carry over from test to test."""
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
