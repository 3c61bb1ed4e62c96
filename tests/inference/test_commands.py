"""``lightning-rec export`` and ``lightning-rec predict``."""

import csv
import os
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
from torchmetrics.functional.classification import binary_auroc

from lightning_rec import cli
from lightning_rec.cli import predict as predict_command
from lightning_rec.data import TabularData
from lightning_rec.data.encoding import Encoding
from lightning_rec.inference import load
from lightning_rec.ranker import Ranker
from tests.support import ranks

CONFIGS = Path(__file__).parents[2] / "configs"
QUIET = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false", "--trainer.logger=false"]
ROWS = 203


def command(*args):
    with patch.object(sys, "argv", ["lightning-rec", *map(str, args)]), patch.dict(os.environ):
        cli.main()


def fit(folder, *options, world=1):
    options = [f"--trainer.default_root_dir={folder}", f"--data.cache_dir={folder / 'cache'}", *options]
    ranks.run(command, "fit", *QUIET, f"--trainer.devices={world}", *options, world=world)
    (checkpoint,) = folder.glob("checkpoints/*.ckpt")
    return checkpoint


def eager_model(checkpoint):
    saved = torch.load(checkpoint)
    model = Ranker(encoding=saved["hyper_parameters"]["encoding"])
    model.configure_model()
    model.load_state_dict(saved["state_dict"])
    return model.requires_grad_(False)


def all_rows(file, encoding, loader="predict_dataloader"):
    """One batch of a file's rows, encoded without the model."""
    with TemporaryDirectory() as cache:
        data = TabularData(file, batch_size=10**6, cache_dir=cache)
        data.encoding = encoding
        (batch,) = getattr(data, loader)()
    return batch


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    draw, path = random.Random(0), tmp_path_factory.mktemp("rows") / "rows.csv"
    lines = [
        f"u{draw.randrange(30)},{'|'.join(draw.sample('abcde', row % 3))},{draw.random()},{draw.randrange(2)}"
        for row in range(ROWS)
    ]
    path.write_text("\n".join(["user,tags,price,liked", *lines]))
    return path


def fit_rows(folder, file, *options, world=1):
    roles = ["--data.label=liked", "--data.numeric=price", "--data.multi_valued=tags", "--data.batch_size=32"]
    return fit(folder, f"--data.path={file}", *roles, "--trainer.max_epochs=2", *options, world=world)


@pytest.fixture(scope="module")
def trained(file, tmp_path_factory):
    """A checkpoint, and the eager model's score for each row of the file."""
    checkpoint = fit_rows(tmp_path_factory.mktemp("fit"), file, f"--config={CONFIGS / 'split_optimizer.yaml'}")
    model = eager_model(checkpoint)
    dense, sparse, _ = all_rows(file, model.encoding)
    return checkpoint, model(dense, sparse).sigmoid()


def read_scores(path):
    table = pyarrow.csv.read_csv(path) if path.suffix == ".csv" else pyarrow.parquet.read_table(path)
    assert table.column_names == ["score"]
    return torch.tensor(table["score"].to_pylist())


def exported_scores(path, file):
    """The scores of ready tensors, which must also be those of the raw rows."""
    predictor = load(path, max_batch_size=64)
    dense, sparse, _ = all_rows(file, Encoding.from_dict(predictor.metadata["encoding"]))
    scores = predictor(dense, sparse).sigmoid()
    with file.open() as lines:
        torch.testing.assert_close(predictor.predict_rows(list(csv.DictReader(lines))), scores)
    return scores


def predict_in_small_writes(*args):
    with patch.object(predict_command, "_BATCHES_PER_WRITE", 4):
        command("predict", *QUIET, *args)


@pytest.mark.parametrize(("name", "world"), [("scores.csv", 1), ("new/scores.parquet", 2)])
def test_predict_writes_one_score_per_row_in_order(name, world, trained, tmp_path):
    checkpoint, expected = trained
    options = [f"--ckpt_path={checkpoint}", f"--output={tmp_path / name}", "--data.batch_size=15"]
    ranks.run(predict_in_small_writes, *options, f"--trainer.devices={world}", world=world)
    assert len(expected.unique()) == ROWS
    torch.testing.assert_close(read_scores(tmp_path / name), expected)


