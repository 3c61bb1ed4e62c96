"""Fails when a release of TorchRec or Lightning moves a private name that we override or set.

A name that we only read fails loudly when it is gone. One that we override or assign would just stop having an effect.
"""

import inspect
import re
from pathlib import Path

import pytest
from lightning.pytorch import LightningModule, loops
from lightning.pytorch.core import saving
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors import data_connector, signal_connector
from lightning.pytorch.trainer.connectors.logger_connector import result

import lightning_rec.strategies

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import comm, embedding, embeddingbag
from torchrec.distributed.planner import shard_estimators
from torchrec.distributed.sharding import rw_sharding, twrw_sharding

ROUTER = [
    "self._create_lookups()",
    "self._initialize_torch_state(",
    "self._lookups",
    "self._has_uninitialized_input_dist",
]
USES = {
    embeddingbag.ShardedEmbeddingBagCollection: ROUTER,
    embedding.ShardedEmbeddingCollection: ROUTER,
    rw_sharding.RwPooledEmbeddingDist: ["if self._dist is None", "input_splits=sharding_ctx.batch_size_per_rank"],
    twrw_sharding.TwRwPooledEmbeddingDist: ["self._intra_dist is None"],
    comm: ["_INTRA_PG is None", "_CROSS_PG is None", '"LOCAL_WORLD_SIZE"'],
    shard_estimators: ['"_optimizer_classes"'],
    EmbeddingBagCollection: ["return self._device"],
    EmbeddingCollection: ["return self._device"],
    loops._TrainingEpochLoop.advance: [
        "self._broadcast_sigterm_tensor()",
        "next(data_fetcher)",
        "data_fetcher.done",
        "precision_plugin.convert_input(batch)",
        "lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)",
        '"batch_to_device", batch, dataloader_idx=0',
    ],
    loops._FitLoop: ["self.setup_data()", "self.max_batches =", "trainer.val_check_batch =", '["combined_loader"]'],
    loops._EvaluationLoop: [
        "self._store_dataloader_outputs()",
        "self._evaluation_step(",
        "self.setup_data()",
        "self.skip",
        "self.on_run_end()",
    ],
    loops._PredictionLoop: ["self.setup_data()", "self.skip", "self.on_run_end()"],
    data_connector._DataConnector: ["_accelerator_connector.use_distributed_sampler"],
    result._ResultCollection: ["batch_size = self.batch_size", "has_reset", "_computed"],
    signal_connector._SignalConnector: ["self._sigterm_notifier_fn", "self._slurm_sigusr_handler_fn"],
    saving._load_from_checkpoint: ["pl_load("],
    call._call_strategy_hook: ["pl_module._current_fx_name = hook_name"],
    DDPStrategy: ["def _configure_launcher"],
    LightningModule: ["def _on_before_batch_transfer"],
}


@pytest.mark.parametrize("owner", USES, ids=lambda owner: getattr(owner, "__qualname__", owner.__name__))
def test_what_we_override_or_set_is_still_in_use(owner):
    source = inspect.getsource(owner)
    assert [use for use in USES[owner] if use not in source] == []


@pytest.mark.parametrize(
    ("library", "home"), [("torchrec", {"torchrec.py"}), ("lightning", {"lightning.py", "loops.py"})]
)
def test_private_names_are_imported_in_one_module_alone(library, home):
    root = Path(lightning_rec.strategies.__file__).resolve().parents[1]
    private = re.compile(rf"^\s*from {library}(\.\w+)*(\._\w+.* import| import (.*[ (,])?_\w)", re.MULTILINE)
    files = [path for folder in ("lightning_rec", "strategies", "callbacks") for path in (root / folder).rglob("*.py")]
    assert len(files) > 20
    assert {path.name for path in files if private.search(path.read_text())} <= home
