import pytest
import torch

from lightning_rec.tbe.backends import early_sort
from tests.cuda_ext.backends import OnGpu
from tests.support.simulated_gpu import SimulatedGpu


@pytest.fixture
def sort_aside(monkeypatch):
    """Sends even a test's few ids to the side stream."""
    monkeypatch.setattr(early_sort, "FEWEST_IDS_ASIDE", 0)


@pytest.fixture
def gpu(monkeypatch, emulator):
    return SimulatedGpu(monkeypatch, emulator)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernel(request, monkeypatch, emulator):
    """The CUDA kernels, on CPU tensors. Fresh memory is poisoned, so that unwritten elements show."""
    empty = torch.empty

    def poisoned(*size, **options):
        tensor = empty(*size, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch, "empty", poisoned)
    return OnGpu() if request.param == "gpu" else emulator.kernel(monkeypatch)
