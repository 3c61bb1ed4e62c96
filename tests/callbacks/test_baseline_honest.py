"""BaselineComparison passes honest runs, and leaves them exactly as they are."""

import os
import random
import threading
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import SGD, Adagrad, Adam, Adamax, AdamW, RMSprop, SparseAdam

from lightning_rec.callbacks import BaselineComparison, CompileModel
from lightning_rec.optim import RowWiseAdagrad, SplitOptimizer
from tests.callbacks.models import MODELS, Plain, over_all, plain_batches, scheduled, toy_batches
from tests.support import ranks
from tests.support.toy import Loader, Toy, assert_same, fit, make_trainer, weights

# isort: split
from torchrec import DataType

MIXED = {"shared": "row_wise", "mean": "column_wise", "again": "data_parallel", "history": "table_wise"}
OPTIMIZERS = {
    "nesterov": scheduled(over_all(SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1)),
    "dampened": over_all(SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "adagrad": over_all(Adagrad, lr=0.1, lr_decay=0.1, weight_decay=0.1, initial_accumulator_value=0.1),
    "adam": over_all(Adam, lr=0.01, eps=1e-3, weight_decay=0.1),
    "adamw": scheduled(over_all(AdamW, weight_decay=0.5)),
    "split": scheduled(lambda model: SplitOptimizer(model, RowWiseAdagrad, Adam)),
    "no fused form": over_all(Adamax),
}


def check(make_model, batches, world=1, comparison=None, steps=3, plugin=lambda: None, **options):
    """Fit with and without the callback, which raises on a mismatch. Returns the last step's checks."""
    directory = os.getcwd()

    def both():
        callback = BaselineComparison(steps, **comparison or {})
        # One step more shows that the run goes on as it would have.
        train = partial(
            fit, make_model, world, batches=batches, default_root_dir=directory, max_steps=steps + 1, **options
        )
        assert_same(train(callbacks=[callback], plugins=plugin()), train(plugins=plugin()), tolerance=0)
        return callback.report

    report = ranks.run(both, world=world)[0]
    assert report["passed"]
    assert len(report["steps"]) == steps
    return {entry["tensor"]: entry for entry in report["steps"][-1]["checks"]}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("strategy", ["rec_sharded", "auto"])
def test_every_optimizer_passes_with_only_rows_of_the_tables(strategy, optimizer):
    checks = check(
        partial(Plain, OPTIMIZERS[optimizer], 0.3), plain_batches, 1, {"max_table_copy_mb": 0}, strategy=strategy
    )
    assert ("rows of 'history.weight'" in checks) == (optimizer != "no fused form")
    assert {"loss", "output of 'history'", "output of 'mlp'", "'mlp.0.weight'"} <= set(checks)


@pytest.mark.parametrize("optimizer", ["nesterov", "adam", "adamw"])
def test_lazy_tables_pass_beside_exact_ones(optimizer):
    check(partial(Plain, OPTIMIZERS[optimizer]), plain_batches, strategy={"lazy_updates": ["item", "history"]})


@pytest.mark.parametrize("optimizer", [over_all(Adam, amsgrad=True), over_all(RMSprop, momentum=0.5)])
def test_amsgrad_and_rmsprop_pass_on_fused_tables(optimizer):
    assert "idle rows of 'item.weight'" in check(partial(Plain, optimizer), plain_batches)


def test_rows_that_have_come_to_rest_pass():
    def batches(rank):
        first, *_, last = plain_batches(rank)
        return Loader([first, *[last] * 40, first, last])

    def model():
        made = Plain(over_all(Adam, lr=0.01, betas=(0.5, 0.9)))
        # Where rounding hides no move, however small.
        made.item.weight.data.zero_()
        return made

    comparison = BaselineComparison(1, steps_after_compile=4)
    fit(model, batches=batches, callbacks=[CompileModel("eager", compile_on_step=39), comparison])
    assert [step["step"] for step in comparison.report["steps"]] == [0, 39, 40, 41, 42]


@pytest.mark.parametrize("strategy", ["rec_sharded", "auto"])
@pytest.mark.parametrize("megabytes", [0, 64])
def test_sparse_gradients_pass(strategy, megabytes):
    model = partial(Plain, lambda model: SplitOptimizer(model, SparseAdam, Adam), sparse=True)
    check(model, plain_batches, 1, {"max_table_copy_mb": megabytes}, strategy=strategy)


@pytest.mark.parametrize(
    "strategy", [{}, {"use_experimental_tbe": False}, {"exclude": ["mean", "tiny"]}, "auto"], ids=str
)
def test_collections_pass(strategy):
    assert {"output of 'bags'", "output of forward"} <= set(check(Toy, toy_batches, strategy=strategy))


@pytest.mark.parametrize(
    ("model", "strategy"),
    [("collections", {"sharding": MIXED}), ("plain", {"sharding": "row_wise", "pipeline": False}), ("plain", "ddp")],
    ids=["collections", "plain", "ddp"],
)
def test_two_ranks_pass_with_accumulation_and_clipping(model, strategy):
    model_type, batches = MODELS[model]
    make_model = partial(model_type, OPTIMIZERS["adamw"], **({"dropout": 0.3} if model == "plain" else {}))
    options = {"strategy": strategy, "accumulate_grad_batches": 3, "gradient_clip_val": 0.1}
    check(make_model, batches, 2, {"max_table_copy_mb": 0}, steps=3, **options)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 4e-2), ("bf16-true", 4e-2), ("64-true", 1e-9)])
