from pathlib import Path

import pytest

from tests.cli.running import COMMAND, CONFIGS, QUIET, command, metric, process, results, write_clicks, write_criteo
from tests.support import ranks

LARGE_BATCHES = ["--data.batch_size=2048", "--model.table_eps=0.002"]


def test_every_config_is_run_here():
    source = Path(__file__).read_text()
    assert [file.name for file in CONFIGS.iterdir() if f'"{file.name}"' not in source] == []


def test_movietweetings_reaches_its_auc_alike_on_one_rank_and_two(real_data):
    args = ["--config", CONFIGS / "movietweetings.yaml", "--data.path", real_data / "movietweetings/liked.csv"]
    args += [*LARGE_BATCHES, "--data.table_budget=0", "--trainer.max_epochs=7", "--trainer.check_val_every_n_epoch=7"]
    alone = results(command("fit", *args))
    # The installed command and Lightning's own launcher, with the strategy named only by its class_path.
    status, output = process(COMMAND, "fit", *args, "--config", CONFIGS / "two_ranks.yaml", *QUIET)
    assert status == 0, output
    assert [line for line in output.splitlines() if "row_wise" in line and "lightning_rec" in line]
    assert "Warning" not in output
    assert min(alone["val_auc"], results(output)["val_auc"]) >= 0.76
    assert results(output)["val_auc"] == pytest.approx(alone["val_auc"], abs=1e-3)


@pytest.mark.parametrize("world", [1, 2])
def test_adult_reaches_its_auc(real_data, world):
    args = ["--config", CONFIGS / "adult.yaml", "--data.path", real_data / "adult/adult.data"]
    args += ["--data.batch_size=512", "--trainer.max_epochs=2"]
    output, *_ = ranks.run(command, "fit", *args, f"--trainer.devices={world}", folder=Path.cwd(), world=world)
    trained = results(output)
    assert trained["val_auc"] >= 0.90
    # On two ranks the checkpoint is a folder, which must carry the settings too.
    validated = command("validate", "--ckpt_path", trained["checkpoint"])
    assert metric(validated, "val_auc") == pytest.approx(trained["val_auc"], abs=1e-4)


def test_the_criteo_layout_trains():
    args = ["--config", CONFIGS / "criteo.yaml", "--data.path", write_criteo("train.txt", 2000)]
    assert results(command("fit", *args, "--data.batch_size=64", "--data.val_fraction=0.1"))["val_auc"] > 0.9


def test_yaml_chooses_the_optimizers_and_a_checkpoint_keeps_them():
    args = ["--data.path", write_clicks("clicks.csv"), "--data.label=clicked"]
    trained = results(command("fit", "--config", CONFIGS / "split_optimizer.yaml", *args, "--trainer.max_epochs=12"))
    assert trained["val_auc"] > 0.8
    resumed = results(command("fit", "--ckpt_path", trained["checkpoint"], "--trainer.max_epochs=13"))
    assert resumed["val_loss"] == pytest.approx(trained["val_loss"], abs=0.02)
    [saved] = Path("lightning_logs/version_1").glob("config.yaml")
    assert "RowWiseAdagrad" in saved.read_text()
