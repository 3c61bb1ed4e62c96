"""What an import loads, and that the strategy is found. Only a new interpreter can tell, so each script checks much."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(script, folder, *arguments):
    path = os.pathsep.join([str(folder), str(ROOT)])
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


US_FIRST = """
import sys
import lightning_rec

def loaded(*names):
    return [name for name in names if name in sys.modules]

assert not loaded("torch", "lightning", "pytorch_lightning", "torchrec", "fbgemm_gpu", "duckdb", "pyarrow")
import lightning
assert not loaded("pytorch_lightning", "torchrec", "fbgemm_gpu", "duckdb", "pyarrow")
import pytorch_lightning
assert "rec_sharded" in pytorch_lightning.strategies.StrategyRegistry
import torchrec
print(type(lightning.Trainer(strategy="rec_sharded").strategy).__name__)
"""


def test_importing_us_loads_nothing_heavy_and_serves_later_imports_even_beside_unlisted_versions(tmp_path):
    for name in ("torchrec", "fbgemm_gpu"):
        record = tmp_path / f"{name}-1.2.0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2.0\n")
    assert "RecShardedStrategy" in run(US_FIRST, tmp_path)


LIGHTNING_FIRST = """
import sys
import lightning, pytorch_lightning
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

assert "lightning_rec" not in sys.modules
print(type(LightningCLI(BoringModel, run=False).trainer.strategy).__name__)
for namespace in lightning.pytorch, pytorch_lightning:
    print(type(namespace.strategies.StrategyRegistry.get("rec_sharded")).__name__)
"""


def test_a_class_path_needs_no_import_and_registers_the_name_with_what_was_imported_before(tmp_path):
    (tmp_path / "run.yaml").write_text("trainer: {strategy: {class_path: lightning_rec.strategies.RecShardedStrategy}}")
    assert run(LIGHTNING_FIRST, tmp_path, "--config=run.yaml").count("RecShardedStrategy") == 3


WITHOUT_TORCHREC = """
import sys
sys.modules["torchrec"] = sys.modules["fbgemm_gpu"] = None

from unittest import mock
import lightning as L, torch
from torch import nn
from lightning_rec.callbacks import BaselineComparison, CompileModel, CompileOptimizerStep
from lightning_rec.tbe.backends.native import NativeKernel

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.users, self.items, self.head = nn.Embedding(12, 4), nn.Embedding(12, 4), nn.Linear(4, 1)

    def training_step(self, ids, index):
        return (self.head(self.users(ids[:, 0]) * self.items(ids[:, 1])) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.05, eps=1e-3)

def train(**options):
    torch.manual_seed(0)
    model, loader = Model(), torch.utils.data.DataLoader(torch.randint(12, (40, 2)), batch_size=8)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    L.Trainer(accelerator="cpu", devices=1, max_epochs=1, **quiet, **options).fit(model, loader)
    return model.state_dict()

baseline = BaselineComparison()
callbacks = [baseline, CompileModel("eager", compile_on_step=1), CompileOptimizerStep("eager")]
with mock.patch.object(NativeKernel, "update", autospec=True, side_effect=NativeKernel.update) as update:
    actual = train(strategy="rec_sharded", callbacks=callbacks)
torch.testing.assert_close(actual, train(), rtol=0, atol=1e-5)
assert baseline.report["passed"]
assert any(step["compiled"] for step in baseline.report["steps"])
print("updates on our kernel:", update.call_count)
"""


def test_plain_embeddings_train_on_our_kernel_with_callbacks_where_torchrec_and_fbgemm_cannot_be_imported(tmp_path):
    assert "updates on our kernel: 5" in run(WITHOUT_TORCHREC, tmp_path)


THE_COMMAND = """
import contextlib, logging, os, sys
from lightning_rec.cli import main

os.dup2(1, 2)
with contextlib.suppress(SystemExit):
    main()
sys.stdout.flush()
logging.getLogger("lightning.pytorch").info("a marked line")
"""


def test_the_command_prints_each_of_lightnings_lines_once(tmp_path):
    assert [line for line in run(THE_COMMAND, tmp_path, "export", "--help") if "marked" in line] == ["a marked line"]
