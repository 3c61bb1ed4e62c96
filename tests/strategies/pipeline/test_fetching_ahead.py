"""Fetching the next batch early changes nothing that a step can see."""

import random
import threading

import numpy as np
import pytest
import torch

from lightning_rec.strategies.pipeline.batch_copy import copy_batch
from tests.support import ranks
from tests.support.towers import Towers, batches, fit_alike, share, stock
from tests.support.toy import Loader, assert_same, make_trainer, weights


class Slotted:
    __slots__ = ("parts",)


class Stream:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return len(batches())

    def __iter__(self):
        return self.make()


def with_and_without(make_model, make_batches):
    """The weights on two ranks, and how many batches had been fetched when the fourth step began."""

    def train(pipeline):
        for seed in (random.seed, np.random.seed):
            seed(0)
        model, fetched = make_model(), []
        model.on_train_batch_start = lambda batch, index: model.seen.append(len(fetched))
        data = Stream(lambda: (fetched.append(None) or batch for batch in make_batches(model)))
        make_trainer(2, strategy={"sharding": "row_wise", "pipeline": pipeline}).fit(model, data)
        return weights(model), model.seen[3]

    (actual, fetched), (expected, _) = ranks.run(lambda: (train(True), train(False)))[0]
    assert_same(actual, expected, tolerance=0)
    return fetched


@pytest.mark.parametrize(("extra", "fetched"), [(list, 5), (threading.Lock, 4)], ids=["copied", "cannot be copied"])
def test_a_loader_may_refill_one_object_and_its_arrays(extra, fetched):
    class Model(Towers):
        def training_step(self, batch, index):
            users, items, labels, _ = batch.parts
            return self.loss(users, items, torch.from_numpy(labels))

    def refilled(model):
        batch = Slotted()
        users, items, labels = next(iter(share(2)))
        batch.parts = [users, items, labels.numpy(), extra()]
        for parts in share(2):
            for buffer, part in zip((users, items, labels), parts, strict=True):
                buffer.copy_(part)
            yield batch

    assert with_and_without(Model, refilled) == fetched


@pytest.mark.parametrize("generator", ["python", "numpy", "torch"])
def test_a_loader_that_shares_a_generator_with_the_step_is_not_fetched_ahead(generator):
    def draw():
        return {"python": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(())}[generator]()

    class Model(Towers):
        def loss(self, *batch):
            return super().loss(*batch) * (draw() if self.global_step > 2 else 1)

    assert with_and_without(Model, lambda _: ([users, items, y * draw()] for users, items, y in share(2))) == 4


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_after_batch_transfer"])
def test_a_transfer_hook_sees_the_step_that_its_batch_belongs_to(hook):
    def curriculum(self, batch, dataloader_idx):
        return [*batch[:2], batch[2] * self.global_step]

    fit_alike(type("Model", (Towers,), {hook: curriculum}), 2, "row_wise")


def test_an_error_of_a_batch_that_is_never_trained_on_is_never_raised():
    class Model(Towers):
        def on_train_batch_end(self, outputs, batch, index):
            self.trainer.should_stop = index == 3

    def failing():
        yield from share(2).batches[:4]
        raise OSError

    def train():
        model = Model()
        make_trainer(2, strategy={"sharding": "row_wise"}).fit(model, Stream(failing))
        return weights(model)

    expected = Model()
    stock().fit(expected, Loader(batches()))
    assert_same(ranks.run(train)[0], weights(expected))


def test_a_copy_takes_only_its_rows_of_a_data_set_and_keeps_aliases():
    rows = torch.zeros(1000, 8)[:2]
    copied, tensors = copy_batch({"a": rows, "b": (rows, ["text"] * 100)})
    assert copied["a"] is copied["b"][0] is tensors[0]
    assert copied["a"].untyped_storage().nbytes() == 2 * 8 * 4
    with pytest.raises(TypeError, match="more than 1 GiB"):
        copy_batch([torch.zeros(()).expand(2**29)])
