"""Under a Trainer, on ranks with uneven batches, against plain PyTorch in float64 on the global batch."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_rec.callbacks import BaselineComparison, CompileModel
from lightning_rec.inference import export, load
from lightning_rec.retrieval import RankingMetrics, softmax_loss, top_k
from tests.retrieval.test_functions import best
from tests.support import ranks
from tests.support.toy import KINDS, Loader, assert_same, make_trainer, this_rank, weights

ITEMS, WIDTH = 41, 8
CUTS = {1: [0, 9], 2: [0, 2, 9], 3: [0, 5, 5, 9]}


def batches(world=1, count=4):
    draw, own = {"generator": torch.Generator().manual_seed(0)}, slice(*CUTS[world][this_rank() * (world > 1) :][:2])
    made = [(torch.randint(ITEMS, (9, 3), **draw), torch.randint(12, (9,), **draw)) for _ in range(count)]
    return Loader([history[own], targets[own]] for history, targets in made)


class NextItem(L.LightningModule):
    """Its one table gives the queries too. Id 0 is padding."""

    def __init__(self, negatives=None, popularity=None):
        super().__init__()
        torch.manual_seed(0)
        self.items, self.layer = nn.Embedding(ITEMS, WIDTH, padding_idx=0), nn.Linear(WIDTH, WIDTH)
        self.metrics, self.sampling, self.found = RankingMetrics((1, 5)), (negatives, popularity), []

    def queries(self, history):
        return self.layer(self.items(history).mean(1))

    def forward(self, history):
        return top_k(self.queries(history), self.items, 5, exclude=history)

    def training_step(self, batch, batch_idx):
        return softmax_loss(self.queries(batch[0]), self.items, batch[1], *self.sampling)

    def validation_step(self, batch, batch_idx):
        self.found.append((self(batch[0]), softmax_loss(self.queries(batch[0]), self.items, batch[1])))
        self.metrics.update(self.found[-1][0][1], batch[1])

    def on_validation_epoch_end(self):
        self.result = self.metrics.compute()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05, eps=1e-3)


class Plain(NextItem):
    def training_step(self, batch, batch_idx):
        return cross_entropy(self.queries(batch[0]) @ self.items.weight.T, batch[1], ignore_index=0)


OPTIONS = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}


@pytest.fixture(scope="module")
def reference():
    model = Plain()
    make_trainer(strategy="auto", precision="64-true", **OPTIONS).fit(model, batches())
    return model


@pytest.mark.parametrize(("world", "kind"), [(1, "auto"), (2, "ddp"), *((w, k) for w in (2, 3) for k in KINDS)])
def test_training_search_and_metrics_match_plain_pytorch(reference, world, kind):
    def job():
        model = NextItem()
        # With a limit of nothing, any gather of the table would raise.
        strategy = "ddp" if kind == "ddp" else {"sharding": kind, "max_gather_mb": 0}
        trainer = make_trainer(world, strategy=strategy, **OPTIONS)
        trainer.fit(model, batches(world))
        own = batches(world, count=2 if kind == "ddp" else 1 + this_rank())
        trainer.validate(model, own, verbose=False)
        return weights(model), own.batches, model.found, model.result

    results, metrics = ranks.run(job, world=world), RankingMetrics((1, 5))
    for trained, own, found, _ in results:
        assert_same(trained, weights(reference))
        for (history, targets), ((scores, ids), loss) in zip(own, found, strict=True):
            expected = best(reference.queries(history).detach(), reference.items.weight.detach(), 5, history)
            torch.testing.assert_close((scores.double(), ids), expected, rtol=0, atol=1e-4)
            expected_loss = reference.training_step((history, targets), 0).float()
            torch.testing.assert_close(loss, expected_loss, rtol=1e-4, atol=0, equal_nan=True)
            metrics.update(expected[1], targets)
    torch.testing.assert_close([result for *_, result in results], [metrics.compute()] * world)


@pytest.mark.parametrize("sampling", [(7,), (7, torch.arange(ITEMS)), ("in_batch",), ("in_batch", torch.arange(ITEMS))])
def test_negatives_do_not_depend_on_the_ranks_or_the_strategy(sampling):
    def job(world, strategy):
        make_trainer(world, strategy=strategy).fit(model := NextItem(*sampling), batches(world))
        return weights(model)

    expected = job(1, "auto")
    for world, strategy in ((1, {}), (2, {"sharding": "row_wise"}), (2, {"exclude": ["items"]}), (2, "ddp")):
        assert_same(ranks.run(job, world, strategy, world=world)[-1], expected)


def test_a_hook_on_the_sharded_weight_sees_the_softmax_and_one_rank_alone_may_search(reference):
    def job():
        model, seen = NextItem(), []
        model.items.weight.register_hook(lambda grad: seen.append(grad.shape))
        trainer = make_trainer(2, strategy={"sharding": "row_wise"}, **OPTIONS)
        trainer.fit(model, batches(2))
        ids = model(torch.tensor([[1, 2, 3]]))[1] if this_rank() else None
        trainer.strategy.barrier()
        return weights(model), seen, ids

    trained, seen, ids = ranks.run(job)[1]
    assert_same(trained, weights(reference))
    assert seen == [(ITEMS, WIDTH)] * 4
    assert torch.equal(ids, reference(torch.tensor([[1, 2, 3]]))[1])


@pytest.mark.parametrize("negatives", [None, "in_batch"])
def test_the_step_compiles_and_passes_the_baseline(tmp_path, negatives):
    def job():
        baseline = BaselineComparison(report_path=tmp_path / "report.json")
        callbacks = [CompileModel("aot_eager", fullgraph=True, compile_on_step=1), baseline]
        make_trainer(2, strategy={"sharding": "row_wise"}, callbacks=callbacks).fit(NextItem(negatives), batches(2))
        return baseline.report["passed"]

    assert all(ranks.run(job))


def test_a_model_that_searches_exports_from_its_shards_and_merges_requests(reference, tmp_path):
    history = batches().batches[0][0]

    def job():
        make_trainer(2, strategy={"sharding": "row_wise"}, **OPTIONS).fit(model := NextItem(), batches(2))
        export(model, (history,), tmp_path / "model.lrec")

    ranks.run(job)
    predictor, requests = load(tmp_path / "model.lrec"), [(history[:1],), (history[2:6],)]
    assert "Requests are merged" in predictor.describe()
    expected = [(scores.float(), ids) for scores, ids in (reference(*request) for request in requests)]
    torch.testing.assert_close(predictor.predict_many(requests), expected, rtol=0, atol=1e-4)
