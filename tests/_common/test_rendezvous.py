"""Ranks that do different things get DDP's result, or all end within seconds with an error that says what differed."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_rec.strategies.failures import deadlock
from tests.support import ranks
from tests.support.towers import ROWS, Manual, Towers, batches, share, stock
from tests.support.toy import Loader, assert_same, make_trainer, weights

READS = {
    "a lookup": lambda model: model.items(torch.arange(ROWS)),
    "a gradient's norm": lambda model: model.items.weight.grad.norm(),
    "its largest element": lambda model: model.items.weight.grad.norm(torch.inf),
}


@pytest.mark.parametrize(
    ("read", "hook"),
    [
        *(("a lookup", hook) for hook in ("on_train_batch_start", "on_train_epoch_end", "on_train_end")),
        *((read, hook) for read in READS for hook in ("on_before_optimizer_step", "on_train_batch_end")),
    ],
)
def test_one_rank_alone_may_read_a_table(read, hook):
    def observe(self, *args):
        if self.global_rank == 0:
            with torch.no_grad():
                self.seen.append(READS[read](self))
        self.trainer.strategy.barrier() if hook == "on_train_epoch_end" else None

    def train(trainer, data):
        model = type("Model", (Towers,), {hook: observe})()
        trainer.fit(model, data)
        return weights(model) | dict(enumerate(model.seen))

    actual, _ = ranks.run(lambda: train(make_trainer(2, strategy={"sharding": "row_wise"}), share(2)), time_limit=60)
    assert_same(actual, train(stock(), Loader(batches())))


def test_one_rank_may_catch_its_own_bad_lookup():
    class Model(Towers):
        def on_train_batch_start(self, batch, index):
            if self.global_rank == 1:
                with pytest.raises(IndexError, match="has id 12"):
                    self.items(torch.tensor([ROWS]))

    def train():
        model = Model()
        make_trainer(2, strategy={"sharding": "row_wise"}).fit(model, share(2))
        return weights(model)

    expected = Towers()
    stock().fit(expected, Loader(batches()))
    assert_same(ranks.run(train, time_limit=60)[0], weights(expected))


def on_rank_one(hook, action):
    def act(self, *args):
        if self.global_rank == 1 and self.global_step == 3:
            action(self)

    return type("Model", (Towers,), {hook: act})


class TwoBackwards(Manual):
    def find_gradients(self, *batch):
        for _ in range(1 + (self.global_rank == 1 and self.global_step == 3)):
            self.manual_backward(self.loss(*batch))


DIFFERENCES = {
    "should_stop": (
        on_rank_one("on_train_batch_end", lambda model: setattr(model.trainer, "should_stop", True)),
        "rank 0 is at the start of a training step, but rank 1 is at",
    ),
    "a synced log": (
        on_rank_one("on_train_batch_end", lambda model: model.log("loss", 1.0, sync_dist=True, prog_bar=True)),
        r"rank 1 is at a reduction, such as that of self.log\(sync_dist=True\)",
    ),
    "a backward": (TwoBackwards, "rank 0 is at the optimizer step of 'users', but rank 1 is at the start of backward"),
    "a dropped gradient": (
        on_rank_one("on_before_optimizer_step", lambda model: model.items.zero_grad()),
        "rank 1 dropped the gradient of table 'items', and rank 0 kept it",
    ),
    "a checkpoint": (
        on_rank_one("on_train_batch_end", lambda model: model.trainer.save_checkpoint("never.ckpt")),
        "rank 1 is at the saving of a checkpoint",
    ),
    "an exception": (on_rank_one("on_train_batch_start", lambda model: {}["key"]), "'key'"),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_difference_that_ddp_does_not_allow_is_raised_on_every_rank(difference):
    make_model, message = DIFFERENCES[difference]

    def train():
        with pytest.raises((RuntimeError, KeyError), match=message):
            make_trainer(2, strategy={"sharding": "row_wise"}).fit(make_model(), share(2))

    ranks.run(train, time_limit=60)


class Sided(Towers):
    def __init__(self):
        super().__init__()
        self.side = nn.Linear(1, 1)

    def loss(self, users, items, labels):
        uses_it = self.global_rank == 1 or self.global_step < 3
        return super().loss(users, items, labels) + (self.side(labels[:, None]).mean() if uses_it else 0)


@pytest.mark.parametrize(
    ("make_model", "advice"),
    [
        (
            on_rank_one("on_train_batch_end", lambda model: dist.barrier()),
            "rank 1 is at a collective under .*:\\d+",
        ),
        (Sided, "set find_unused_parameters=True"),
    ],
    ids=["the user's collective", "DDP's all-reduce"],
)
def test_a_rank_that_is_blocked_in_another_collective_is_found(make_model, advice):
    def train():
        deadlock._TO_BE_SURE = 1.0
        with pytest.raises(RuntimeError, match=advice):
            make_trainer(2, strategy={"sharding": "row_wise"}).fit(make_model(), share(2))
        raise SystemExit("found")

    found, blocked = ranks.outcomes(train, time_limit=60)
    assert found.message == "found"
    assert isinstance(blocked, ranks.Failure)


def test_a_read_after_the_run_does_not_wait_for_a_rank_that_is_in_a_barrier():
    def read():
        model = Towers()
        make_trainer(2, strategy={"sharding": "row_wise"}).fit(model, share(2))
        return dist.barrier() if model.global_rank else model.items(torch.arange(ROWS))

    reader, _ = ranks.outcomes(read, time_limit=60)
    assert "rank 0 is at a lookup in 'items', but rank 1 is at a collective" in reader.message
