"""Finds the packages, and builds the plain shared libraries that the package loads with ctypes."""

import os
import platform
from copy import copy
from glob import glob

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

HOST = "lightning_rec/tbe/host"

# One library for each instruction set, so that the linker cannot mix their inline functions.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
    INSTRUCTION_SETS["avx512"] = [
        *INSTRUCTION_SETS["avx2"],
        *("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"),
    ]

# The two math flags let sqrt and floor vectorise. Unlike -ffast-math, they change no result.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fopenmp", "-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math"]

# These three are top-level folders. The symlinks to them in lightning_rec/ are for mypy.
FOLDERS = {f"lightning_rec.{name}": name for name in ("callbacks", "cuda_ext", "strategies")}
FOLDERS["lightning_rec"] = "lightning_rec"


class BuildSideBySide(build_ext):
    """Builds all the libraries at once. They share their sources, so each needs its own folder of object files."""

    def build_extensions(self) -> None:
        self.parallel = self.parallel or len(self.extensions)
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        own = copy(self)
        own.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(own, extension)


setup(
    cmdclass={"build_ext": BuildSideBySide},
    packages=sorted({*FOLDERS, *(f"{top}.{name}" for top, path in FOLDERS.items() for name in find_packages(path))}),
    package_dir=FOLDERS,
    ext_modules=[
        Extension(
            "lightning_rec._compat._nvml_stub",
            ["lightning_rec/_compat/nvml_stub.c"],
            extra_link_args=["-Wl,-soname,libnvidia-ml.so.1"],
        ),
        *(
            Extension(
                f"lightning_rec.tbe.host._{name}",
                sorted(glob(f"{HOST}/*.cpp")),
                depends=[*sorted(glob(f"{HOST}/*.h")), *sorted(glob("cuda_ext/csrc/*.h"))],
                include_dirs=["cuda_ext/csrc"],
                extra_compile_args=FLAGS + flags,
                extra_link_args=["-fopenmp"],
            )
            for name, flags in INSTRUCTION_SETS.items()
        ),
    ],
)
