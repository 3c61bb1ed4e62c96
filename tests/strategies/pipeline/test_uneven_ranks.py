"""Ranks may have batches of different sizes, and different numbers of them."""

import warnings

import pytest
import torch
from torchmetrics import MeanMetric

from tests.strategies.pipeline.test_loop import Unsized
from tests.support import ranks
from tests.support.toy import (
    KINDS,
    MIXED,
    Loader,
    Reference,
    Toy,
    assert_same,
    fit,
    global_batches,
    make_batch,
    make_batches,
    make_trainer,
    this_rank,
    weights,
)


@pytest.mark.parametrize("kind", KINDS)
def test_batches_of_different_sizes_average_each_ranks_loss_as_ddp_does(kind):
    def batches(rank):
        return Loader(make_batch(10 * rank + step, size) for step, size in enumerate([[4, 4, 5], [2, 4, 1]][rank]))

    reference = Reference(Toy())
    for step in zip(batches(0), batches(1), strict=True):
        reference.zero_grad()
        for batch in step:
            reference.backward(batch, 0.5)
        reference.step()
    for actual in ranks.run(lambda: fit(Toy, 2, batches=batches, strategy={"sharding": kind})):
        assert_same(actual, reference.weights())


class Evaluated(Toy):
    def __init__(self):
        super().__init__()
        self.mean, self.validations = MeanMetric(), 0

    def validation_step(self, batch, batch_idx):
        scores = self(batch.features)
        self.mean.update(scores)
        self.log("mean", self.mean)
        self.log("samples", float(len(scores)), reduce_fx="sum", sync_dist=True)
        self.log("loss", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch.features)

    def on_validation_end(self):
        self.validations += 1


@pytest.mark.parametrize("wrap", [Loader, Unsized])
@pytest.mark.parametrize("counts", [(5, 3), (3, 0), (0, 2)], ids=str)
def test_fit_stops_all_ranks_together_with_one_warning(counts, wrap):
    def job():
        model, trainer = (
            Evaluated(),
            make_trainer(2, strategy={"sharding": MIXED}, max_epochs=2, num_sanity_val_steps=0),
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.fit(model, wrap(make_batches(this_rank(), counts[this_rank()])), make_batches(5, 1 + this_rank()))
        return (
            weights(model),
            model.validations,
            sum("different numbers of training" in str(w.message) for w in caught),
        )

    results = ranks.run(job, time_limit=40)
    for actual, validations, _ in results:
        assert_same(actual, Reference(Toy()).train(2 * global_batches(2)[: min(counts)]))
        assert validations == (2 if min(counts) else 0)
    assert [warned for _, _, warned in results] == [1, 0]


@pytest.mark.parametrize(
    ("kind", "counts", "wrap"),
    [*((kind, (5, 3), Loader) for kind in KINDS), (MIXED, (0, 3), Loader), (MIXED, (3, 0), Unsized)],
    ids=[*KINDS, "no batch on rank 0", "no batch on rank 1, unsized"],
)
def test_validate_test_and_predict_see_each_sample_once(kind, counts, wrap):
    def job():
        model, trainer = Evaluated(), make_trainer(2, strategy={"sharding": kind})
        batches = wrap(make_batches(this_rank(), counts[this_rank()]))
        metrics = [run(model, batches, verbose=False)[0] for run in (trainer.validate, trainer.test)]
        return metrics, trainer.predict(model, batches)

    reference = Reference(Toy()).model
    batches = [make_batches(rank, count).batches for rank, count in enumerate(counts)]
    scores = [[reference(batch.features).detach() for batch in own] for own in batches]
    everyones = torch.cat(scores[0] + scores[1])
    labels = torch.cat([batch.labels for batch in batches[0] + batches[1]])
    expected = {"mean": everyones.mean(), "samples": len(everyones), "loss": (everyones - labels).square().mean()}
    for rank, (metrics, predictions) in enumerate(ranks.run(job, time_limit=40)):
        assert metrics == [pytest.approx({name: float(value) for name, value in expected.items()}, abs=1e-5)] * 2
        assert_same(dict(enumerate(predictions or [])), dict(enumerate(scores[rank])))


def test_a_rank_with_no_validation_batch_does_not_miss_the_broadcast_of_buffers():
    def job():
        model = Evaluated()
        model.dense.insert(0, torch.nn.BatchNorm1d(72))
        model.on_validation_end = lambda: means.append(model.dense[0].running_mean.clone())
        means, trainer = ([], make_trainer(2, strategy={"sharding": MIXED}, max_epochs=2, num_sanity_val_steps=0))
        trainer.fit(model, make_batches(this_rank(), 2), make_batches(5, 2 * this_rank()))
        return torch.stack(means)

    first, second = ranks.run(job, time_limit=40)
    assert torch.equal(first, second)
    assert not torch.equal(*first)


def test_a_rank_may_have_no_batch_in_one_of_several_loaders():
    class Several(Toy):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("samples", float(len(self(batch.features))), reduce_fx="sum", sync_dist=True)

    def job():
        loaders = [make_batches(0, count) for count in [(2, 1, 0, 1), (0, 0, 4, 0)][this_rank()]]
        results = make_trainer(2, strategy={"sharding": MIXED}).validate(Several(), loaders, verbose=False)
        return {name: value for result in results for name, value in result.items()}

    expected = {f"samples/dataloader_idx_{index}": 6 * count for index, count in enumerate([2, 1, 4, 1])}
    assert ranks.run(job, time_limit=40) == [expected] * 2
