"""Builds the plain shared libraries that the package loads with ctypes. The rest is in pyproject.toml."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "lightning_rec._nvml_stub",
            ["lightning_rec/nvml_stub.c"],
            extra_link_args=["-Wl,-soname,libnvidia-ml.so.1"],
        ),
    ]
)
