import logging
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from lightning_rec.ranker import Ranker
from tests.cli.running import command, metric, results, write_clicks

SHORT = "--trainer.max_epochs=3"


def test_fit_with_no_file_learns_the_synthetic_log_and_says_what_it_is(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    assert results(command("fit", "--trainer.max_epochs=1"))["val_auc"] > 0.75
    assert "synthetic" in caplog.text


@pytest.mark.parametrize("strategy", ["rec_sharded", "auto"])
def test_a_path_and_a_label_train_a_model_that_the_other_subcommands_use(strategy):
    path, choice = write_clicks("clicks.csv"), f"--trainer.strategy={strategy}"
    trained = results(command("fit", "--data.path", path, "--data.label=Clicked", "--model.hidden=[8]", choice, SHORT))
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
        (["fit", "--model.optimizer=torch.optim.SGD", "--model.learning_rate=0.1"], "Give --model.optimizer.lr"),
        (["validate"], "Add --ckpt_path"),
        (["test", "--ckpt_path=last"], "Add --ckpt_path"),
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
    command("fit", "--data.path", write_clicks("clicks.csv"), "--data.label=clicked", "--trainer.logger=false", SHORT)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_job_restarts_by_itself_from_its_last_checkpoint():
    saver = ["--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.dirpath=saved"]
    job = ["fit", "--data.path", write_clicks("clicks.csv"), "--data.label=clicked", *saver]
    job += ["--trainer.callbacks.save_last=true", "--ckpt_path=last"]
    with mock.patch("warnings.warn"):  # Lightning says that there is no checkpoint yet, and then that there is one
        command(*job, "--trainer.max_epochs=1")
        assert results(command(*job, "--trainer.max_epochs=2"))["checkpoint"].endswith("epoch=1-step=8.ckpt")
    assert "\n0," not in Path("lightning_logs/version_1/metrics.csv").read_text()


def test_names_that_yaml_would_read_as_values_stay_text():
    Path("log.csv").write_text("0\ton\t1.5\n" + "".join(f"{n % 2}\ta: b{n % 3}\t{n}\n" for n in range(20)))
    roles = ["--data.label=0", "--data.multi_valued=on", "--data.numeric=1.5", "--data.value_separator=: "]
    checkpoint = results(command("fit", "--data.path=log.csv", *roles, r"--data.delimiter=\t", SHORT))["checkpoint"]
    assert "(20 rows)" in command("predict", "--ckpt_path", checkpoint)
    encoding = Ranker.load_from_checkpoint(checkpoint).encoding
    assert (encoding.label, encoding.value_separator, encoding.reading) == ("0", ": ", {"delimiter": "\t"})


def test_several_labels_with_weights_groups_and_times_report_what_their_scores_give():
    rng = np.random.default_rng(0)
    user, item, time, weight = (rng.integers(count, size=600) for count in (8, 6, 10, 3))
    labels = {"a": rng.random(600) < 0.2 + item / 10, "b": rng.random(600) < 0.7 - item / 10}
    pq.write_table(pa.table({"user": user, "item": item, "t": time, "w": weight, **labels}), "log.parquet")
    roles = ["--data.label=[b,a]", "--data.weight=w", "--data.group=user", "--data.time=t", "--data.batch_size=32"]
    printed = results(command("fit", "--data.path=log.parquet", *roles, SHORT))
    command("predict", "--ckpt_path", printed["checkpoint"], "--output=scores.parquet")
    late = time >= 8
    for name, label in labels.items():
        y, p, w = label[late], pq.read_table("scores.parquet")[f"score_{name}"].to_numpy()[late].round(5), weight[late]
        groups = [user[late] == each for each in range(8)]
        groups = [group for group in groups if len(set(y[group & (w > 0)])) == 2]
        loss, rate = log_loss(y, p, sample_weight=w), np.average(y, weights=w)
        expected = {
            "loss": loss,
            "auc": roc_auc_score(y, p, sample_weight=w),
            "ne": loss / log_loss(y, np.full(len(y), rate), sample_weight=w),
            "calibration": np.average(p, weights=w) / rate,
            "gauc": np.average(
                [roc_auc_score(y[g], p[g], sample_weight=w[g]) for g in groups], weights=[w[g].sum() for g in groups]
            ),
        }
        assert {key: printed[f"val_{key}/{name}"] for key in expected} == pytest.approx(expected, abs=1e-3)
        assert expected["auc"] > 0.6
    assert printed["val_auc"] == pytest.approx((printed["val_auc/a"] + printed["val_auc/b"]) / 2, abs=1e-4)