def test_tolerances_follow_the_precision(precision, tolerance):
    assert check(Plain, plain_batches, precision=precision)["loss"]["tolerance"] == tolerance


def test_half_precision_tables_pass_at_the_tolerance_of_fp32():
    assert check(partial(Toy, data_type=DataType.BF16), toy_batches)["loss"]["tolerance"] == 1e-4


def test_a_loss_scaler_passes_through_its_overflows():
    scalers = []

    def plugin():
        scalers.append(torch.amp.GradScaler("cpu", init_scale=2.0**19))
        return MixedPrecision("16-mixed", "cpu", scalers[-1])

    check(Plain, plain_batches, plugin=plugin, steps=8, gradient_clip_val=0.1)
    assert 2.0**12 < scalers[0].get_scale() < 2.0**19


class Busy(Plain):
    """Draws from every generator, keeps state of all kinds, changes its batch, and edits its gradients."""

    def __init__(self):
        super().__init__(over_all(Adam), dropout=0.3)
        random.seed(0)
        np.random.seed(0)
        self.mlp.insert(1, nn.BatchNorm1d(8))
        self.item.weight.requires_grad_(False)
        self.unused = nn.Embedding(5, 2)
        self.own_generator, self.metric, self.seen = np.random.default_rng(0), torchmetrics.MeanMetric(), []

    def on_train_batch_start(self, batch, batch_idx):
        self.temperature = 1 + batch_idx

    def training_step(self, batch, batch_idx):
        batch["labels"].add_(random.random() + np.random.rand() + self.own_generator.random())
        self.last_loss = super().training_step(batch, batch_idx) / self.temperature
        self.seen.append(batch["ids"].tolist())
        self.metric(self.last_loss.detach())
        self.log("mean", self.metric, on_epoch=True, batch_size=1)
        self.logger.log_metrics({"direct": batch_idx})
        return {"loss": self.last_loss, "scores": self.last_loss.detach() * torch.ones(3)}

    def validation_step(self, batch, batch_idx):
        self.log("validation", self.embed(batch).sum(), batch_size=1)

    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_value_(self.parameters(), 0.01)

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.param_groups[0]["lr"] = 0.002 * self.global_step
        optimizer.step(closure=optimizer_closure)
        self.mlp[0].weight.detach().clamp_(-0.2, 0.2)


