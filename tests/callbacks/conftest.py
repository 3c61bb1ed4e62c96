import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh(tmp_path, monkeypatch):
    """Reports go to the working directory, and graphs would carry over from test to test."""
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
