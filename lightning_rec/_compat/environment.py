"""Whether the installed torch, TorchRec and FBGEMM belong together, and how to mend them if not."""

import mmap
import re
import shlex
import sys
import warnings
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import torch

# The release of TorchRec and FBGEMM that was built against each release of torch, newest first.
MATCHED_SETS = {"2.14": "1.9", "2.13": "1.8", "2.11": "1.6"}
FBGEMM_WHEELS = ("fbgemm-gpu", "fbgemm-gpu-cpu")
_SETS = "; ".join(f"torch {ours} with {theirs}" for ours, theirs in MATCHED_SETS.items())


def installed(*names: str) -> dict[str, str]:
    """The version of each of these distributions that is installed."""
    return {name: found.version for name in names for found in [*metadata.distributions(name=name)][:1]}


@dataclass(frozen=True)
class Installation:
    """What is installed, found without importing TorchRec or FBGEMM."""

    versions: dict[str, str]
    torch_cuda: str | None
    """The major version of the CUDA that torch was built for, or None."""
    fbgemm_cuda: str | None

    @classmethod
    def find(cls) -> "Installation":
        versions = {"torch": str(torch.__version__), **installed("torchrec", *FBGEMM_WHEELS)}
        torch_cuda = torch.version.cuda and torch.version.cuda.partition(".")[0]
        return cls(versions, torch_cuda, _cuda_of(versions["fbgemm-gpu"]) if "fbgemm-gpu" in versions else None)

    def mismatch(self) -> str | None:
        """What is known to be wrong."""
        if "torchrec" not in self.versions or not self._wheels:
            return "TorchRec and FBGEMM must both be installed"
        if len(self._wheels) > 1:
            return "fbgemm-gpu and fbgemm-gpu-cpu overwrite each other's files"
        # Of releases that are all unlisted, such as nightly builds, nothing is known.
        known = self._release("torch") in MATCHED_SETS or self._companions & set(MATCHED_SETS.values())
        if known and self.unlisted():
            return f"TorchRec and FBGEMM are each made for one release of torch ({_SETS})"
        if self._cuda_fits:
            return None
        if self.torch_cuda is None:
            return "This fbgemm-gpu needs a CUDA build of torch, and this torch is not one"
        return (
            f"This fbgemm-gpu is built for CUDA {self.fbgemm_cuda}, and this torch for CUDA {self.torch_cuda}. "
            "The index that torch came from has one to match, and fbgemm-gpu-cpu suits any build of torch"
        )

    def unlisted(self) -> str | None:
        """Says so if the releases are not one of the matched sets. They may work all the same."""
        if self._companions == {MATCHED_SETS.get(self._release("torch"))}:
            return None
        return f"lightning_rec has not been tried with these releases (it knows {_SETS})"

    def explain(self, cause: str) -> str:
        """The versions found, the cause, and the command that installs a matched set."""
        found = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"Found {found}.\n{cause}.\nTo install a matched set, run:\n\n    {self._remedy()}"

    def _remedy(self) -> str:
        # Keep the user's torch where it has a match: it is by far the largest download.
        present = self._release("torch")
        target = present if present in MATCHED_SETS else next(iter(MATCHED_SETS))
        for_cpu = self.torch_cuda is None or not self._cuda_fits or self._wheels == ["fbgemm-gpu-cpu"]
        wheel = "fbgemm-gpu-cpu" if for_cpu else "fbgemm-gpu"
        pip = f"{shlex.quote(sys.executable)} -m pip"
        commands = [f"{pip} uninstall -y {' '.join(self._wheels)}"] if self._wheels else []
        if target != present:
            commands.append(f'{pip} install "torch=={target}.*"')
        # Without --no-deps, TorchRec would bring fbgemm-gpu back on top of fbgemm-gpu-cpu.
        flags, release = " --no-deps" if for_cpu else "", MATCHED_SETS[target]
        return " && ".join([*commands, f'{pip} install{flags} "torchrec=={release}.*" "{wheel}=={release}.*"'])

    def _release(self, name: str) -> str:
        return ".".join(self.versions[name].split(".")[:2])

    @property
    def _wheels(self) -> list[str]:
        return [name for name in FBGEMM_WHEELS if name in self.versions]

    @property
    def _companions(self) -> set[str]:
        return {self._release(name) for name in self.versions if name != "torch"}

    @property
    def _cuda_fits(self) -> bool:
        return self.fbgemm_cuda in (None, self.torch_cuda)


def _cuda_of(version: str) -> str | None:
    """PyTorch's wheels of fbgemm-gpu name their build, as in 1.9.0+cu126. Others show it only in what they link to."""
    if label := re.search(r"\+(?:cpu|rocm|cu(\d\d))", version):
        return label[1]
    spec = find_spec("fbgemm_gpu")
    for library in Path(spec.origin).parent.glob("fbgemm_gpu_py.so") if spec and spec.origin else ():
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if runtime := re.search(rb"libcudart\.so\.(\d+)", content):
                return runtime[1].decode()
    return None


@cache
def require_matched_set() -> None:
    """Import TorchRec and FBGEMM, or raise an ImportError with the cause and the remedy. Call it before using them.

    Whatever loads is used. Any but a matched set gets one warning.
    """
    found = Installation.find()
    doubt = found.mismatch() or found.unlisted()
    if doubt:
        # Before the import, since a library that was built for another torch may crash the process.
        warnings.warn(found.explain(doubt), stacklevel=2)
    try:
        import_module("fbgemm_gpu")
        import_module("torchrec")
    except Exception as error:  # the linker's OSError, or whatever a missing operator or name leads to
        failure = f"TorchRec is needed here, and cannot be imported ({type(error).__name__}: {error})"
        raise ImportError(found.explain(f"{failure}.\n{doubt}" if doubt else failure)) from error
