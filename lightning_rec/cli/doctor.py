"""``lightning-rec doctor``: what is installed, what it will run on, and how to mend what is wrong."""

import ctypes
import os
import platform
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from tabulate import tabulate

from lightning_rec._compat.environment import FBGEMM_WHEELS, Installation, installed
from lightning_rec._compat.fbgemm import missing_cuda_kernels

_PACKAGES = ("lightning-rec", "torch", "torchrec", *FBGEMM_WHEELS, "lightning", "torchmetrics", "duckdb")


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _gpus() -> str:
    if torch.version.cuda is None:
        return "none: this build of torch is for the CPU only"
    if not torch.cuda.is_available():
        return "none visible" if _has_nvidia_driver() else "none: no NVIDIA driver"
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return "\n".join(f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in devices)


def _host_kernels() -> str:
    from lightning_rec.tbe.host import instruction_set

    name = instruction_set()
    if find_spec(f"lightning_rec.tbe.host._{name}") is None:
        raise ImportError(f"the {name} build is missing. Install lightning-rec again with pip.")
    return name


def _cuda_kernels() -> str:
    if torch.version.cuda is None:
        return "unavailable: they need a CUDA build of torch"
    _, major, minor = import_module("cuda.bindings.nvrtc").nvrtcVersion()
    return f"compiled on first use, by NVRTC {major}.{minor}"


def _fbgemm_kernels(found: Installation) -> str:
    try:
        import_module("torchrec")
    except Exception as error:
        raise ImportError(found.explain(f"TorchRec cannot be imported ({error})")) from error
    lines = [f"CPU and CUDA {found.fbgemm_cuda}" if found.fbgemm_cuda else "CPU"]
    for index in range(torch.cuda.device_count()):
        if reason := missing_cuda_kernels(torch.device("cuda", index)):
            lines.append(f"not on GPU {index} ({reason}): it trains on our kernels, but cannot serve an export")
    return "\n".join(lines)


def main() -> None:
    ArgumentParser("lightning-rec doctor", description=__doc__).parse_args(sys.argv[2:])
    found = Installation.find()
    problems = [found.explain(mismatch)] if (mismatch := found.mismatch()) else []

    def attempt(name: str, probe: Callable[[], str]) -> tuple[str, str]:
        try:
            return name, probe()
        except Exception as error:  # a diagnosis must outlive whatever it finds broken
            problems.append(f"{name}: {error}")
            return name, "failed"

    rows = [
        ("Python", f"{platform.python_version()} ({sys.executable})"),
        *installed(*_PACKAGES).items(),
        ("CPU", f"{platform.machine()}, {os.cpu_count()} cores, {torch.get_num_threads()} threads"),
        attempt("GPUs", _gpus),
        attempt("host kernels", _host_kernels),
        attempt("CUDA kernels", _cuda_kernels),
        # A library that was built for another torch may crash the process, and the report with it.
        ("FBGEMM kernels", "not tried") if mismatch else attempt("FBGEMM kernels", partial(_fbgemm_kernels, found)),
        ("FBGEMM_EXPERIMENTAL_TBE", os.environ.get("FBGEMM_EXPERIMENTAL_TBE", "unset")),
    ]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))
    note = f" Note that {unlisted}." if (unlisted := found.unlisted()) else ""
    print("", *problems or [f"No problems found.{note}"], sep="\n")
    if problems:
        sys.exit(1)