def test_a_failed_predict_leaves_the_older_scores(trained, tmp_path):
    def fail_late(self, batch, batch_idx):
        if batch_idx == 5:
            raise MemoryError
        return torch.zeros(len(batch.dense))

    (tmp_path / "scores.csv").write_text("older")
    with patch.object(Ranker, "predict_step", fail_late), pytest.raises(MemoryError):
        predict_in_small_writes(f"--ckpt_path={trained[0]}", f"--output={tmp_path / 'scores.csv'}")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]


def test_export_gives_the_scores_of_the_checkpoint(trained, file, tmp_path, capsys):
    checkpoint, expected = trained
    command("export", "--ckpt_path", checkpoint, "--output", tmp_path / "model.lrec", "--shards", 2)
    assert "KeyedJaggedTensor: user, tags" in capsys.readouterr().out
    torch.testing.assert_close(exported_scores(tmp_path / "model.lrec", file), expected)


def test_export_and_predict_agree_on_a_checkpoint_of_two_ranks(file, tmp_path):
    checkpoint = fit_rows(tmp_path, file, "--trainer.strategy.init_args.sharding=row_wise", world=2)
    command("export", "--ckpt_path", checkpoint, "--output", tmp_path / "out" / "model.lrec")
    command("predict", *QUIET, "--ckpt_path", checkpoint, "--output", tmp_path / "scores.csv")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.lrec"]
    scores = exported_scores(tmp_path / "out" / "model.lrec", file)
    torch.testing.assert_close(scores, read_scores(tmp_path / "scores.csv"))


def test_a_wrong_path_is_refused_before_anything_is_overwritten(trained, file, tmp_path):
    checkpoint = trained[0]
    before = checkpoint.read_bytes(), file.read_bytes()
    refusals = {
        "would overwrite the checkpoint": ["export", "--ckpt_path", checkpoint, "--output", checkpoint],
        "is a folder": ["export", "--ckpt_path", checkpoint, "--output", tmp_path],
        "There is no checkpoint": ["export", "--ckpt_path", tmp_path / "absent.ckpt"],
        "would overwrite the rows": ["predict", "--ckpt_path", checkpoint, "--output", file],
        "ends in .csv or .parquet": ["predict", "--ckpt_path", checkpoint, "--output", tmp_path / "scores.txt"],
        "Cannot write": ["predict", *QUIET, "--ckpt_path", checkpoint, "--output", file / "scores.csv"],
    }
    for cause, args in refusals.items():
        with pytest.raises(SystemExit, match=cause):
            command(*args)
    assert (checkpoint.read_bytes(), file.read_bytes()) == before


@pytest.mark.skipif("LIGHTNING_REC_DATA" not in os.environ, reason="LIGHTNING_REC_DATA is unset")
def test_int8_moves_the_auc_on_movietweetings_by_under_a_thousandth(tmp_path):
    file = Path(os.environ["LIGHTNING_REC_DATA"], "movietweetings", "liked.csv")
    few_steps = ["--data.batch_size=2048", "--model.table_eps=0.002", "--data.table_budget=0"]
    few_steps += ["--trainer.max_epochs=7", "--trainer.check_val_every_n_epoch=7"]
    checkpoint = fit(tmp_path, f"--config={CONFIGS / 'movietweetings.yaml'}", f"--data.path={file}", *few_steps)
    model = eager_model(checkpoint)
    dense, sparse, labels = all_rows(file, model.encoding, "val_dataloader")
    command("export", "--ckpt_path", checkpoint, "--output", tmp_path / "model.lrec", "--table_dtype", "int8")
    predictor = load(tmp_path / "model.lrec")
    eager, int8 = (binary_auroc(f(dense, sparse).sigmoid(), labels.long()).item() for f in (model, predictor))
    print(f"AUC: {eager:.6f} eager, {int8:.6f} in int8")
    assert len(labels) == 20_000
    assert {table.dtype for table in predictor.tables.values()} == {"int8"}
    assert eager >= 0.76
    assert abs(int8 - eager) < 0.001
