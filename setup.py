"""Builds the plain shared libraries that the package loads with ctypes. The rest is in pyproject.toml."""

import platform
from glob import glob

from setuptools import Extension, setup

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

setup(
    ext_modules=[
        Extension(
            "lightning_rec._nvml_stub", ["lightning_rec/nvml_stub.c"], extra_link_args=["-Wl,-soname,libnvidia-ml.so.1"]
        ),
        Extension(
            "lightning_rec.inference._pieces",
            ["lightning_rec/inference/pieces.cpp"],
            extra_compile_args=["-std=c++17", "-O3", "-g0"],
        ),
        *(
            Extension(
                f"lightning_rec.tbe.host._{name}",
                sorted(glob(f"{HOST}/*.cpp")),
                depends=[*sorted(glob(f"{HOST}/*.h")), "cuda_ext/row_update.h"],
                include_dirs=["cuda_ext"],
                extra_compile_args=FLAGS + flags,
                extra_link_args=["-fopenmp"],
            )
            for name, flags in INSTRUCTION_SETS.items()
        ),
    ]
)
