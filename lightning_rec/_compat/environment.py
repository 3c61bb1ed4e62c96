"""Makes FBGEMM importable on this machine, or says why it is not."""

import ctypes
import shlex
import sys
from collections.abc import Sequence
from importlib import metadata
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

import torch

# The release of TorchRec and FBGEMM that was built against each release of torch, newest first.
MATCHED_SETS = {"2.14": "1.9", "2.13": "1.8", "2.11": "1.6"}
FBGEMM_WHEELS = ("fbgemm-gpu", "fbgemm-gpu-cpu")


def installed(*names: str) -> dict[str, str]:
    """The version of each of these distributions that is installed."""
    return {name: found.version for name in names for found in [*metadata.distributions(name=name)][:1]}


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def mismatch() -> str | None:
    """What is wrong with the installed torch, TorchRec and FBGEMM and how to mend it, or None."""
    found = installed("torch", "torchrec", *FBGEMM_WHEELS)
    wheels = [name for name in FBGEMM_WHEELS if name in found]
    torch_release = _release(torch.__version__)
    cpu_only = torch.version.cuda is None

    if "torchrec" not in found or not wheels:
        cause = "TorchRec and FBGEMM must both be installed"
    elif len(wheels) > 1:
        cause = "fbgemm-gpu and fbgemm-gpu-cpu overwrite each other's files"
    elif any(_release(found[name]) != MATCHED_SETS.get(torch_release) for name in ("torchrec", *wheels)):
        sets = "; ".join(f"torch {ours} with {theirs}" for ours, theirs in MATCHED_SETS.items())
        cause = f"TorchRec and FBGEMM work only with the torch that they were built against ({sets})"
    elif cpu_only and wheels == ["fbgemm-gpu"]:
        cause = "fbgemm-gpu needs a CUDA build of torch, and this one is for the CPU only"
    else:
        return None

    # Keep the user's torch where it has a match: it is by far the largest download.
    target = torch_release if torch_release in MATCHED_SETS else next(iter(MATCHED_SETS))
    wheel = "fbgemm-gpu-cpu" if cpu_only or wheels == ["fbgemm-gpu-cpu"] else "fbgemm-gpu"
    pip = f"{shlex.quote(sys.executable)} -m pip"
    commands = [f"{pip} uninstall -y {' '.join(wheels)}"] if wheels and wheels != [wheel] else []
    if target != torch_release:
        commands.append(f'{pip} install "torch=={target}.*"')
    # Without --no-deps, TorchRec would bring fbgemm-gpu back on top of fbgemm-gpu-cpu.
    flags = " --no-deps" if wheel == "fbgemm-gpu-cpu" else ""
    release = MATCHED_SETS[target]
    commands.append(f'{pip} install{flags} "torchrec=={release}.*" "{wheel}=={release}.*"')
    versions = ", ".join(f"{name} {version}" for name, version in found.items())
    return f"Found {versions}.\n{cause}. To mend it, run:\n\n    {' && '.join(commands)}"


def require_matched_set() -> None:
    """Raise ImportError unless torch, TorchRec and FBGEMM are releases that work together."""
    if problem := mismatch():
        raise ImportError(problem)


class _RefuseImport(MetaPathFinder, Loader):
    """Answers an import of TorchRec or FBGEMM with our message, in place of the linker's."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Raising here would also break code that only asks whether the package exists.
        return ModuleSpec(fullname, self) if fullname in ("torchrec", "fbgemm_gpu") else None

    def exec_module(self, module: ModuleType) -> None:
        require_matched_set()


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def prepare() -> None:
    """Must run before TorchRec is imported. Never raises, so that ``lightning-rec doctor`` always starts."""
    if mismatch():
        sys.meta_path.insert(0, _RefuseImport())
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        # FBGEMM's CUDA wheel links against the driver's library even to run on the CPU.
        stub = find_spec("lightning_rec._compat._nvml_stub")
        if stub is not None:
            ctypes.CDLL(stub.origin)
