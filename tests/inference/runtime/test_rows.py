import csv
from unittest.mock import Mock

import lightning as L
import pytest
import torch
from torch import nn

from lightning_rec.data import DataError, TabularData
from lightning_rec.data.rows import encode_rows
from lightning_rec.inference import export, load
from tests.inference.models import EmbeddingBagCollection, EmbeddingBagConfig, Scorer, raw_rows


def scores(model, rows):
    return model.predict_step(encode_rows(model.encoding, rows), 0).detach()


def test_the_rows_of_several_callers_share_a_call_and_a_bad_one_fails_alone(ranker):
    model, path = ranker
    rows = raw_rows(6)
    with load(path, max_wait=600) as predictor:
        predictor.graph.forward = calls = Mock(wraps=predictor.graph.forward)
        futures = [predictor.submit_rows(some) for some in (rows[:1], [{"user": "u"}], rows[1:])]
    assert isinstance(futures.pop(1).exception(0), DataError)
    torch.testing.assert_close(torch.cat([future.result(0) for future in futures]), scores(model, rows))
    assert calls.call_count == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda row: row.pop("price"), "lacks the keys .*price"),
        (lambda row: row.update(colour="red"), "unknown keys .*colour"),
        (lambda row: row.update(price="cheap"), "'price' is 'cheap'"),
    ],
)
def test_a_bad_row_is_refused_by_its_key(change, cause, ranker):
    rows = raw_rows(3)
    change(rows[2])
    with pytest.raises(DataError, match=cause):
        load(ranker[1]).predict_rows(rows)


def test_many_rows_are_scored_in_several_calls_but_are_too_many_for_one_future(ranker):
    model, path = ranker
    predictor, rows = load(path, max_batch_size=4), raw_rows(10)
    torch.testing.assert_close(predictor.predict_rows(rows), scores(model, rows))
    with pytest.raises(ValueError, match="10 samples, but its limit max_batch_size is 4"):
        predictor.submit_rows(rows).result(0)
    with pytest.raises(DataError, match=r"(?s)Row 1 .*counted from row 8"):
        predictor.predict_rows([*rows[:9], {}])


def test_an_export_that_takes_no_rows_says_why(scorer, ranker, served):
    with pytest.raises(TypeError, match="has no encoding"):
        load(scorer[1]).predict_rows(raw_rows(1))
    foreign = served(scorer[0], Scorer.request(2), metadata={"encoding": ranker[0].encoding.to_dict()})
    with pytest.raises(TypeError, match=r"the features \['user', 'tags'\], but the model takes 'sparse'"):
        foreign.predict_rows(raw_rows(1))


class OwnModel(L.LightningModule):
    """Takes the whole batch, and returns probabilities itself."""

    def __init__(self, encoding):
        super().__init__()
        self.tables = EmbeddingBagCollection([EmbeddingBagConfig(n, 4, key) for key, n in encoding.table_rows.items()])
        self.head = nn.Linear(9, 1)

    def forward(self, batch):
        return self.head(torch.cat([batch.dense, self.tables(batch.sparse).values()], 1)).sigmoid().squeeze(1)

    def training_step(self, batch, batch_idx):
        return nn.functional.binary_cross_entropy(self(batch), batch.labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def test_any_model_trained_with_tabular_data_carries_its_encoding(tmp_path):
    rows = raw_rows(20)
    with (tmp_path / "rows.csv").open("w") as file:
        lines = [(row["user"], row["price"], "|".join(row["tags"]), index % 2) for index, row in enumerate(rows)]
        csv.writer(file).writerows([("user", "price", "tags", "liked"), *lines])
    roles = {"label": "liked", "numeric": "price", "multi_valued": "tags"}
    data = TabularData(tmp_path / "rows.csv", **roles, val_fraction=0, cache_dir=tmp_path / "cache")
    model = OwnModel(data.encoding)
    trainer = L.Trainer(accelerator="cpu", barebones=True, max_epochs=1, limit_val_batches=0)
    trainer.fit(model, data)
    export(model, (next(iter(data.train_dataloader())),), tmp_path / "model.lrec")
    expected = torch.cat(trainer.predict(model, data))
    torch.testing.assert_close(load(tmp_path / "model.lrec").predict_rows(rows), expected)
