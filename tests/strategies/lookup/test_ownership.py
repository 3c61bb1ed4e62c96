"""What is kept past a call is a copy, and what is done ahead of a call is invisible when the guess was wrong."""

from unittest import mock

import pytest
import torch
from torch import nn

from lightning_rec.tbe.backends.native import NativeKernel
from tests.support.towers import ROWS, SIZE, WIDTH, Manual, Towers, batches, fit_alike
from tests.support.toy import Loader, Toy, assert_same, fit, make_trainer

both = pytest.mark.parametrize(("world", "sharding"), [(1, "auto"), (2, "row_wise")])


@both
def test_ids_and_weights_may_be_overwritten_between_accumulated_batches(world, sharding):
    class Model(Towers):
        def __init__(self):
            super().__init__()
            self.items, self.scratch = nn.EmbeddingBag(ROWS, WIDTH, mode="sum"), {}

        def forward(self, users, items):
            pairs = torch.stack([users, items], 1)
            ids = self.scratch.setdefault("ids", pairs.clone()).copy_(pairs)
            weights = self.scratch.setdefault("weights", pairs / ROWS).copy_(pairs / ROWS)
            return self.head(self.items(ids, per_sample_weights=weights) + self.users(users)).squeeze(1)

    fit_alike(Model, world, sharding, accumulate_grad_batches=3)


def test_the_gradient_given_to_backward_may_be_overwritten_before_the_step():
    class Model(Manual):
        def find_gradients(self, users, items, labels):
            given = labels[:, None].repeat(1, WIDTH)
            self.items(items).backward(given)
            self.users(users).backward(given.neg_())
            given.zero_()

    fit_alike(Model)


def test_a_gradient_that_a_dense_layer_takes_over_is_clipped_once():
    class Model(Towers):
        def __init__(self):
            super().__init__()
            self.offset = nn.Parameter(torch.zeros(SIZE * WIDTH))

        def forward(self, users, items):
            return self.head(self.offset.view(SIZE, WIDTH) + self.items(items.flip(0))).squeeze(1)

    fit_alike(Model, gradient_clip_val=0.01, accumulate_grad_batches=2)


WRITES = {
    "data": lambda model: model.items.weight.data.mul_(0.9),
    "data of a row": lambda model: model.items.weight[3].data.mul_(0.5),
    "numpy": lambda model: model.items.weight.detach().numpy().__imul__(0.9),
    "an alias from before": lambda model: model.alias.mul_(0.9),
    "a state dict": lambda model: model.load_state_dict({"items.weight": torch.ones(ROWS, WIDTH)}, strict=False),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_call_sees_a_table_that_changed_since_the_call_it_was_joined_with(write):
    class Model(Towers):
        def on_train_start(self):
            self.alias = self.items.weight.data if "alias" in write else None

        def forward(self, users, items):
            queries = self.users(users)
            WRITES[write](self)
            return self.head(queries + self.items(items)).squeeze(1)

    fit_alike(Model)


def test_calls_on_untouched_tables_share_one_kernel_call_after_the_first_step():
    with mock.patch.object(NativeKernel, "forward", autospec=True, side_effect=NativeKernel.forward) as forward:
        model = Towers()
        make_trainer().fit(model, Loader(batches(5)))
    assert forward.call_count == 2 + 4
    assert type(model.items.weight) is nn.Parameter


@both
def test_a_backward_reaches_only_the_tables_in_its_loss_or_its_inputs(world, sharding):
    class Model(Manual):
        def configure_optimizers(self):
            return torch.optim.Adagrad(self.parameters(), lr=0.1, lr_decay=0.5, eps=1e-2)

        def find_gradients(self, users, items, labels):
            queries, keys = self.users(users), self.items(items)
            self.manual_backward(self.head(queries).square().mean(), retain_graph=True)
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.manual_backward(self.head(keys + queries).mean(), inputs=[self.items.weight, *self.head.parameters()])

    fit_alike(Model, world, sharding)


@both
def test_a_gradient_that_is_set_aside_keeps_its_value(world, sharding):
    class Model(Manual):
        def find_gradients(self, users, items, labels):
            self.manual_backward(self.loss(users, items, labels))
            kept, self.items.weight.grad = self.items.weight.grad, None
            self.manual_backward(self.loss(items, users, -labels))
            self.items.weight.grad = kept

    fit_alike(Model, world, sharding)


@pytest.mark.parametrize(("table", "option", "value"), [("users", "padding_idx", -2), ("items", "mode", "mean")])
@both
def test_an_option_that_is_set_mid_run_takes_effect(world, sharding, table, option, value):
    class Model(Towers):
        def __init__(self):
            super().__init__()
            self.items = nn.EmbeddingBag(ROWS, WIDTH, mode="sum")

        def forward(self, users, items):
            return super().forward(users, torch.stack([users, items], 1))

        def on_train_batch_start(self, batch, index):
            if index == 3:
                setattr(getattr(self, table), option, value)

    fit_alike(Model, world, sharding)


def test_a_hook_on_a_table_of_a_collection_runs():
    def make_model():
        model = Toy()
        model.bags.embedding_bags["mean"].register_forward_hook(lambda module, args, output: output * 3)
        return model

    assert_same(fit(make_model), fit(make_model, strategy="auto"))