class Listening(L.pytorch.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.heard = []

    def log_metrics(self, metrics, step=None):
        self.heard.append((step, dict(metrics)))


@pytest.mark.parametrize("strategy", ["rec_sharded", "auto"])
def test_random_numbers_logs_metrics_and_data_order_are_undisturbed(strategy):
    def train(*callbacks):
        model, logger = Busy(), Listening()
        options = {"logger": logger, "log_every_n_steps": 1, "val_check_interval": 3, "max_epochs": 2}
        trainer = make_trainer(strategy=strategy, callbacks=list(callbacks), **options)
        loader = torch.utils.data.DataLoader(plain_batches(0).batches, batch_size=None, shuffle=True)
        trainer.fit(model, loader, plain_batches(1, steps=2))
        ours = [entry for entry in logger.heard if "baseline/loss" in entry[1]]
        draws = random.random(), np.random.rand(), torch.rand(1).item()
        return (weights(model), ([entry for entry in logger.heard if entry not in ours], model.seen, draws), ours)

    with_callback, without = train(BaselineComparison(steps=11)), train()
    assert_same(with_callback[0], without[0], tolerance=0)
    assert with_callback[1] == without[1]
    assert [(step, metrics["baseline/passed"]) for step, metrics in with_callback[2]] == [(s, 1) for s in range(11)]


GLOBAL_GENERATORS = {}


def draw_from_globals():
    python, numpy, legacy, own = GLOBAL_GENERATORS["all"]
    return python.random() + numpy.random() + legacy.rand() + float(torch.rand(1, generator=own))


class Sampler(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.generator, self.drawn, self.lock = np.random.default_rng(0), [], threading.Lock()

    def train_dataloader(self):
        return plain_batches(0)

    def negatives(self):
        with self.lock:
            self.drawn.append(self.generator.integers(50, size=6).tolist())
        return torch.tensor(self.drawn[-1])


class Counter(L.Callback):
    def __init__(self):
        self.count, self.total = 0, torch.zeros(())

    def on_before_backward(self, trainer, module, loss):
        loss.register_hook(lambda grad: grad * self.count)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch["labels"].mul_(2)


class Reaching(Plain):
    """Changes, from its step and its hooks, all that it can reach through the Trainer and through globals."""

    def configure_optimizers(self):
        generators = random.Random(0), np.random.default_rng(0), np.random.RandomState(0), torch.Generator()
        GLOBAL_GENERATORS["all"] = generators
        self.own_optimizer = SGD(self.parameters(), lr=0.01)
        self.own_scheduler = torch.optim.lr_scheduler.ExponentialLR(self.own_optimizer, 0.9)
        return [self.own_optimizer], [self.own_scheduler]

    def training_step(self, batch, batch_idx):
        counter = self.trainer.callbacks[0]
        counter.count += 1
        counter.total += draw_from_globals()
        self.lr_schedulers().step()
        self.optimizers().param_groups[0]["lr"] *= 1.1
        self.own_optimizer.param_groups[0]["lr"] *= 1.1
        self.trainer.callback_metrics["calls"] = self.trainer.callback_metrics.get("calls", torch.zeros(())) + 1
        self.trainer.fit_loop.max_epochs += 1
        negatives = self.item(self.trainer.datamodule.negatives()).square().mean()
        return super().training_step(batch, batch_idx) + negatives * counter.total * self.trainer.global_step

    def on_before_optimizer_step(self, optimizer):
        self.own_scheduler.step()


@pytest.mark.parametrize("strategy", ["rec_sharded", "auto"])
def test_what_the_step_reaches_through_the_trainer_or_globals_is_undisturbed(strategy):
    def train(*callbacks):
        model, data, counter = Reaching(), Sampler(), Counter()
        trainer = make_trainer(strategy=strategy, callbacks=[counter, *callbacks], max_steps=3)
        trainer.fit(model, data)
        seen = [data.drawn, counter.count, counter.total, trainer.callback_metrics["calls"], trainer.max_epochs]
        return weights(model), [*seen, model.own_scheduler.state_dict(), draw_from_globals()]

    with_callback, without = train(comparison := BaselineComparison()), train()
    assert_same(with_callback[0], without[0], tolerance=0)
    assert with_callback[1] == without[1]
    assert (comparison.report["passed"], len(comparison.report["steps"])) == (True, 3)


def test_lazy_layers_are_compared_from_the_step_that_makes_them():
    class Lazy(Plain):
        def __init__(self):
            super().__init__(over_all(Adam))
            self.mlp = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(1))
            self.scale = nn.Parameter(torch.tensor(1.0))

        def embed(self, batch):
            return super().embed(batch) * self.scale

    checks = check(Lazy, plain_batches, steps=1)
    assert {"'mlp.1.weight'", "buffer 'mlp.0.running_mean'", "'exp_avg' of 'scale'"} <= set(checks)


def test_a_table_that_the_step_clamps_and_freezes_passes():
    class Editing(Plain):
        def embed(self, batch):
            self.item.weight.requires_grad_(self.global_step != 1)
            self.user.weight.data.mul_(0.9)
            return super().embed(batch)

    check(Editing, plain_batches, steps=3, strategy={"pipeline": False})


class Tied(Plain):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + (self.user(batch["ids"]) @ self.item.weight.T).square().mean()


def test_a_table_that_is_read_directly_passes_if_it_can_be_copied():
    assert "'item.weight'" in check(Tied, plain_batches, strategy="auto")
    assert "'item.weight'" in check(Tied, plain_batches, 1, {"max_table_copy_mb": 0}, strategy={"exclude": ["item"]})
    with pytest.raises(RuntimeError, match=r"table 'item' directly.*max_table_copy_mb"):
        check(Tied, plain_batches, 1, {"max_table_copy_mb": 0}, strategy="auto")


@pytest.mark.parametrize("world", [1, 2])
def test_a_fused_table_that_is_read_directly_or_hooked_passes(world):
    def hooked():
        model = Tied()
        model.user.weight.register_hook(lambda grad: grad * 2)
        return model

    check(hooked, plain_batches, world, strategy={"sharding": "row_wise"}, steps=2)


def test_ranks_that_look_up_different_tables_pass():
    class Branching(Plain):
        def embed(self, batch):
            ids = batch["ids"]
            rows = self.user(ids[:, 0]) + self.item(ids[:, 1] // 2) if self.global_rank else self.item(ids[:, 0] // 2)
            return rows.repeat(1, 3)

    check(Branching, plain_batches, 2, strategy={"sharding": "row_wise", "find_unused_parameters": True}, steps=2)


def test_empty_bags_and_skipped_steps_pass():
    class Skipping(Plain):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 2 else super().training_step(batch, batch_idx)

    def batches(rank):
        loader = plain_batches(rank)
        loader.batches[1].update(history=torch.empty(0, dtype=torch.int64), offsets=torch.zeros(6, dtype=torch.int64))
        return Loader(loader)

    check(partial(Skipping, over_all(Adam)), batches, steps=4)


def test_a_model_that_the_user_compiled_passes():
    class Unlogged(Plain):
        """Dynamo takes seconds over ``self.log``."""

        def training_step(self, batch, batch_idx):
            return self.mlp(self.item(batch["ids"][:, 0]).repeat(1, 3)).square().mean()

    callback = BaselineComparison(2)
    trainer = make_trainer(strategy="auto", callbacks=[callback], max_steps=2)
    trainer.fit(torch.compile(Unlogged(), backend="eager"), plain_batches(0))
    assert [step["loss"] for step in callback.report["steps"]] == pytest.approx(
        [step["baseline_loss"] for step in callback.report["steps"]]
    )
