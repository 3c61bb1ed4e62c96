"""Columns of counts are told from ids that are written as whole numbers."""

import logging

import numpy as np
import pytest
import torch

from lightning_rec.data import TabularData
from lightning_rec.data.encoding import Encoding
from lightning_rec.data.rows import encode_rows
from lightning_rec.ranker import Ranker

ROWS = 6000


def saved(write, rng, columns, pulls):
    labels = (rng.logistic(size=ROWS) < pulls - pulls.mean()).astype(int)
    lines = [["y", *columns], *zip(labels, *columns.values(), strict=True)]
    return TabularData(write("".join("\t".join(map(str, line)) + "\n" for line in lines)), "y", batch_size=ROWS)


@pytest.fixture
def data(write):
    rng = np.random.default_rng(1)
    views, idle, shelf = rng.lognormal(2, 1.5, (3, ROWS)).astype(int)
    columns = {
        "views": np.where(rng.random(ROWS) < 0.3, "", (views - 1).astype(str)),
        "idle": idle,
        "shelf": shelf,
        "site": rng.permutation(1000)[rng.zipf(1.3, ROWS) % 1000],
        "hour": np.sort(idle),
    }
    return saved(write, rng, columns, 0.4 * np.log1p(views) + shelf % 2)


def test_counts_are_numbers_unless_each_value_tells_something_of_its_own(data, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    data.setup("fit")
    assert data.encoding.counts == ["idle", "views"]
    assert set(data.encoding.numeric) - {"shelf"} == {"idle", "views"}
    assert len(data.encoding.categorical) == 5
    assert "look like counts: idle (" in caplog.text
    assert Encoding.from_dict(data.encoding.to_dict()) == data.encoding


def test_ids_numbered_by_frequency_are_no_counts_though_each_column_tells_little(write):
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, 301)
    ids = rng.choice(300, (12, ROWS), p=shares / shares.sum())
    pulls = sum(rng.normal(0, 0.25, 300)[column] for column in ids)
    assert not saved(write, rng, {f"c{n}": column for n, column in enumerate(ids)}, pulls).encoding.counts


def test_rows_of_counts_are_encoded_as_their_file_is(data):
    names, *lines = (line.split("\t") for line in data._path.read_text().splitlines())
    rows = [{name: int(cell) if cell else None for name, cell in zip(names, line, strict=True)} for line in lines]
    [read], given = data.predict_dataloader(), encode_rows(data.encoding, rows)
    assert torch.equal(read.dense, given.dense)
    assert torch.equal(read.sparse.values(), given.sparse.values())


def test_the_ranker_damps_the_terms_of_a_count_and_can_learn_one_for_a_missing_number(data):
    model = Ranker(encoding=data.encoding.to_dict())
    model.configure_model()
    row = {"views": None, "idle": 3, "shelf": 3, "site": 3, "hour": 3}
    missing, present = (encode_rows(data.encoding, [row | {"views": views}])[:2] for views in (None, 3))
    model(*present).backward()
    gradients = {name: table.weight.grad[:, 0].sum().item() for name, table in model.embeddings.embedding_bags.items()}
    assert gradients == pytest.approx({"hour": 1, "idle": 0.1, "shelf": 1, "site": 1, "views": 0.1})

    torch.nn.init.ones_(model.numbers.weights.weight)
    at_the_mean = missing[0] + 1e-6
    assert model.numbers(missing[0]) - model.numbers(at_the_mean) > 1
