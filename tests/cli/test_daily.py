"""Training, continuing on the next day's files, and scoring."""

import csv
import shutil
from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_rec.data import TabularData
from lightning_rec.data.encoding import Encoding
from lightning_rec.inference import load
from lightning_rec.ranker import Ranker
from tests.cli.running import command, export, results, write_clicks

FIRST_RELEASE = Path(__file__).with_name("format_1")
WHOLE = ["--data.label=clicked", "--data.val_fraction=0", "--data.batch_size=40"]


class Seen(L.Callback):
    batches, rates = [], set()

    def on_train_start(self, trainer, module):
        Seen.batches, Seen.rates = [], set()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        Seen.batches.append(batch)
        Seen.rates.add(trainer.optimizers[0].param_groups[0]["lr"])


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(accelerator="cpu", strategy="rec_sharded", enable_checkpointing=False, **quiet, **options)


def fit(*args):
    return results(command("fit", *args, f"--trainer.callbacks+={__name__}.Seen"))["checkpoint"]


def scores(checkpoint, path):
    command("predict", "--ckpt_path", checkpoint, "--data.path", path)
    return read_scores("scores.csv")


def read_scores(path):
    return torch.tensor([float(line) for line in Path(path).read_text().split()[1:]])


def weights(checkpoint):
    return torch.load(checkpoint)["state_dict"]


