"""What models do with ``table.weight`` gives stock Lightning's result, with the table sharded and fused."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from torch.nn.utils import parametrize
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from lightning_rec.strategies.fused_optim.table_gradient import TableGradient
from lightning_rec.strategies.weights.tensor import TableTensor
from tests.support import ranks
from tests.support.towers import ROWS, WIDTH, Manual, Towers, batches, fit_alike, share, stock
from tests.support.toy import Loader, assert_same, make_trainer, weights

both = pytest.mark.parametrize(("world", "sharding"), [(1, "auto"), (2, "row_wise")])
FBGEMM = {"use_experimental_tbe": False}


class Tied(Towers):
    def __init__(self):
        super().__init__()
        self.head, self.twin = nn.Linear(WIDTH, ROWS), nn.Embedding(ROWS, WIDTH)
        self.head.weight = self.twin.weight = self.items.weight

    def loss(self, users, items, labels):
        return F.cross_entropy(self.head(self.users(users) + self.twin(users) * self.items(items // 2)), items)


class Penalized(Towers):
    def loss(self, *batch):
        return super().loss(*batch) + 0.01 * sum(
            p.square().sum() + p.norm(1) for p in self.parameters() if p.requires_grad
        )


class Hooked(Towers):
    def on_train_start(self):
        self.items.weight.register_hook(lambda grad: grad * (torch.arange(ROWS) >= 6)[:, None])


class Functional(Towers):
    def loss(self, users, items, labels):
        halved = {name: 0.5 * parameter for name, parameter in self.named_parameters()}
        return F.mse_loss(self(users, items) + torch.func.functional_call(self, halved, (users, items)), labels)


class Replaced(Towers):
    def on_train_batch_start(self, batch, index):
        if index == 2:
            self.items.weight = nn.Parameter(torch.cat([self.items.weight.data, torch.ones(2, WIDTH)]))
            self.optimizers().add_param_group({"params": [self.items.weight]})
        if index == 4:
            self.users.weight.data = torch.cat([self.users.weight.data, torch.ones(3, WIDTH)])


class Constrained(Towers):
    def on_train_batch_start(self, batch, index):
        if index == 2:
            self.items.max_norm = 1.0


class Remembering(Towers):
    """Keeps a view of some rows, which must follow the training."""

    def on_train_start(self):
        self.view = self.items.weight.data[2:9]

    def on_train_batch_end(self, *args):
        self.seen.append(self.view.sum(0))


class Edited(Towers):
    """One rank reads what all ranks then change."""

    def on_before_optimizer_step(self, optimizer):
        grad = self.items.weight.grad
        if self.global_rank == 0:
            assert grad.norm() > 0
        old = grad.data
        grad.data = old * 3
        grad.data.add_(old)

    def on_train_batch_end(self, *args):
        if self.global_rank == 0:
            assert self.items.weight.norm() > 0
        self.items.weight.data.clamp_(-1, 1)
        self.items.weight.data[np.int64(3)].zero_()
        self.users.weight.data[torch.tensor(9)].fill_(0.5)


class Transformed(Towers):
    def loss(self, users, items, labels):
        slope = torch.func.grad(lambda shift: (self.items(items) + shift).tanh().sum())(torch.zeros(len(items), WIDTH))
        return F.mse_loss(torch.vmap(self.forward)(users[:, None], items[:, None])[:, 0], labels) + slope.mean()


class Parametrized(Towers):
    def on_train_start(self):
        parametrize.register_parametrization(self.items, "weight", nn.Tanh())


@pytest.mark.parametrize(
    "model",
    [Tied, Penalized, Hooked, Functional, Replaced, Constrained, Remembering, Edited, Transformed, Parametrized],
)
@both
def test_a_use_of_the_weight_trains_as_in_stock_lightning(world, sharding, model):
    fit_alike(model, world, sharding, accumulate_grad_batches=2, gradient_clip_val=0.5)


def test_gradients_from_autograd_grad_and_of_second_order_train():
    class Model(Manual):
        def find_gradients(self, *batch):
            parameters = list(self.parameters())
            (of_items,) = torch.autograd.grad(self.loss(*batch), self.items.weight, create_graph=True)
            grads = torch.autograd.grad(self.loss(*batch) + of_items.square().sum(), parameters)
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad = grad

    fit_alike(Model)


@both
def test_a_table_can_be_perturbed_along_its_gradient(world, sharding):
    class Model(Manual):
        def find_gradients(self, *batch):
            weight = self.items.weight
            self.manual_backward(self.loss(*batch))
            kept = weight.data.clone()
            weight.data.add_(0.5 * weight.grad / weight.grad.norm())
            self.manual_backward(self.loss(*batch))
            weight.data = kept

    fit_alike(Model, world, sharding)


def test_a_table_that_no_optimizer_has_keeps_its_gradient_for_an_update_by_hand():
    class Model(Manual):
        def configure_optimizers(self):
            return torch.optim.SGD([*self.users.parameters(), *self.head.parameters()], lr=0.05)

        def find_gradients(self, *batch):
            for _ in range(4):
                self.manual_backward(self.loss(*batch))

        def on_train_batch_end(self, outputs, batch, index):
            if index == 4:
                self.items.weight.data.sub_(0.1 * self.items.weight.grad)

    fit_alike(Model)


@both
def test_what_a_failed_backward_pass_found_can_be_zeroed(world, sharding):
    class Model(Manual):
        def find_gradients(self, *batch):
            failing = torch.ones(1, requires_grad=True) * 2
            failing.register_hook(lambda grad: 1 / 0)
            try:
                (self.items(batch[1]) * failing).sum().backward()
            except ZeroDivisionError:
                self.optimizers().zero_grad()
            self.manual_backward(self.loss(*batch))

    fit_alike(Model, world, sharding)


def test_a_collection_looks_up_the_module_that_replaced_one_of_its_own():
    class Model(Towers):
        def __init__(self):
            super().__init__()
            configs = [EmbeddingBagConfig(ROWS, WIDTH, name, feature_names=[name]) for name in "ab"]
            self.bags = EmbeddingBagCollection(configs)

        def on_train_start(self):
            ones = torch.ones(ROWS, WIDTH)
            self.bags.embedding_bags["a"] = nn.EmbeddingBag.from_pretrained(ones, mode="sum", include_last_offset=True)

        def loss(self, users, items, labels):
            ids = KeyedJaggedTensor(["a", "b"], torch.cat([users, items]), lengths=torch.ones(2 * len(users)).int())
            return F.mse_loss(self(users, items) + self.bags(ids).values().sum(1), labels)

    fit_alike(Model)


def test_a_compiled_model_may_use_a_sharded_weight():
    fit_alike(lambda: torch.compile(Tied(), backend="aot_eager"), 2, "row_wise")


def test_a_hook_after_accumulation_sees_the_whole_gradient():
    class Model(Towers):
        def on_train_start(self):
            self.items.weight.register_post_accumulate_grad_hook(lambda weight: self.seen.append(weight.grad.clone()))

    fit_alike(Model, accumulate_grad_batches=2)


@pytest.mark.parametrize("strategy", [None, FBGEMM], ids=["ours", "fbgemm"])
@both
def test_an_average_that_is_swapped_in_for_validation_leaves_the_training_as_it_was(world, sharding, strategy):
    class Model(Towers):
        def on_train_start(self):
            self.average = [parameter.data.clone() for parameter in self.parameters()]

        def on_train_batch_end(self, *args):
            self.average = [mean.lerp(p.data, 0.5) for mean, p in zip(self.average, self.parameters(), strict=True)]

        def on_validation_start(self):
            for index, parameter in enumerate(self.parameters()):
                parameter.data, self.average[index] = self.average[index], parameter.data

        on_validation_end = on_validation_start

        def validation_step(self, batch, index):
            self.seen.append(self(*batch[:2]) + (self.users(batch[0]) @ self.items.weight.T).max())

    fit_alike(Model, world, sharding, strategy, validate=True, max_epochs=2, use_distributed_sampler=False)


@pytest.mark.parametrize(("world", "sharding"), [(1, "auto"), (2, "data_parallel"), (2, "table_wise")])
def test_a_joined_lookup_reads_the_data_that_any_of_its_tables_was_given(world, sharding):
    class Model(Towers):
        def on_train_batch_start(self, batch, index):
            self.items.weight.data = -self.items.weight.data

    fit_alike(Model, world, sharding)


def test_lightnings_weight_averaging_works_on_shards():
    fit_alike(Towers, 2, "column_wise", callbacks=lambda: [WeightAveraging()])


@both
def test_a_model_can_be_copied_grown_and_trained_again_after_a_fit(world, sharding):
    def twice(make_trainer, data):
        model = Towers()
        make_trainer().fit(model, data)
        snapshot, trained_copy = copy.deepcopy(model), copy.deepcopy(model)
        model.items.weight = nn.Parameter(torch.cat([model.items.weight.data, torch.ones(4, WIDTH)]))
        make_trainer().fit(model, Loader([users, items + 4, labels] for users, items, labels in data))
        make_trainer().fit(trained_copy, data)
        scores = {"scores": snapshot(*batches()[0][:2]).detach()}
        return [weights(model), weights(snapshot) | scores, weights(trained_copy)]

    def ours():
        return twice(lambda: make_trainer(world, strategy={"sharding": sharding}), share(world))

    for results in ranks.run(ours, world=world):
        for actual, expected in zip(results, twice(stock, Loader(batches())), strict=True):
            assert_same(actual, expected)


@pytest.mark.parametrize("sharer", ["a parameter", "a plain tensor"])
def test_a_table_that_shares_its_memory_goes_on_sharing_it(sharer):
    class Model(Towers):
        def __init__(self):
            super().__init__()
            self.seen.append(torch.randn(ROWS, WIDTH))
            self.items = nn.Embedding.from_pretrained(self.seen[0], freeze=False)
            if sharer == "a parameter":
                self.users = nn.Embedding.from_pretrained(self.seen[0], freeze=False)

    fit_alike(Model)


def test_work_on_the_shards_needs_no_gather_and_a_gather_past_the_limit_is_refused():
    class Model(Penalized):
        def on_train_start(self):
            self.average = copy.deepcopy(self.items).requires_grad_(False)

        def on_train_batch_end(self, *args):
            with torch.no_grad():
                self.average.weight.lerp_(self.items.weight, 0.1)
                self.items.weight[0] = 0
                self.seen.append(self.average(torch.tensor([1, 9])).sum() + self.average.weight.norm(dim=1).max())

    limit = {"max_gather_mb": 100 / 2**20}
    fit_alike(Model, 2, "row_wise", limit)
    with pytest.raises(
        AssertionError, match=r"MemoryError: `linear` would gather 0.0 MiB of table 'items'.*max_gather_mb"
    ):
        fit_alike(Tied, 2, "row_wise", limit)


def test_lookups_clipping_and_tests_for_nan_build_no_dense_gradient():
    class Model(Towers):
        def on_before_optimizer_step(self, optimizer):
            grad = self.items.weight.grad
            assert grad.shape == grad.isnan().shape == (ROWS, WIDTH)
            assert grad.isfinite().all()
            self.seen.append(grad.norm(torch.inf))

    with mock.patch.object(TableGradient, "dense", side_effect=AssertionError):
        fit_alike(Model, gradient_clip_val=0.1)


def test_reading_the_gradient_does_not_change_a_lazy_update():
    class Model(Towers):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.1)

        def forward(self, users, items):
            return self.head(self.users(users) * (items > 5)[:, None] * self.items(items)).squeeze(1)

    plain, reading = Model(), Model()
    reading.on_after_backward = lambda: reading.users.weight.grad.abs()
    for model in (plain, reading):
        make_trainer(strategy={"lazy_updates": True}).fit(model, Loader(batches()))
    assert_same(weights(reading), weights(plain))


def test_one_rank_alone_may_read_copy_or_penalize_a_weight():
    class Model(Towers):
        def loss(self, users, items, labels):
            # On one device, the mean of the two ranks' penalties.
            share = self.trainer.world_size if self.global_rank == 0 else 0
            return super().loss(users, items, labels) + (share * self.items.weight.pow(2).mean() if share else 0)

        def on_before_optimizer_step(self, optimizer):
            if self.global_rank == 0:
                self.seen += [self.items.weight.grad.cpu().abs().sum(1), self.users.weight.detach().clone()]
                self.seen.append(torch.from_numpy(self.items.weight.detach().cpu().numpy().copy()))

    def train(trainer, data):
        model = Model()
        trainer.fit(model, data)
        return weights(model) | dict(enumerate(model.seen))

    actual, _ = ranks.run(lambda: train(make_trainer(2, strategy={"sharding": "row_wise"}), share(2)), time_limit=60)
    assert_same(actual, train(stock(), Loader(batches())))


def test_rows_that_each_rank_writes_are_all_written():
    class Model(Towers):
        def on_train_batch_end(self, outputs, batch, index):
            self.items.weight.data[batch[1]] = F.normalize(self.items.weight.data[batch[1]])

    fit_alike(Model, 2, "row_wise")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda weight, rank: weight.mul_(1 + rank), "changed in different ways"),
        (
            lambda weight, rank: weight.index_fill_(0, torch.tensor([rank]), 0),
            "wrote different values to table 'items'",
        ),
        (lambda weight, rank: weight.numpy().fill(0), "read-only"),
    ],
    ids=["elementwise", "gathered", "through NumPy"],
)
def test_a_write_that_cannot_reach_the_one_table_is_refused(write, message):
    class Model(Towers):
        def on_train_batch_end(self, *args):
            write(self.items.weight.data, self.global_rank)

    def train():
        with pytest.raises((RuntimeError, ValueError), match=message):
            make_trainer(2, strategy={"sharding": "row_wise"}).fit(Model(), share(2))

    ranks.run(train, time_limit=60)


def test_a_tied_table_saves_and_resumes_on_one_rank(tmp_path):
    def save():
        model, trainer = Tied(), make_trainer(2, strategy={"sharding": "table_wise"})
        trainer.fit(model, share(2))
        assert isinstance(model.state_dict()["head.weight"], TableTensor)
        trainer.save_checkpoint(tmp_path / "tied.ckpt")

    ranks.run(save)
    resumed, expected = Tied(), Tied()
    make_trainer(max_epochs=2).fit(resumed, Loader(batches()), ckpt_path=tmp_path / "tied.ckpt")
    stock(max_epochs=2).fit(expected, Loader(batches()))
    assert_same(weights(resumed), weights(expected))
