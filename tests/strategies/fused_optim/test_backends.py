"""FBGEMM's kernel where it is asked for and can do the job, and ours for the rest."""

import logging
from functools import partial

import pytest
import torch
from torch.optim import SGD, Adagrad

from tests.support.toy import Loader, Reference, Toy, assert_same, fit, make_batches, make_trainer

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

FBGEMM = {"use_experimental_tbe": False}


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        (partial(Adagrad, eps=1e-3, weight_decay=0.1), "no weight decay"),
        (partial(SGD, lr=0.05, momentum=0.9), "no momentum"),
    ],
)
def test_ours_runs_what_fbgemm_lacks_and_the_plan_says_why(caplog, factory, reason):
    make_model = partial(Toy, lambda model: factory(model.parameters()))
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        actual = fit(make_model, strategy=FBGEMM)
    assert caplog.text.count(f"FBGEMM: {reason}") == 6
    assert_same(actual, Reference(make_model()).train(make_batches(0)))


@pytest.mark.parametrize(
    ("factory", "change"),
    [(partial(Adagrad, eps=1e-3), {"weight_decay": 0.1}), (partial(SGD, lr=0.05), {"momentum": 0.9})],
)
def test_ours_takes_the_steps_that_a_schedule_puts_beyond_fbgemm(factory, change):
    def schedule(optimizer, step):
        optimizer.param_groups[0].update(change if 3 <= step < 7 else dict.fromkeys(change, 0))

    class Scheduled(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            schedule(self.trainer.optimizers[0], batch_idx)

    make_model = partial(Scheduled, lambda model: factory(model.parameters()))
    reference = Reference(make_model())
    for step, batch in enumerate(make_batches(0)):
        schedule(reference.optimizer, step)
        reference.train([batch])
    assert_same(fit(make_model, strategy=FBGEMM), reference.weights())


def test_validation_runs_on_fbgemm():
    class Validated(Toy):
        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(batch))

    batches = make_batches(0, steps=1)
    (logged,) = make_trainer(strategy=FBGEMM).validate(Validated(), batches, verbose=False)
    assert logged["loss"] == pytest.approx(Toy().loss(batches.batches[0]).item())


def test_a_collection_on_fbgemm_is_allocated_once():
    rows, model = 2_000_000, Toy(lambda model: SGD(model.parameters()))
    config = EmbeddingBagConfig(rows, 8, "weighted", feature_names=["w"], init_fn=torch.nn.init.zeros_)
    model.weighted = EmbeddingBagCollection([config], is_weighted=True, device=torch.device("meta"))
    with torch.profiler.profile(profile_memory=True) as profile:
        make_trainer(strategy=FBGEMM).fit(model, Loader(make_batches(0, steps=1)))
    assert sum(event.self_cpu_memory_usage >= rows * 8 * 4 for event in profile.events()) == 1
