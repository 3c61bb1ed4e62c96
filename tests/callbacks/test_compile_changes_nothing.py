"""Whatever a step does around its lookups, its logs and its random numbers, it does the same when compiled."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

from lightning_rec.callbacks import CompileModel
from tests.callbacks.models import Counting, Plain, over_all, plain_batches
from tests.support import ranks
from tests.support.toy import assert_same, fit, make_trainer, weights

LATE = 1
"""The batch from which a step behaves differently."""


class Changing(Plain):
    """Runs ``action`` before it looks up ``item``."""

    late = False

    def __init__(self, action):
        super().__init__(over_all(torch.optim.SGD, lr=0.1))
        self.action = action

    def on_train_batch_start(self, batch, batch_idx):
        self.late, self.batches = batch_idx >= LATE, batch_idx

    def embed(self, batch):
        ids = batch["ids"]
        # The pipeline joins this lookup with the next.
        user = self.user(batch["offsets"])
        chosen = self.action(self, ids) if self.late else None
        rows = self.item(ids[:, 1] if chosen is None else chosen)
        rows *= 2
        return torch.cat([user, rows, user], dim=1)


def other_column(model, ids):
    return ids[:, 0].to(model.item.weight.device)


def in_place(model, ids):
    ids.floor_divide_(2)


def through_data(model, ids):
    ids.data.floor_divide_(2)


def through_numpy(model, ids):
    ids.numpy()[:, 1] = 7


def outside_the_graph(model, ids):
    torch.compiler.disable(lambda: ids.numpy().fill(7))()


def assigned(model, ids):
    ids.data = ids // 2


def frozen(model, ids):
    model.item.weight.requires_grad_(model.batches < LATE + 1)


def clamped(model, ids):
    with torch.no_grad():
        model.item.weight.clamp_(-0.5, 0.5)


def evaluated(model, ids):
    with torch.no_grad():
        return (model.user(ids[:, 1]).sum(1) > 0).long()


ACTIONS = [other_column, in_place, through_data, through_numpy, outside_the_graph, assigned, frozen, clamped, evaluated]


@pytest.mark.parametrize("action", ACTIONS, ids=lambda action: action.__name__)
def test_a_lookup_sees_what_the_step_did_before_it(action):
    train = partial(fit, partial(Changing, action), batches=plain_batches, max_steps=LATE + 1 + (action is frozen))
    assert_same(train(callbacks=[CompileModel("eager", compile_on_step=LATE)]), train(strategy="auto"))


def test_a_lookup_that_the_step_leaves_out_is_not_made():
    class Optional(Changing):
        def embed(self, batch):
            return self.user(batch["ids"][:, 0]).repeat(1, 3) if self.late else super().embed(batch)

    train = partial(fit, partial(Optional, None), batches=plain_batches, max_steps=3)
    backend = Counting()
    assert_same(train(callbacks=[CompileModel(backend, fullgraph=True, compile_on_step=0)]), train())
    assert (len(backend.graphs), backend.runs) == (2, 3)


def test_a_bad_id_in_a_hoisted_lookup_gets_the_strategys_error():
    with pytest.raises(IndexError, match="has 30 rows"):
        fit(partial(Plain, rows=30), batches=plain_batches, callbacks=[CompileModel("eager", compile_on_step=0)])


def test_a_subclass_of_a_table_runs_where_the_step_calls_it():
    class Noisy(nn.Embedding):
        def forward(self, ids, scale):
            return super().forward(ids) * torch.rand(1) * scale

    class Model(Plain):
        def __init__(self):
            super().__init__()
            self.item = Noisy(50, 12)

        def embed(self, batch):
            return torch.rand(12) + self.item(batch["ids"][:, 0], 2.0)

    train = partial(fit, Model, batches=plain_batches, max_steps=3)
    assert_same(train(callbacks=[CompileModel("eager", fullgraph=True, compile_on_step=1)]), train())


def test_lookups_are_hoisted_from_each_piece_that_ddp_cuts_a_graph_into():
    class Towers(Plain):
        def __init__(self):
            super().__init__(over_all(torch.optim.SGD, lr=1e-3))
            self.mlp = nn.ModuleList(nn.Linear(4, 2**16) for _ in range(2))

        def training_step(self, batch, batch_idx):
            towers = zip(self.mlp, (self.user, self.item), strict=True)
            return sum(layer(table(batch["ids"][:, 0])).square().mean() for layer, table in towers)

    strategy = {"sharding": "row_wise", "bucket_cap_mb": 1}
    train = partial(fit, Towers, 2, batches=plain_batches, strategy=strategy, max_steps=3)

    def both():
        torch.compiler.reset()
        pieces = []

        def backend(graph, example_inputs):
            pieces.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

        assert_same(train(callbacks=[CompileModel(backend, fullgraph=True, compile_on_step=1)]), train())
        return len(pieces)

    assert min(ranks.run(both)) > 1


class Logging(Plain):
    def __init__(self):
        super().__init__()
        self.mean, self.logged = torchmetrics.MeanMetric(), []

    def training_step(self, batch, batch_idx):
        rows = self.embed(batch)
        loss = self.mlp(rows).square().mean()
        values = {"first": loss, "root of zero": (rows - rows.detach()).square().sum().sqrt()}
        self.log_dict(values)
        self.log(name="second", value=loss)
        values["first"] = loss * 3
        loss += self.mlp[0].weight.square().sum()
        self.mean(rows.mean().detach())
        self.log("mean", self.mean)
        self.mean(loss.detach())
        return loss

    def on_train_batch_end(self, *args):
        self.logged.append([float(value) for _, value in sorted(self.trainer.callback_metrics.items())])


class Drawing(Plain):
    def __init__(self):
        super().__init__()
        random.seed(0)
        np.random.seed(0)
        self.generators = random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0)
        self.logged = []

    def training_step(self, batch, batch_idx):
        python, numpy, own = self.generators
        negatives = torch.from_numpy(np.random.randint(0, 50, 6) + numpy.integers(1, size=6))
        noise = torch.rand(1, generator=own) + random.random() + python.random() + sum(random.sample(range(9), 2))
        return (self.item(negatives) + noise + torch.rand(1)).square().mean()

    def on_train_batch_end(self, *args):
        self.logged.append([random.random(), np.random.rand(), self.generators[0].random(), float(torch.rand(1))])


class Scheduling(Plain):
    def __init__(self):
        super().__init__()
        self.logged = []

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def training_step(self, batch, batch_idx):
        self.optimizers().param_groups[0]["lr"] += 0.01
        self.lr_schedulers().step()
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, *args):
        group = self.trainer.optimizers[0].param_groups[0]
        self.logged.append([group["lr"], group["capturable"]])


@pytest.mark.parametrize("model_type", [Logging, Drawing, Scheduling])
def test_logs_random_numbers_and_rates_are_those_of_the_eager_run(model_type):
    def train(*callbacks):
        model = model_type()
        make_trainer(callbacks=list(callbacks), max_steps=4).fit(model, plain_batches(0))
        return weights(model) | {"logged": torch.tensor(model.logged)}

    assert_same(train(CompileModel("aot_eager", compile_on_step=1)), train())
