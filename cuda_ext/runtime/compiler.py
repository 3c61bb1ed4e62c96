"""Compiles the CUDA sources with NVRTC, which needs no nvcc and no driver, and caches the results on disk."""

import hashlib
import os
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from lightning_rec._common.files import replacing

SOURCES = Path(__file__).parents[1] / "csrc"
_DIGEST_BYTES = hashlib.sha256().digest_size


class Program(NamedTuple):
    """A source file, specialised by the values of its ``REC_`` macros."""

    source: str
    macros: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, source: str, **macros: int | str) -> "Program":
        return cls(source, tuple(macros.items()))

    def flags(self) -> list[str]:
        return ["-std=c++17", *(f"-DREC_{name.upper()}={value}" for name, value in self.macros)]


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a call of ``cuda.bindings`` returns after its status."""
    if result[0]:
        raise RuntimeError(f"A CUDA call failed with {result[0].name}.")
    return result[1] if len(result) == 2 else result[1:]


def compile_program(program: Program, architecture: str, *flags: str) -> tuple[bytes, str]:
    """Machine code for an architecture such as ``sm_90``, and the compiler's log."""
    options = [*program.flags(), f"-arch={architecture}", f"-I{SOURCES}", *flags]
    source = (SOURCES / program.source).read_bytes()
    handle = checked(nvrtc.nvrtcCreateProgram(source, program.source.encode(), 0, [], []))
    try:
        (failure,) = nvrtc.nvrtcCompileProgram(handle, len(options), [os.fsencode(flag) for flag in options])
        raw_log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(handle)))
        checked(nvrtc.nvrtcGetProgramLog(handle, raw_log))
        log = raw_log.decode(errors="replace").rstrip("\0")
        if failure:
            raise RuntimeError(f"NVRTC could not compile {program.source} with {' '.join(options)}:\n{log}")
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(handle)))
        checked(nvrtc.nvrtcGetCUBIN(handle, cubin))
        return cubin, log
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def cached_cubin(program: Program, architecture: str) -> bytes:
    """Machine code from the disk cache, compiled first if it is missing or damaged."""
    key = hashlib.sha256(repr((_toolchain(), program.source, program.flags(), architecture)).encode()).hexdigest()
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    path = root / "lightning_rec" / "cuda-v1" / key
    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    # The driver trusts the sizes inside a cubin, so a truncated one must not reach it.
    if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
        return stored[_DIGEST_BYTES:]
    cubin, _ = compile_program(program, architecture)
    try:
        with replacing(path) as draft:
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
    except OSError as error:
        warnings.warn(
            f"Cannot write to {path.parent} ({error.strerror}), so every run compiles its kernels again. "
            "Set XDG_CACHE_HOME to a writable folder.",
            stacklevel=1,
        )
    return cubin


@cache
def _toolchain() -> tuple[object, str]:
    files = sorted(SOURCES.iterdir())
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in files))
    return checked(nvrtc.nvrtcVersion()), sources.hexdigest()
