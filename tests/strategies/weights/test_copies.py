"""A copy of a sharded weight belongs to the rank that made it, as it does under DDP."""

import gc

import pytest
import torch
from torch import nn

from lightning_rec.strategies.weights.values import Values
from tests.support import ranks
from tests.support.towers import ROWS, WIDTH, Towers, batches, fit_alike, share, stock
from tests.support.toy import Loader, assert_same, make_trainer, this_rank, weights

BY_ROWS = {"sharding": "row_wise"}


def after_a_fit(use):
    """On each rank, ``use`` gives the same for the sharded model as for stock Lightning's."""

    def compare():
        ours, expected, trainer = Towers(), Towers(), make_trainer(2, strategy=BY_ROWS)
        stock().fit(expected, Loader(batches()))
        trainer.fit(ours, share(2))
        torch.testing.assert_close(use(ours), use(expected))
        trainer.strategy.barrier()

    ranks.run(compare, time_limit=60)


def test_rows_that_a_rank_writes_to_its_copy_stay_its_own():
    def use(model):
        weight, own = model.items.weight.detach(), next(iter(share(2)))[1]
        masked, counts, filled, summed = weight.clone(), torch.zeros_like(weight), weight * 1, torch.zeros_like(weight)
        masked[own] = 0
        counts[own] += 1
        filled[3:9] = this_rank()
        summed.index_add_(0, own, torch.ones(len(own), WIDTH))
        return torch.cat([masked, counts, filled, summed, weight])

    after_a_fit(use)


def test_one_rank_alone_tells_two_copies_apart():
    def use(model):
        ones, twos = model.seen = tuple(torch.zeros_like(model.items.weight) for _ in range(2))
        ones[7:10], twos[7:10] = 1, 2
        return [ones.sum(), twos.sum()] if this_rank() == 0 else []

    after_a_fit(use)


def test_a_sharded_model_can_be_given_another_type():
    after_a_fit(lambda model: model.double()(*batches()[0][:2]))


def test_a_clone_that_one_rank_takes_outlives_the_training():
    class Model(Towers):
        def on_train_batch_end(self, outputs, batch, index):
            if self.global_rank == 0 and index == 1:
                self.seen.append(self.items.weight.clone().detach())

    def train(trainer, data):
        model = Model()
        trainer.fit(model, data)
        return model.seen

    actual, _ = ranks.run(lambda: train(make_trainer(2, strategy=BY_ROWS), share(2)), time_limit=60)
    torch.testing.assert_close(actual, train(stock(), Loader(batches())))


def test_a_buffer_may_be_computed_from_a_table():
    class Model(Towers):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.zeros(ROWS, WIDTH))

        def on_train_batch_end(self, *args):
            self.average = 0.9 * self.average + 0.1 * self.items.weight.detach()

    fit_alike(Model, 2, "row_wise")


def test_a_dense_layer_may_start_from_a_trained_table():
    class Model(Towers):
        def loss(self, users, items, labels):
            extra = self.softmax(self.users(users)).logsumexp(1).mean() if hasattr(self, "softmax") else 0
            return super().loss(users, items, labels) + extra

    def twice(make_trainer, data):
        model = Model()
        make_trainer().fit(model, data)
        model.softmax = nn.Linear(WIDTH, ROWS, bias=False)
        model.softmax.weight = nn.Parameter(model.items.weight.detach().clone())
        make_trainer().fit(model, data)
        return weights(model)

    for actual in ranks.run(lambda: twice(lambda: make_trainer(2, strategy=BY_ROWS), share(2)), time_limit=60):
        assert_same(actual, twice(stock, Loader(batches())))


@pytest.mark.parametrize("use", ["a proximal term", "the gradient's values"])
def test_a_step_leaves_no_copy_behind(use):
    class Model(Towers):
        start = torch.ones(ROWS, WIDTH)

        def loss(self, *batch):
            proximal = (self.items.weight - self.start).pow(2).sum() if use == "a proximal term" else 0
            return super().loss(*batch) + 0.01 * proximal

        def on_before_optimizer_step(self, optimizer):
            if use == "the gradient's values":
                self.items.weight.grad[0] = 0
            self.seen.append(len(Values.alive))

    def count():
        model = Model()
        gc.disable()
        try:
            make_trainer(2, strategy=BY_ROWS).fit(model, share(2, batches(10)))
        finally:
            gc.enable()
        return model.seen

    for alive in ranks.run(count, time_limit=60):
        assert alive[-1] <= alive[2]
