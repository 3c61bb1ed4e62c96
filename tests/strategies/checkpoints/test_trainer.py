"""Lightning's own ways to save and restore."""

import os
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.fabric.utilities import cloud_io
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint
from lightning.pytorch.core import saving
from lightning.pytorch.plugins import AsyncCheckpointIO

from lightning_rec.cli import main
from lightning_rec.strategies import consolidate
from lightning_rec.strategies.checkpoints import checkpointer
from tests.strategies.checkpoints.resuming import Positioned, adagrad, fitted, train, uninterrupted
from tests.support.ranks import run
from tests.support.toy import Loader, Reference, Toy, assert_same, make_batches, make_trainer, this_rank, weights

ROW_WISE = {"sharding": "row_wise"}
TABLE = "bags.embedding_bags.shared.weight"


class Scored(Toy):
    """Its best epoch is the second of four."""

    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.after_epoch = []

    def on_train_epoch_end(self):
        self.log("score", [3.0, 1.0, 2.0, 4.0][self.current_epoch])
        self.after_epoch.append(weights(self))

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch.features)


@pytest.mark.parametrize(("world", "save_last"), [(1, True), (2, True), (2, "link")])
def test_model_checkpoint_keeps_the_top_k_and_restores_best_and_last(tmp_path, world, save_last):
    def session():
        def new_trainer(epochs):
            saver = ModelCheckpoint(tmp_path, "{epoch}", "score", save_last=save_last, save_top_k=2)
            options = {"callbacks": [saver], "enable_checkpointing": True, "max_epochs": epochs}
            return make_trainer(world, strategy=ROW_WISE, **options)

        model, trainer, batches = Scored(), new_trainer(3), make_batches(this_rank(), 2)
        trainer.fit(model, batches)
        assert sorted(os.listdir(tmp_path)) == ["epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt"]
        for stage in (trainer.validate, trainer.test, trainer.predict):
            for name, epoch in (("best", 1), ("last", 2)):
                stage(model, batches, ckpt_path=name)
                assert_same(weights(model), model.after_epoch[epoch], tolerance=0)

        resumed, again = Scored(seed=1), new_trainer(4)
        again.fit(resumed, batches, ckpt_path="last")
        assert (len(resumed.after_epoch), again.checkpoint_callback.best_model_score) == (1, 1.0)

    run(session, world=world)


@pytest.mark.parametrize("world", [1, 2])
def test_saving_after_fit_gives_all_rows_and_weights_only_leaves_out_the_optimizer(tmp_path, world):
    def fit_then_save():
        trainer = make_trainer(world, strategy=ROW_WISE)
        trainer.fit(Toy(adagrad), Positioned(world))
        trainer.save_checkpoint(tmp_path / "full.ckpt")
        trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)

    run(fit_then_save, world=world)
    assert (tmp_path / "full.ckpt").is_file() == (world == 1)
    model = Toy(adagrad, seed=1)
    make_trainer(max_epochs=2).fit(model, Loader(Positioned()), ckpt_path=tmp_path / "full.ckpt")
    assert_same(weights(model), Reference(Toy(adagrad)).train(2 * list(Positioned())))

    path = tmp_path / "weights.ckpt"
    if world > 1:
        consolidate(path, path)
    assert "optimizer_states" not in torch.load(path)
    assert_same(weights(Toy.load_from_checkpoint(path, seed=1)), uninterrupted(adagrad))


def test_hooks_can_add_rename_and_read_entries_and_run_before_on_fit_start(tmp_path):
    class Hooked(Toy):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["old name"] = checkpoint["state_dict"].pop(TABLE)

        def on_load_checkpoint(self, checkpoint):
            table = checkpoint["state_dict"][TABLE] = checkpoint.pop("old name")
            self.read = table.clone(), table[3:5, 1:].clone()
            with pytest.raises(RuntimeError, match="still on disk"):
                table[0] = 0

        def on_fit_start(self):
            self.at_start = weights(self)

    def save_and_resume():
        train(Hooked(adagrad), 2, "row_wise", save_in=tmp_path, max_steps=5)
        model = Hooked(adagrad, seed=1)
        return train(model, 2, "column_wise", tmp_path / "step=5.ckpt"), model.at_start, model.read

    result, at_start, (table, block) = run(save_and_resume)[1]
    assert_same(result, uninterrupted(adagrad))
    assert_same(at_start, uninterrupted(adagrad, 5))
    assert torch.equal(table, at_start[TABLE])
    assert torch.equal(block, table[3:5, 1:])


