"""Which installations pass, what the others are told, and what the packaging admits."""

import re
import sys
import tomllib
import warnings
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

from lightning_rec._compat import environment
from lightning_rec._compat.environment import MATCHED_SETS, Installation, require_matched_set
from lightning_rec.cli import main
from lightning_rec.tbe.host import instruction_set

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Pretend to have these versions. An FBGEMM whose version names no build links to the runtime of ``links``."""

    def install(torch_version, torchrec=None, fbgemm=None, fbgemm_cpu=None, links="libcudart.so.13"):
        versions = {"torchrec": torchrec, "fbgemm-gpu": fbgemm, "fbgemm-gpu-cpu": fbgemm_cpu}
        monkeypatch.setattr(environment, "installed", lambda *names: {n: v for n, v in versions.items() if v})
        monkeypatch.setattr(torch, "__version__", torch_version)
        build = torch_version.partition("+")[2]
        monkeypatch.setattr(torch.version, "cuda", {"cpu": None, "cu126": "12.6"}.get(build, "13.0"))
        (tmp_path / "fbgemm_gpu_py.so").write_bytes(b"\x7fELF\0libtorch.so\0" + links.encode() + b"\0")
        spec = ModuleSpec("fbgemm_gpu", None, origin=str(tmp_path / "__init__.py"))
        monkeypatch.setattr(environment, "find_spec", lambda name: spec)
        return Installation.find()

    # The real libraries load first, so that they never see a pretended version.
    require_matched_set()
    require_matched_set.cache_clear()
    yield install
    require_matched_set.cache_clear()


@pytest.mark.parametrize(
    "versions",
    [
        ("2.14.1", "1.9.2", "1.9.0"),
        ("2.13.0+cpu", "1.8.0", None, "1.8.0"),
        ("2.11.0+cu130", "1.6.1", None, "1.6.0"),
        ("2.14.1+cpu", "1.9.2+cpu", "1.9.0+cpu"),
        ("2.14.1+cu130", "1.9.2", "1.9.0+cpu"),
        ("2.14.1+cu126", "1.9.2", "1.9.0+cu126"),
        ("2.14.1+cu126", "1.9.2", "1.9.0", None, "libcudart.so.12"),
        ("2.14.1+cpu", "1.9.2", "1.9.0", None, "libc.so.6"),
    ],
    ids=str,
)
def test_a_matched_set_passes_in_silence(install, versions):
    assert install(*versions).mismatch() is None
    with warnings.catch_warnings(action="error"):
        require_matched_set()


CPU_WHEEL = r'uninstall -y fbgemm-gpu && .*--no-deps "torchrec==1.9.\*" "fbgemm-gpu-cpu==1.9.\*"'


@pytest.mark.parametrize(
    ("versions", "cause", "remedy"),
    [
        (("2.13.0", "1.9.2", "1.9.0"), "one release of torch", r'install "torchrec==1.8.\*" "fbgemm-gpu==1.8.\*"'),
        (("2.14.1", "1.9.2", "1.2.0"), "one release of torch", r'install "torchrec==1.9.\*" "fbgemm-gpu==1.9.\*"'),
        (("2.12.0", "1.9.2", "1.9.0"), "one release of torch", r'install "torch==2.14.\*"'),
        (("2.14.1", "1.9.2"), "must both be installed", r'install "torchrec==1.9.\*" "fbgemm-gpu==1.9.\*"'),
        (("2.14.1+cpu", "1.9.2", "1.9.0"), "needs a CUDA build of torch", CPU_WHEEL),
        (("2.14.1+cu126", "1.9.2", "1.9.0"), "for CUDA 13, and this torch for CUDA 12", CPU_WHEEL),
        (("2.14.1+cu130", "1.9.2", "1.9.0+cu126"), "for CUDA 12, and this torch for CUDA 13", CPU_WHEEL),
        (
            ("2.14.1", "1.9.2", "1.9.0", "1.9.0"),
            "overwrite each other",
            r'uninstall -y fbgemm-gpu fbgemm-gpu-cpu && .*"fbgemm-gpu==1.9.\*"',
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, tuple) else "",
)
def test_a_mismatch_that_does_not_load_gets_its_cause_and_the_command_that_mends_it(
    install, monkeypatch, versions, cause, remedy
):
    assert cause in install(*versions).mismatch()
    monkeypatch.setitem(sys.modules, "fbgemm_gpu", None)
    message = rf"(?s)Found torch {re.escape(versions[0])}.*cannot be imported.*{cause}.*{remedy}"
    with pytest.warns(UserWarning, match=cause), pytest.raises(ImportError, match=message):
        require_matched_set()


@pytest.mark.parametrize(
    ("versions", "doubt"),
    [
        (("2.12.0", "1.7.0", "1.7.0"), "has not been tried"),
        (("2.16.0.dev20261201+cu130", "2026.12.1", "2026.12.1+cu130"), "has not been tried"),
        (("2.14.1", "1.10.0", "1.9.0"), "one release of torch"),
    ],
)
def test_any_other_set_that_loads_is_used_after_one_warning(install, versions, doubt):
    install(*versions)
    with pytest.warns(UserWarning, match=doubt) as caught:
        [require_matched_set() for _ in range(2)]
    assert len(caught) == 1


def test_the_cuda_of_the_real_fbgemm_is_found():
    require_matched_set()
    found = Installation.find()
    assert found.fbgemm_cuda == (found.torch_cuda if sys.modules["fbgemm_gpu"].__variant__ == "cuda" else None)


@pytest.fixture
def command(monkeypatch, capsys):
    def command(name):
        monkeypatch.setattr(sys, "argv", ["lightning-rec", name])
        try:
            main()
        except SystemExit as stop:
            return stop.code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    return command


def test_doctor_names_versions_devices_and_kernels(command):
    status, output = command("doctor")
    assert status == 0
    for part in (torch.__version__.split("+")[0], "GPUs", instruction_set(), "No problems found"):
        assert part in output


def test_doctor_says_which_gpus_fbgemm_has_no_code_for(install, command, monkeypatch):
    install("2.14.1", "1.9.2", "1.9.0")
    gpus = [SimpleNamespace(name="GPU", major=major, minor=0, total_memory=1 << 34) for major in (9, 12)]
    monkeypatch.setattr("fbgemm_gpu.__variant__", "cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (gpus[device.index].major, 0))
    status, output = command("doctor")
    assert status == 0
    assert re.findall(r"not on GPU .*\)", output) == ["not on GPU 1 (no kernels for sm_120)"]


def test_doctor_reports_all_and_fails_on_a_mismatch_but_only_notes_an_unlisted_set(install, command):
    install("2.14.1", "1.9.2", "1.2.0")
    status, output = command("doctor")
    assert status == 1
    assert re.search(r"(?s)host kernels.*fbgemm-gpu 1\.2\.0\..*-m pip install", output)
    install("2.12.0", "1.7.0", "1.7.0")
    status, output = command("doctor")
    assert status == 0
    assert "has not been tried" in output


def test_a_matched_set_that_does_not_load_fails_doctor_and_ends_fit_with_the_remedy(install, command, monkeypatch):
    install("2.14.1", "1.9.2", "1.9.0")
    monkeypatch.setitem(sys.modules, "torchrec", None)
    status, output = command("doctor")
    assert status == 1
    assert re.search(r"(?s)TorchRec cannot be imported.*-m pip install", output)
    assert re.match(r"(?s)lightning-rec: Found torch.*cannot be imported.*-m pip install", command("fit")[0])


def admitted(requirements, name, versions):
    [requirement] = [found for found in map(Requirement, requirements) if found.name == name]
    return [version for version in versions if requirement.specifier.contains(f"{version}.1")]


def test_the_packaging_admits_the_matched_sets_alone_and_has_an_extra_that_pins_each():
    releases = [f"{major}.{minor}" for major in (3, 2, 1) for minor in range(30, -1, -1)]
    for name in ("torch", "torchrec", "fbgemm-gpu"):
        listed = {ours: ours if name == "torch" else theirs for ours, theirs in MATCHED_SETS.items()}
        # Newest first, so the newest of each, which pip takes, are of one set.
        assert admitted(PROJECT["dependencies"], name, releases) == list(listed.values())
        for ours, release in listed.items():
            extra = PROJECT["optional-dependencies"][f"torch{ours.replace('.', '')}"]
            assert admitted(extra, name, releases) == [release]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("jsonargparse", ["4.39"], ["5.0"]), ("cuda-bindings", ["12.9", "13.0"], []), ("numpy", ["1.26", "2.4"], [])],
)
def test_the_bounds_admit_what_works_and_no_more(name, good, bad):
    assert admitted(PROJECT["dependencies"], name, good + bad) == good
