import sys

import pytest
import torch

from lightning_rec._compat import environment as _environment
from lightning_rec.cli import doctor
from lightning_rec.tbe.host import instruction_set
from tests.cli.running import process


@pytest.mark.parametrize(
    ("torch_version", "others", "remedy"),
    [
        ("2.14.1", {"torchrec": "1.9.2", "fbgemm-gpu": "1.9.0"}, None),
        ("2.13.0+cpu", {"torchrec": "1.8.0", "fbgemm-gpu-cpu": "1.8.0"}, None),
        ("2.11.0+cu130", {"torchrec": "1.6.1", "fbgemm-gpu-cpu": "1.6.0"}, None),
        ("2.13.0", {"torchrec": "1.9.2", "fbgemm-gpu": "1.9.0"}, r'install "torchrec==1.8.\*" "fbgemm-gpu==1.8.\*"'),
        ("2.12.0", {"torchrec": "1.9.2", "fbgemm-gpu": "1.9.0"}, r'install "torch==2.14.\*"'),
        ("2.14.1", {"torchrec": "1.9.2"}, r'install "torchrec==1.9.\*" "fbgemm-gpu==1.9.\*"'),
        (
            "2.14.1+cpu",
            {"torchrec": "1.9.2", "fbgemm-gpu": "1.9.0"},
            r'uninstall -y fbgemm-gpu && .*--no-deps .*"fbgemm-gpu-cpu==1.9.\*"',
        ),
        (
            "2.14.1",
            {"torchrec": "1.9.2", "fbgemm-gpu": "1.9.0", "fbgemm-gpu-cpu": "1.9.0"},
            r'uninstall -y fbgemm-gpu fbgemm-gpu-cpu && .*"fbgemm-gpu==1.9.\*"',
        ),
    ],
)
def test_matched_sets_pass_and_others_get_the_command_that_mends_them(monkeypatch, torch_version, others, remedy):
    monkeypatch.setattr(_environment, "installed", lambda *names: {"torch": torch_version, **others})
    monkeypatch.setattr(torch, "__version__", torch_version)
    monkeypatch.setattr(torch.version, "cuda", None if torch_version.endswith("cpu") else "13.0")
    if remedy is None:
        assert _environment.mismatch() is None
    else:
        with pytest.raises(ImportError, match=remedy):
            _environment.require_matched_set()


def test_doctor_names_versions_devices_and_kernels(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["lightning-rec", "doctor"])
    doctor.main()
    output = capsys.readouterr().out
    for part in (torch.__version__.split("+")[0], "GPUs", instruction_set(), "No problems found"):
        assert part in output


MISMATCHED = """
import importlib.util, sys
import lightning_rec
from lightning_rec.cli import main

assert importlib.util.find_spec("torchrec")
try:
    import torchrec
except ImportError as error:
    print("script:", error)
for sys.argv[1:] in (["fit"], ["doctor"]):
    try:
        main()
    except SystemExit as stop:
        print(f"{sys.argv[1]}:", stop.code)
"""


def test_a_mismatch_gets_our_message_from_a_script_the_command_and_doctor(tmp_path):
    [wheel] = _environment.installed(*_environment.FBGEMM_WHEELS)
    record = tmp_path / f"{wheel.replace('-', '_')}-1.2.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {wheel}\nVersion: 1.2.0\n")
    status, output = process(sys.executable, "-c", MISMATCHED, PYTHONPATH=str(tmp_path))
    assert status == 0, output
    for part in ("script: Found torch", "fit: lightning-rec: Found torch", "host kernels", "doctor: 1"):
        assert part in output
    assert output.count(f"{wheel} 1.2.0.") == output.count("-m pip install") == 3


REGISTERED = """
import sys
import lightning, lightning_rec

assert not {"torchrec", "duckdb", "pyarrow"} & set(sys.modules)
print(type(lightning.Trainer(strategy="rec_sharded").strategy).__name__)
"""

CLASS_PATH = """
import sys
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

assert "lightning_rec" not in sys.modules
print(type(LightningCLI(BoringModel, run=False).trainer.strategy).__name__)
"""


@pytest.mark.parametrize("script", [REGISTERED, CLASS_PATH], ids=["registered name", "class_path"])
def test_a_fresh_process_finds_the_strategy(tmp_path, script):
    (tmp_path / "run.yaml").write_text("trainer: {strategy: {class_path: lightning_rec.strategies.RecShardedStrategy}}")
    status, output = process(sys.executable, "-c", script, "--config=run.yaml")
    assert status == 0, output
    assert "RecShardedStrategy" in output.splitlines()
