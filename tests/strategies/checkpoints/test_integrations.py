"""LightningCLI, loggers and torch.distributed.checkpoint, with sharded tables."""

import os
import re
import warnings
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.utilities import _scan_checkpoints
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torchrec import DataType

from tests.strategies.checkpoints.resuming import MIXED, Positioned, adagrad, adam, fitted, split, train, uninterrupted
from tests.support.ranks import run
from tests.support.toy import Toy, assert_same, make_trainer, weights, whole


class Tempered(Toy):
    def __init__(self, temperature: float = 1.0, sizes: tuple[int, int] = (1, 2)):
        super().__init__(adagrad)
        self.save_hyperparameters()

    def train_dataloader(self):
        return Positioned(2)

    predict_dataloader = train_dataloader

    def predict_step(self, batch):
        return self(batch.features) / self.hparams.temperature


def test_a_users_cli_never_scores_with_other_hyperparameters_than_the_directorys(tmp_path):
    path = tmp_path / "x.ckpt"

    def cli(*arguments):
        options = {"accelerator": "cpu", "devices": 2, "strategy": "rec_sharded", "max_steps": 5, "barebones": True}
        with patch("sys.argv", ["train.py", *arguments]):
            return LightningCLI(Tempered, None, None, trainer_defaults=options, seed_everything_default=False)

    def session():
        cli("fit", "--model.temperature=5").trainer.save_checkpoint(path)
        with pytest.raises(ValueError, match=r"differ from those in .*: temperature is 1.0 and was 5.0\.") as refusal:
            cli("predict", f"--ckpt_path={path}")
        cli("predict", f"--ckpt_path={path}", "--model.temperature=5")
        with warnings.catch_warnings(record=True) as said:
            cli("fit", f"--ckpt_path={path}")
        model = cli("predict", *re.search(r"--ckpt_path [^,]+", str(refusal.value))[0].split()).model
        return model.hparams.temperature, weights(model), [str(warning.message) for warning in said]

    temperature, result, said = run(session)[0]
    assert temperature == 5
    assert_same(result, uninterrupted(adagrad, 5))
    assert any("temperature is 1.0 and was 5.0" in message for message in said)


def test_a_logger_that_uploads_checkpoints_gets_whole_files(tmp_path):
    class Uploading(CSVLogger):
        _log_model = True

        def after_save_checkpoint(self, saver):
            self.uploaded = {os.path.basename(path): torch.load(path) for _, path, *_ in _scan_checkpoints(saver, {})}

    def session():
        saver = ModelCheckpoint(tmp_path / "kept", "{step}", every_n_train_steps=1, save_last=True)
        trainer = fitted(2, 5, callbacks=[saver], enable_checkpointing=True, logger=Uploading(tmp_path))
        trainer.save_checkpoint(tmp_path / "other.ckpt")
        return getattr(trainer.logger, "uploaded", None)

    uploaded = run(session)[0]
    assert sorted(uploaded) == sorted(os.listdir(tmp_path / "kept")) == ["last.ckpt", "step=5.ckpt"]
    assert_same(uploaded["last.ckpt"]["state_dict"], uninterrupted(adagrad, 5))
    assert_same(train(Toy(adagrad, seed=1), resume=tmp_path / "kept/last.ckpt"), uninterrupted(adagrad))
    assert (tmp_path / "other.ckpt").is_dir()


@pytest.mark.parametrize(
    ("optimizer", "plan", "data_type"),
    [(adagrad, "column_wise", DataType.FP32), (split, "table_wise", DataType.FP32), (adam, "row_wise", DataType.FP16)],
)
def test_optimizer_state_goes_through_torchs_checkpoint_to_another_plan(tmp_path, optimizer, plan, data_type):
    def trained(sharding, steps):
        model, trainer = (
            Toy(optimizer, data_type=data_type),
            make_trainer(2, 1, {"sharding": sharding}, max_steps=steps),
        )
        trainer.fit(model, Positioned(2))
        return model, trainer.optimizers[0]

    def all_state(model, optimizer):
        state = get_optimizer_state_dict(model, optimizer)["state"]
        return {f"{name} {key}": whole(value) for name in sorted(state) for key, value in sorted(state[name].items())}

    def save_and_load():
        first, second = trained(MIXED, 3), trained(plan, 1)
        dcp.save(get_optimizer_state_dict(*first), checkpoint_id=tmp_path)
        # By default torch drops a tensor of which a rank has no shard, and then takes the folder for one of torch 2.3.
        planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=plan != "table_wise")
        dcp.load(state := get_optimizer_state_dict(*second), checkpoint_id=tmp_path, planner=planner)
        set_optimizer_state_dict(*second, state)
        return all_state(*first), all_state(*second)

    for expected, loaded in run(save_and_load):
        assert {len(value) for key, value in expected.items() if "shared" in key and value.dim()} == {40}
        assert_same(loaded, expected, tolerance=0)