@pytest.fixture(scope="module")
def first_day(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first_day")
    args = ["--data.path", write_clicks(folder / "day0.csv", 200), f"--data.cache_dir={folder}"]
    return fit(*args, *WHOLE, "--trainer.max_epochs=1", f"--trainer.default_root_dir={folder}"), Seen.batches


def test_three_days_give_the_weights_of_one_run_over_their_batches(first_day):
    checkpoint, batches = first_day
    for day in (1, 2):
        Path(f"day{day}").mkdir()
        for part in (0, 1):
            write_clicks(f"day{day}/part{part}.csv", 100, 2 * day + part)
        checkpoint = fit("--ckpt_path", checkpoint, f"--data.path=day{day}", "--trainer.max_epochs=1")
        batches = batches + Seen.batches
    assert sum(len(batch.labels) for batch in batches) == 600

    L.seed_everything(0)
    model = Ranker(encoding=torch.load(checkpoint)["hyper_parameters"]["encoding"])
    trainer(max_epochs=1, limit_val_batches=0).fit(
        model, torch.utils.data.DataLoader(batches, None, collate_fn=lambda it: it)
    )
    torch.testing.assert_close(weights(checkpoint), dict(model.state_dict()), rtol=0, atol=0)

    export(checkpoint)
    with write_clicks("day3.csv", 50, 9).open() as file:
        served = load("model.lrec").predict_rows(list(csv.DictReader(file)))
    torch.testing.assert_close(served, scores(checkpoint, "day3.csv"))


def test_with_raw_ids_each_new_value_gets_a_row_and_a_full_table_can_grow():
    def users(*files):
        return {line.split(",")[0] for file in files for line in Path(file).read_text().split()[1:]}

    def rows_used(checkpoint):
        return len(weights(checkpoint)["embeddings.user.ids"])

    days, once = [write_clicks(f"day{day}.csv", 200, day) for day in (0, 3)], "--trainer.max_epochs=1"
    first = fit("--data.path", days[0], *WHOLE, once, "--data.raw_ids=true", "--data.max_table_rows=40")
    assert rows_used(first) == len(users(days[0]))
    with pytest.raises(UserWarning, match="is full: all 40 rows"):
        fit("--ckpt_path", first, "--data.path", days[1], once)
    second = fit("--ckpt_path", first, "--data.path", days[1], once, "--model.capacity_factor=2")
    assert rows_used(second) == len(users(*days)) > 40

    export(second)
    with write_clicks("later.csv", 50, 9).open() as file:
        served = load("model.lrec").predict_rows(list(csv.DictReader(file)))
    torch.testing.assert_close(served, scores(second, "later.csv"))


@pytest.mark.parametrize(
    ("limits", "epochs", "name"),
    [
        ([], 10, "epoch=9-step=50.ckpt"),
        (["--trainer.max_epochs=2"], 1, "epoch=1-step=10.ckpt"),
        (["--trainer.max_steps=5"], 1, "epoch=0-step=5.ckpt"),
    ],
)
def test_new_rows_are_trained_on_whatever_the_limit_at_the_rate_given(first_day, limits, epochs, name):
    args = ["--data.path", write_clicks("day1.csv", 200, 1), "--model.learning_rate=0.001"]
    assert fit("--ckpt_path", first_day[0], *args, *limits).endswith(name)
    assert (len(Seen.batches), Seen.rates) == (5 * epochs, {0.001})


def test_a_run_cut_short_resumes_its_rows_under_any_name_but_starts_new_ones_afresh(first_day):
    stopped = fit("--data.path", write_clicks("day0.csv", 200), *WHOLE, "--trainer.max_steps=2")
    resumed = fit("--ckpt_path", stopped, "--data.path", shutil.copy("day0.csv", "copy.csv"), "--trainer.max_epochs=1")
    torch.testing.assert_close(weights(resumed), weights(first_day[0]), rtol=0, atol=0)
    write_clicks("day0.csv", 200, 1)
    fit("--ckpt_path", stopped, "--trainer.max_epochs=1")
    assert len(Seen.batches) == 5


def test_a_finished_run_says_that_nothing_is_left(first_day):
    output = command("fit", "--ckpt_path", first_day[0], "--trainer.max_epochs=1")
    assert "No step was left" in output
    assert results(output) == {"checkpoint": first_day[0]}


@pytest.mark.parametrize(
    "option", ["--model.hidden=[3]", "--model.optimizer=torch.optim.SGD", "--data.max_table_rows=7"]
)
def test_an_option_that_a_checkpoint_cannot_follow_is_refused(first_day, option):
    with pytest.raises(SystemExit, match=f"{option.partition('=')[0]} is .* but the checkpoint was trained with"):
        command("fit", "--ckpt_path", first_day[0], option)


def test_scores_are_not_written_among_the_files_to_score(first_day):
    write_clicks("day1.csv")
    for path in (".", "*.csv"):
        with pytest.raises(SystemExit, match="lie among them"):
            scores(first_day[0], path)


class Own(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.users, self.price = torch.nn.Embedding(4096, 1), torch.nn.Linear(1, 1)

    def forward(self, batch):
        return (self.users(batch.sparse["user"].values()) + self.price(batch.dense)).squeeze(1)

    def training_step(self, batch, index):
        return (self(batch) - batch.labels).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_any_module_keeps_its_encoding():
    lines = ["clicked,user,price", *(f"{n % 2},u{n % 7},{n}.5" for n in range(50))]
    Path("all.csv").write_text("\n".join(lines))
    Path("few.csv").write_text("\n".join(lines[:6]))
    model, data, run = Own(), TabularData("all.csv", "clicked"), trainer(max_epochs=1, limit_val_batches=0)
    run.fit(model, data)
    run.save_checkpoint("own.ckpt")
    expected = run.predict(model, data)[0][:5]
    torch.testing.assert_close(run.predict(model, TabularData("few.csv"))[0], expected)
    torch.testing.assert_close(trainer().predict(Own(), TabularData("few.csv"), ckpt_path="own.ckpt")[0], expected)
    with pytest.warns(UserWarning, match="encoding of the columns was fitted to few.csv"):
        trainer().predict(Own.load_from_checkpoint("own.ckpt"), TabularData("few.csv", "clicked"))


def test_what_the_first_release_stored_gives_its_scores_and_goes_on_training():
    checkpoint, path = FIRST_RELEASE / "ranker.ckpt", FIRST_RELEASE / "rows.csv"
    expected = read_scores(FIRST_RELEASE / "scores.csv")
    torch.testing.assert_close(scores(checkpoint, path), expected, rtol=0, atol=1e-6)

    data = TabularData(path, "clicked", "price", "tags", max_table_rows=13, categorical="version")
    model = Ranker(embedding_dim=4, cross_layers=1, cross_rank=2, hidden=(4,))
    torch.testing.assert_close(trainer().predict(model, data, ckpt_path=checkpoint)[0], expected, rtol=0, atol=1e-6)

    export(checkpoint)
    for predictor in map(load, (FIRST_RELEASE / "model.lrec", "model.lrec")):
        data = TabularData(path)
        data.encoding = Encoding.from_dict(predictor.metadata["encoding"])
        [(dense, sparse, _)] = data.predict_dataloader()
        torch.testing.assert_close(predictor(dense, sparse).sigmoid(), expected, rtol=0, atol=1e-6)

    assert fit("--ckpt_path", checkpoint, "--data.path", path, "--trainer.max_epochs=6").endswith("step=18.ckpt")
