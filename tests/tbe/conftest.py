import pytest
import torch

from lightning_rec.tbe import host
from lightning_rec.tbe.backends.native import NativeKernel

INSTRUCTION_SETS = ["portable", "avx2", "avx512"]


@pytest.fixture(params=INSTRUCTION_SETS)
def kernel(request, monkeypatch):
    """Our host kernel, once for each instruction set that this CPU has."""
    if INSTRUCTION_SETS.index(request.param) > INSTRUCTION_SETS.index(host.instruction_set()):
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setattr(host, "instruction_set", lambda: request.param)
    return NativeKernel(torch.device("cpu"))


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
