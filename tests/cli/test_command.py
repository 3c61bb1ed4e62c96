import logging
from pathlib import Path
from unittest import mock

import pytest

from tests.cli.running import command, metric, results, write_clicks


def test_fit_with_no_arguments_learns_the_synthetic_log_and_says_what_it_is(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    assert results(command("fit"))["val_auc"] > 0.75
    assert "synthetic" in caplog.text


@pytest.mark.parametrize("strategy", ["rec_sharded", "auto"])
def test_a_path_and_a_label_train_a_model_that_the_other_subcommands_use(strategy):
    path, choice = write_clicks("clicks.csv"), f"--trainer.strategy={strategy}"
    trained = results(command("fit", "--data.path", path, "--data.label=Clicked", "--model.hidden=[8]", choice))
    assert trained["val_auc"] > 0.8
    checkpoint = ["--ckpt_path", trained["checkpoint"], choice]
    assert metric(command("validate", *checkpoint), "val_auc") == pytest.approx(trained["val_auc"], abs=1e-4)

    # The validation rows alone, saved another way. Tables sized for this file would give other scores.
    header, *rows = path.read_text().splitlines()
    Path("held.tsv").write_text("\n".join("\t".join(row.split(",")[::-1]) for row in [header, *rows[800:]]))
    tested = command("test", *checkpoint, "--data.path=held.tsv", "--data.max_table_rows=7")
    assert metric(tested, "test_loss") == pytest.approx(trained["val_loss"], abs=1e-4)


def test_all_the_rows_may_train():
    args = ["--data.path", write_clicks("clicks.csv"), "--data.label=clicked", "--trainer.max_epochs=1"]
    trained = results(command("fit", *args, "--data.val_fraction=0", "--data.batch_size=100"))
    assert "val_auc" not in trained
    assert trained["checkpoint"].endswith("step=10.ckpt")


def test_the_default_strategy_takes_options():
    args = ["--data.path", write_clicks("clicks.csv"), "--data.label=clicked", "--trainer.max_epochs=2"]
    plain = results(command("fit", *args, "--trainer.strategy.pipeline=false"))
    assert "pipeline: false" in Path("lightning_logs/version_0/config.yaml").read_text()
    assert plain["val_loss"] == results(command("fit", *args))["val_loss"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["fit", "--data.path=clicks.csv", "--data.label=bought"], "clicks.csv: it has no column 'bought'"),
        (["fit", "--data.path=gone.csv", "--data.label=clicked"], "gone.csv does not exist"),
        (["fit", "--data.label=clicked"], "Add --data.path"),
        (["fit", "--data.batch_size=0"], "--data.batch_size is 0"),
        (["validate"], "Add --ckpt_path"),
        (["predict", "--ckpt_path=gone.ckpt"], "no checkpoint at gone.ckpt"),
        (["test", "--ckpt_path=clicks.csv"], "clicks.csv is not a checkpoint"),
    ],
)
def test_a_mistake_ends_with_a_message_and_no_traceback(args, message):
    write_clicks("clicks.csv")
    with pytest.raises(SystemExit, match=message):
        command(*args)


def test_a_run_with_no_logger_leaves_the_users_config_file_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    command("fit", "--data.path", write_clicks("clicks.csv"), "--data.label=clicked", "--trainer.logger=false")
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_job_restarts_by_itself_from_its_last_checkpoint():
    saver = ["--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.dirpath=saved"]
    job = ["fit", "--data.path", write_clicks("clicks.csv"), "--data.label=clicked", *saver]
    job += ["--trainer.callbacks.save_last=true", "--ckpt_path=last"]
    with mock.patch("warnings.warn"):  # Lightning says that there is no checkpoint yet, and then that there is one
        command(*job, "--trainer.max_epochs=1")
        assert results(command(*job, "--trainer.max_epochs=2"))["checkpoint"].endswith("epoch=1-step=8.ckpt")
    assert "\n0," not in Path("lightning_logs/version_1/metrics.csv").read_text()