def test_a_finetuning_run_resumes_with_the_tables_that_it_had_unfrozen(tmp_path):
    class Backboned(Toy):
        backbone = property(lambda self: self.bags)

        def configure_optimizers(self):
            return torch.optim.Adagrad([p for p in self.parameters() if p.requires_grad], lr=0.05, eps=1e-3)

    def finetune(strategy, epochs, resume=None):
        model = Backboned()
        trainer = make_trainer(strategy=strategy, max_epochs=epochs, callbacks=[BackboneFinetuning(1)])
        trainer.fit(model, make_batches(0, 3), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / f"{epochs}{strategy or ''}.ckpt")
        return weights(model)

    finetune({}, 2)
    finetune("auto", 2)
    assert_same(finetune({}, 3, tmp_path / "2.ckpt"), finetune("auto", 3, tmp_path / "2auto.ckpt"))


def test_the_first_directory_that_is_saved_comes_with_the_command_that_joins_it(tmp_path):
    def said():
        with patch.object(checkpointer, "rank_zero_info") as info:
            fitted(
                2, 2, callbacks=[ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1)], enable_checkpointing=True
            )
        return [call.args[0] for call in info.call_args_list]

    (message,) = run(said)[0]
    assert f"lightning-rec consolidate {tmp_path}/step=1.ckpt" in message


def test_load_from_checkpoint_on_a_directory_is_lightnings_own_error(saved):
    assert saving.pl_load is cloud_io._load
    with pytest.raises(IsADirectoryError):
        Toy.load_from_checkpoint(saved[adagrad])


def test_the_command_consolidates_and_reports_bad_input_in_one_line(saved, tmp_path, monkeypatch):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["lightning-rec", "consolidate", *map(str, arguments)])
        main()

    command(saved[adagrad], tmp_path / "one.ckpt")
    assert_same(weights(Toy.load_from_checkpoint(tmp_path / "one.ckpt", seed=1)), uninterrupted(adagrad, 5))
    assert os.listdir(tmp_path) == ["one.ckpt"]
    with pytest.raises(SystemExit, match=r"not found: .*nothing"):
        command(tmp_path / "nothing", tmp_path / "two.ckpt")
    with pytest.raises(SystemExit, match="inside the checkpoint"):
        command(saved[adagrad], saved[adagrad] / "manifest.json")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_own_loader_reads_the_shards_by_parameter_name(saved):
    (folder,) = saved[adagrad].glob("data-*")
    state = {key: torch.zeros(40, 8) for key in (f"state_dict/{TABLE}", f"optimizer_states/0/{TABLE}/sum")}
    dcp.load(state, checkpoint_id=folder)
    table, sums = state.values()
    assert_same({TABLE: table}, {TABLE: uninterrupted(adagrad, 5)[TABLE]})
    assert sums.sum() > 0


def test_one_device_saves_and_resumes_through_fsspec():
    train(Toy(adagrad), save_in="memory://checkpoints", max_steps=5)
    assert_same(train(Toy(adagrad, seed=1), resume="memory://checkpoints/step=5.ckpt"), uninterrupted(adagrad))


def test_several_ranks_refuse_a_remote_path_or_a_plugin_before_training(tmp_path):
    def refused():
        model = Toy()
        model.on_train_start = lambda: pytest.fail("training began")
        with pytest.raises(ValueError, match="cannot use memory://checkpoints"):
            train(model, 2, save_in="memory://checkpoints")
        with pytest.raises(ValueError, match="cannot save through AsyncCheckpointIO"):
            train(model, 2, save_in=tmp_path, plugins=[AsyncCheckpointIO()])

    run(refused)
