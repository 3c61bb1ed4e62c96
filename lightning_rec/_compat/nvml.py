"""Lets FBGEMM's CUDA wheel load on a machine with no NVIDIA driver."""

import ctypes
from importlib.util import find_spec


def load_stub_if_no_driver() -> None:
    """Must run before FBGEMM is imported: it links against the driver's library even to run on the CPU."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        stub = find_spec("lightning_rec._compat._nvml_stub")
        if stub is not None:
            ctypes.CDLL(stub.origin)
