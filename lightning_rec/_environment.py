"""Makes FBGEMM importable on this machine."""

import ctypes
from importlib.util import find_spec


def stand_in_for_nvml() -> None:
    """Let FBGEMM's CUDA wheel load where there is no NVIDIA driver. Must run before TorchRec is imported."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        stub = find_spec("lightning_rec._nvml_stub")
        if stub is not None:
            ctypes.CDLL(stub.origin)
