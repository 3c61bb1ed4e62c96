"""Adam, momentum and weight decay reach the rows that a batch leaves out, as they do under the auto strategy."""

import copy
import io
import logging
import time
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import OneCycleLR

from lightning_rec.optim import SplitOptimizer
from lightning_rec.strategies.checkpoints.manifest import KEY
from lightning_rec.tbe.backends.native import NativeKernel
from tests.support import ranks
from tests.support.toy import Loader, assert_same, make_trainer, this_rank, weights, whole

ROWS = 300
ADAM = partial(Adam, lr=0.01)
SHORT_MEMORY = partial(Adam, lr=0.01, betas=(0.5, 0.99))
"""Its rows come to rest after 32 steps."""


class Factors(L.LightningModule):
    def __init__(self, optimizer, scheduler=None, **options):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items = nn.Embedding(ROWS, 4, padding_idx=1, **options), nn.Embedding(ROWS, 4, **options)
        self.optimizer, self.scheduler = optimizer, scheduler

    def training_step(self, batch, batch_idx):
        users, items, labels = batch
        return nn.functional.mse_loss((self.users(users) * self.items(items)).sum(1), labels)

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        return [optimizer], [{"scheduler": self.scheduler(optimizer), "interval": "step"}] if self.scheduler else []


def batches(steps, world=1, first=0):
    """Two samples a step, and more often low ids. So the last rows idle for hundreds of steps, and so does a shard."""
    generator = torch.Generator().manual_seed(1)
    ids = (torch.rand(1000, 2, 2, generator=generator) ** 2 * ROWS).long()
    labels, own = torch.rand(1000, 2, generator=generator), slice(this_rank() if world > 1 else 0, None, world)
    return Loader((*ids[step, :, own], labels[step, own]) for step in range(first, first + steps))


