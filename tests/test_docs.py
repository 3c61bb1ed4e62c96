"""The manual's Python examples run, its links lead somewhere, and the scripts in examples/ work as they stand."""

import os
import re
import runpy
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import lightning as L
import numpy as np
import pytest
import torch

from lightning_rec.data import collate
from lightning_rec.data.encoding import Encoding
from lightning_rec.strategies import RecShardedStrategy
from tests.support import ranks
from tests.support.toy import Toy, make_batches, make_trainer

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ON_GPU = "cuda.md", "gpu.md"


class Scorer(torch.nn.Module):
    encoding = Encoding("clicked", ["0", "1"], {"price": [1.0, 0.5]}, {"user": 10}, {"tags": 10}, "|")

    def __init__(self):
        super().__init__()
        self.tables = EmbeddingBagCollection([EmbeddingBagConfig(10, 8, "user")])

    def forward(self, dense, sparse):
        return self.tables(sparse).values().sum(dim=1) + dense.sum(dim=1)


def save_sharded(path):
    trainer = make_trainer(2, strategy={"sharding": "row_wise"})
    trainer.fit(Toy(), make_batches(0, steps=1))
    trainer.save_checkpoint(path)


def readers_own(page, folder):
    """The names and files that a page's examples take the reader to have."""
    if page.name == "data.md":
        rows = (f"{row % 7},{row / 2},{row % 2}\n" for row in range(50))
        (folder / "clicks.csv").write_text("user,price,clicked\n" + "".join(rows))
    if page.name == "checkpoints.md":
        ranks.run(save_sharded, folder / "checkpoints" / "last.ckpt")
    sparse = collate([{"user": [1, 2]}, {"user": [3]}, {"user": []}], features=["user"])
    model = {"model": Scorer(), "dense": torch.randn(3, 1), "sparse": sparse, "MyModel": Toy}
    return {"__name__": "example", "Trainer": L.Trainer, "RecShardedStrategy": RecShardedStrategy, **model}


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, id=p.name, marks=[pytest.mark.gpu] * (p.name in ON_GPU)) for p in PAGES if python_blocks(p)],
)
def test_the_examples_on_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    names = readers_own(page, tmp_path)
    for block in python_blocks(page):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(("script", "below"), [("matrix_factorization", 1.0), ("deepfm", 0.5), ("sasrec", 0.8)])
def test_an_example_script_learns(script, below, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = runpy.run_path(str(ROOT / "examples" / f"{script}.py"), run_name="__main__")["trainer"]
    assert trainer.callback_metrics["loss"] < below


@pytest.mark.skipif("LIGHTNING_REC_DATA" not in os.environ, reason="LIGHTNING_REC_DATA is unset")
@pytest.mark.parametrize(("script", "epochs"), [("two_tower", 2), ("sasrec", 1)])
def test_a_retrieval_example_beats_the_most_popular_items(script, epochs, tmp_path, monkeypatch):
    folder, ratings = (
        ROOT / "examples" / "retrieval",
        Path(os.environ["LIGHTNING_REC_DATA"], "movietweetings", "ratings.dat"),
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr("sys.argv", [script, str(ratings), f"--epochs={epochs}"])
    ours, popular = runpy.run_path(str(folder / f"{script}.py"), run_name="__main__")["ndcg"]
    assert ours > popular > 0.05


def test_the_item_vectors_of_the_manual_are_written_from_shards(tmp_path):
    def job():
        names, (training, writing) = {}, python_blocks(ROOT / "docs" / "retrieval.md")
        with chdir(tmp_path):
            exec(
                training.replace('L.Trainer(strategy="rec_sharded", max_epochs=1)', "None").split("trainer.fit")[0],
                names,
            )
            names["trainer"] = make_trainer(2, strategy={"sharding": "row_wise"})
            names["trainer"].fit(names["model"], names["loader"])
            exec(writing, names)
        return names["model"].items(torch.arange(1000)).detach()

    assert torch.equal(ranks.run(job)[1], torch.from_numpy(np.load(tmp_path / "items.npy")))


def test_the_example_of_whole_tables_runs_to_its_last_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(ROOT / "examples" / "whole_tables.py"), run_name="__main__")
    assert names["model"].global_step == len(names["loader"])


def test_the_split_optimizer_example_changes_the_groups_whose_rate_is_not_zero(tmp_path):
    def printed():
        argv, output = [str(ROOT / "examples" / "split_optimizer.py"), "--fused", "0.1", "--non-fused", "0"], StringIO()
        with mock.patch("sys.argv", argv), chdir(tmp_path), redirect_stdout(output):
            runpy.run_path(argv[0], run_name="__main__")
        return output.getvalue()

    for output in ranks.run(printed):
        assert "Changed: {'fused': True, 'non-fused': False, 'dense': True}" in output
