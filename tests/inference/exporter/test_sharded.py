"""Exports of models that are sharded over two real ranks."""

import lightning as L
import pytest
import torch

from lightning_rec._common.sharded import SpreadTensor
from lightning_rec._common.tables import find_tables
from lightning_rec.inference import export, load
from lightning_rec.inference.format.tables import pack
from tests.inference.models import Plain, assert_eager
from tests.support import ranks, towers, toy


class TrainedPlain(Plain, L.LightningModule):
    def training_step(self, batch, batch_idx):
        return self(*batch)[0].square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train_and_export(make_model, batches, example, sharding, folder):
    """Returns the weights before and after the exports, and the model's result after them."""
    model = make_model()
    toy.make_trainer(2, strategy={"sharding": sharding}).fit(model, batches(toy.this_rank()))
    assert any(isinstance(value, SpreadTensor) for value in model.state_dict().values())
    before = toy.weights(model)
    reports = [export(model, example, folder / dtype, dtype, shards=3) for dtype in ("fp32", "int8")]
    with torch.no_grad():
        return before, toy.weights(model), model(*example), reports


def plain_batches(rank):
    torch.manual_seed(rank)
    return toy.Loader(Plain.request(4) for _ in range(2))


@pytest.mark.parametrize("kind", ["collections", "plain"])
def test_a_sharded_model_exports_as_the_same_model_unsharded(kind, tmp_path):
    if kind == "collections":
        make_model, batches, sharding = toy.Toy, toy.make_batches, toy.MIXED
        requests = [(toy.make_batch(seed, size).features,) for seed, size in enumerate((4, 1, 3))]
    else:
        make_model, batches = TrainedPlain, plain_batches
        sharding = {"users": "row_wise", "history": "column_wise", "grid": "table_wise", "words": "row_wise"}
        requests = [Plain.request(size) for size in (4, 1, 3)]
    first, second = ranks.run(train_and_export, make_model, batches, requests[0], sharding, tmp_path, time_limit=90)
    before, after, result, reports = first

    unsharded = make_model()
    unsharded.load_state_dict(before)
    assert "Requests are merged" in reports[0]
    assert_eager(load(tmp_path / "fp32").predict_many(requests), unsharded, requests)
    whole = {table.name: pack(table.name, table.module.weight, "int8")[0] for table in find_tables(unsharded)}
    assert load(tmp_path / "int8").tables == whole
    assert second[3] == reports
    toy.assert_same(after, before, tolerance=0)
    assert_eager([result], unsharded, requests[:1])


def test_a_sharded_table_that_is_tied_to_a_layer_exports(tmp_path):
    class Tied(towers.Towers):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(towers.WIDTH, towers.ROWS)
            self.head.weight = self.items.weight

        def forward(self, users, items):
            return self.head(self.users(users) * self.items(items)).logsumexp(1)

    example = tuple(towers.batches()[0][:2])
    _, _, result, _ = ranks.run(train_and_export, Tied, lambda _: towers.share(2), example, "row_wise", tmp_path)[0]
    torch.testing.assert_close(load(tmp_path / "fp32")(*example), result)


def fail_to_export(folder):
    model, rank = toy.Toy(), toy.this_rank()
    toy.make_trainer(2, strategy={"sharding": "row_wise"}).fit(model, toy.make_batches(rank, steps=1))
    example, errors = (toy.make_batch(0).features,), []
    for args in [(example, folder / "file" / "model.lrec"), (example, folder / "m", "int3" if rank else "int8")]:
        with pytest.raises((OSError, RuntimeError, ValueError)) as caught:
            export(model, *args)
        errors.append(str(caught.value))
    return errors


def test_a_failure_on_one_rank_is_raised_on_all(tmp_path):
    (tmp_path / "file").write_text("in the way")
    first, second = ranks.run(fail_to_export, tmp_path, time_limit=60)
    assert "File exists" in first[0]
    assert second[0] == f"The export failed on rank 0: {first[0]}"
    assert "'int3'" in second[1]
    assert first[1] == f"The export failed on rank 1: {second[1]}"
    assert [file.name for file in tmp_path.iterdir()] == ["file"]