def train(make_model, steps, world=1, first=0, resume=None, save=None, **options):
    """The weights, and the optimizer's state as it is saved."""
    model, trainer = make_model(), make_trainer(world, max_epochs=2 if resume else 1, **options)
    trainer.fit(model, batches(steps, world, first), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    state = trainer.strategy.optimizer_state(trainer.optimizers[0])["state"]
    arrays = {(key, name): v for key, own in state.items() for name, v in sorted(own.items()) if name != "step"}
    return weights(model), {name: whole(value) for name, value in arrays.items()}


def assert_equal_runs(actual, expected):
    assert_same(actual[0], expected[0])
    assert list(actual[1]) == list(expected[1])
    for name, state in expected[1].items():
        # Row by row, since an idle row's state is tiny beside a busy one's.
        sizes = state.abs().amax(1, keepdim=True) + 1e-30
        assert ((actual[1][name] - state).abs() / sizes).max() < 1e-3, name


def test_a_thousand_steps_of_adam_equal_the_auto_strategy_across_resumes_on_other_numbers_of_ranks(tmp_path):
    make_model, first, second = partial(Factors, ADAM), tmp_path / "first.ckpt", tmp_path / "second.ckpt"
    expected = train(make_model, 1000, strategy="auto")
    train(make_model, 450, save=first)
    strategy = {"sharding": {"users": "row_wise", "items": "column_wise"}}
    ranks.run(train, make_model, 200, 2, 450, first, second, strategy=strategy)
    model, trainer = make_model(), make_trainer(max_epochs=3)
    trainer.fit(model, batches(350, first=650), ckpt_path=second)
    state = trainer.optimizers[0].state_dict()["state"]
    assert_equal_runs((weights(model), {(key, name): state[key][name] for key, name in expected[1]}), expected)


@pytest.mark.parametrize("kind", ["table_wise", "row_wise", "data_parallel"])
def test_shards_that_get_no_id_are_swept_with_accumulation_clipping_and_a_schedule(kind):
    scheduler = partial(OneCycleLR, max_lr=0.02, total_steps=46, base_momentum=0.3, max_momentum=0.5)
    make_model = partial(Factors, partial(AdamW, weight_decay=0.1), scheduler)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    expected = train(make_model, 90, strategy="auto", **options)
    for actual in ranks.run(train, make_model, 90, 2, strategy={"sharding": kind}, **options):
        assert_equal_runs(actual, expected)


def test_frozen_tables_skipped_steps_and_zeroed_gradients_mean_what_they_mean_in_torch():
    class Uneven(Factors):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.users.requires_grad_(not 40 <= batch_idx < 50)
            self.zero_grad(set_to_none=batch_idx % 7 != 3)
            if batch_idx % 5:
                self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    make_model = partial(Uneven, SHORT_MEMORY)
    assert_equal_runs(train(make_model, 90), train(make_model, 90, strategy="auto"))


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


READERS = {
    "item": lambda optimizer, weight: optimizer.state[weight],
    "dict": lambda optimizer, weight: {**optimizer.state[weight]},
    "items": lambda optimizer, weight: dict(optimizer.state[weight].items()),
    "copy": lambda optimizer, weight: copy.deepcopy(optimizer.state[weight]),
    "pickle": lambda optimizer, weight: saved_and_loaded(optimizer.state[weight]),
    "state_dict": lambda optimizer, weight: torch.utils._pytree.tree_map(copy.copy, optimizer.state_dict())["state"][0],
}


def test_the_state_is_up_to_date_however_it_is_read_and_may_be_written_or_loaded():
    class Reading(Factors):
        def configure_optimizers(self):
            self.seen = {}
            return SplitOptimizer(self, SHORT_MEMORY, SGD)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            optimizer, weight = self.trainer.optimizers[0], self.users.weight
            for name, read in list(READERS.items())[batch_idx - 50 :][: batch_idx >= 50]:
                self.seen[name] = read(optimizer, weight)["exp_avg_sq"].clone()
            if batch_idx == 60:
                optimizer.state[weight]["exp_avg"].add_(optimizer.state[weight]["exp_avg_sq"].sqrt())
            elif batch_idx == 65:
                optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
            elif batch_idx == 70:
                del optimizer.state[weight]

    actual, expected = Reading(None), Reading(None)
    assert_equal_runs(train(lambda: actual, 80), train(lambda: expected, 80, strategy="auto"))
    assert list(actual.seen) == list(READERS)
    torch.testing.assert_close(actual.seen, expected.seen, rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_decay_far_below_a_half_tables_resolution_adds_up_in_rows_that_are_never_looked_up(dtype):
    model = Factors(partial(AdamW, lr=1e-3, weight_decay=0.1), dtype=dtype)
    unused = torch.ones(ROWS, dtype=torch.bool).index_fill(0, torch.cat([batch[1] for batch in batches(60)]), False)
    model.items.weight.detach().fill_(1.5)
    shrunk = train(lambda: model, 60)[0]["items.weight"][unused].float()
    assert 1.5 - shrunk.mean().item() == pytest.approx(1.5 * (1 - 0.9999**60), rel=0.15)


@pytest.mark.parametrize("recorded", [True, False], ids=["with a record", "from before there was a choice"])
def test_a_lazy_checkpoint_resumes_lazily_and_says_so(tmp_path, recorded):
    make_model, path, lazy = partial(Factors, ADAM), tmp_path / "lazy.ckpt", {"lazy_updates": True}
    train(make_model, 10, save=path, strategy=lazy)
    checkpoint = torch.load(path)
    assert checkpoint[KEY]["rules"] == {"users.weight": "lazy", "items.weight": "lazy"}
    if not recorded:
        del checkpoint[KEY]["rules"]
        torch.save(checkpoint, path)
    model, trainer = make_model(), make_trainer(max_epochs=2)
    with pytest.warns(UserWarning, match="lazy updates of 'users', 'items', so this run goes on lazily"):
        trainer.fit(model, batches(10, first=10), ckpt_path=path)
    assert_same(weights(model), train(make_model, 20, strategy=lazy)[0], tolerance=0)
    model.predict_step = lambda batch: model.items(batch[1])
    trainer.predict(model, batches(1))
    trainer.save_checkpoint(tmp_path / "next.ckpt")
    assert torch.load(tmp_path / "next.ckpt")[KEY]["rules"]["items.weight"] == "lazy"


def test_a_checkpoint_of_the_auto_strategy_resumes_exactly(tmp_path):
    make_model = partial(Factors, ADAM)
    train(make_model, 10, save=tmp_path / "auto.ckpt", strategy="auto")
    actual = train(make_model, 10, first=10, resume=tmp_path / "auto.ckpt")
    assert_equal_runs(actual, train(make_model, 20, strategy="auto"))


@pytest.mark.parametrize(("sweep", "rest", "notices"), [(3.0, 1.0, 1), (1.0, 3.0, 0)])
def test_sweeps_that_take_most_of_a_step_are_pointed_out_once(caplog, monkeypatch, sweep, rest, notices):
    clock = [0.0]

    def spend(seconds):
        clock[0] += seconds

    class Timed(Factors):
        def on_train_batch_start(self, batch, batch_idx):
            spend(rest)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(NativeKernel, "sweep", lambda *_: spend(sweep))
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        train(partial(Timed, ADAM), 35)
    assert caplog.text.count("Sweeps take") == caplog.text.count("Sweeps take 75% of a step") == notices
    assert caplog.text.count("lazy_updates=['users']") == notices


def test_an_exact_step_allocates_nothing_of_the_tables_size():
    class Large(Factors):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 0:
                self.profile = torch.profiler.profile(profile_memory=True).__enter__()

        def on_train_end(self):
            self.profile.__exit__(None, None, None)

    model = Large(AdamW)
    model.items = nn.Embedding(500_000, 4)
    make_trainer().fit(model, batches(3))
    assert 0 < max(event.cpu_memory_usage for event in model.profile.events()) < 500_000


def test_manual_optimization_may_be_compiled():
    class Manual(Factors):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()
            self.optimizers().zero_grad()

    model = Manual(ADAM)
    make_trainer().fit(torch.compile(model, backend="eager"), batches(3))
    torch.compiler.reset()
    assert_same(weights(model), train(partial(Manual, ADAM), 3, strategy="auto")[0])
