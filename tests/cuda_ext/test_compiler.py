"""NVRTC needs no GPU, so these run everywhere."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lightning_rec.cuda_ext import geometry, id_map
from lightning_rec.cuda_ext.geometry import Task
from lightning_rec.cuda_ext.runtime import compiler
from lightning_rec.tbe.spec import Rule

KEYS = geometry.keys_program(torch.int32)


def programs():
    """Every rule, task, type and mapping to lanes once, with the shapes that need the most registers."""
    yield KEYS
    yield id_map.PROGRAM
    yield geometry.dense_program(Rule.AMSGRAD)
    yield geometry.sort_passes(torch.int32, 27)[1][0].program
    yield geometry.sort_passes(torch.int64, 40)[1][0].program
    for dtype, width, rule, task, key in [
        (torch.float32, 1, Rule.ADAGRAD, Task.STEP, torch.int64),
        (torch.float32, 64, Rule.SGD, Task.STEP, torch.int32),
        (torch.float32, 100, Rule.MOMENTUM, Task.STEP, torch.int32),
        (torch.float32, 256, Rule.SGD, Task.MEASURE_NORM, torch.int32),
        (torch.float16, 128, Rule.ROW_WISE_ADAGRAD, Task.STEP, torch.int32),
        (torch.float16, 255, Rule.ADAM, Task.STEP, torch.int64),
        (torch.bfloat16, 1280, Rule.ROW_WISE_ADAGRAD, Task.MEASURE_FOR_STEP, torch.int32),
    ]:
        shape = geometry.row_shape(dtype, width, 16, 16)
        yield geometry.update_program(shape, key, int(rule), task)[0]
        yield geometry.forward_program(shape, short_bags=width != 64 and width < 256, weighted=width > 64)[0]
    for dtype, width, rule in [(torch.float32, 128, Rule.ADAM), (torch.float16, 255, Rule.AMSGRAD)]:
        shape = geometry.row_shape(dtype, width, 16, 16)
        yield geometry.sweep_program(shape, int(rule), Task.STEP)
        yield geometry.forward_program(shape, short_bags=True, weighted=True, staged=True)[0]
    yield geometry.stage_program(shape, torch.int64)[0]


ARCHITECTURES = ["sm_80", "sm_90", "sm_100"]


@pytest.mark.parametrize("turn", [0, *(pytest.param(turn, marks=pytest.mark.gpu) for turn in (1, 2))])
def test_kernels_compile_without_spills_or_warnings(turn):
    """The programs take the architectures in turn. The GPU check, which has the time, makes every pair."""
    for index, program in enumerate(programs()):
        architecture = ARCHITECTURES[(index + turn) % len(ARCHITECTURES)]
        cubin, log = compiler.compile_program(program, architecture, "--ptxas-options=-v", "--no-cache")
        assert cubin.startswith(b"\x7fELF")
        assert "warning" not in log
        usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
        assert set(usage) == {("0", "0", "0")}, program


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    calls, compile_program = [], compiler.compile_program
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_program", lambda *given: calls.append(given) or compile_program(*given))
    return calls


def test_the_cache_compiles_each_program_and_architecture_once(compilations):
    cases = [(KEYS, "sm_80"), (KEYS, "sm_90"), (geometry.keys_program(torch.int64), "sm_90")]
    cubins = [compiler.cached_cubin(*case) for case in cases * 2]
    assert compilations == cases
    assert cubins[:3] == cubins[3:]
    assert len(set(cubins)) == 3


def test_racing_writers_leave_one_whole_file_and_a_damaged_one_is_replaced(compilations, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        (cubin,) = set(pool.map(lambda _: compiler.cached_cubin(KEYS, "sm_90"), range(4)))
    (path,) = (tmp_path / "lightning_rec" / "cuda-v1").iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    assert compiler.cached_cubin(KEYS, "sm_90") == cubin
    assert path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_costs_a_warning(compilations, tmp_path):
    (tmp_path / "lightning_rec").touch()
    with pytest.warns(UserWarning, match="Set XDG_CACHE_HOME to a writable folder"):
        assert compiler.cached_cubin(KEYS, "sm_90").startswith(b"\x7fELF")


def test_a_failed_compilation_shows_the_compilers_reason():
    with pytest.raises(RuntimeError, match=r"(?s)could not compile keys\.cu.*sm_1 .*invalid value"):
        compiler.compile_program(KEYS, "sm_1")


@pytest.mark.gpu
def test_importing_does_not_touch_the_gpu():
    # Until someone starts the driver, it answers every question with "not initialised".
    code = (
        "import lightning_rec.cuda_ext.jagged, lightning_rec.tbe.backends.native; from cuda.bindings import driver;"
        "print(driver.cuDevicePrimaryCtxGetState(0)[1:] in ((None, None), (0, 0)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).strip() == "True"
