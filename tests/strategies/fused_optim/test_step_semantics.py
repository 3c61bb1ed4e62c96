"""Accumulation, clipping, loss scaling, skipping and freezing mean for fused tables what they mean for any layer."""

from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import grad_norm
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tests.support import ranks
from tests.support.toy import (
    MIXED,
    Batch,
    Loader,
    Reference,
    Toy,
    assert_same,
    fit,
    global_batches,
    make_batches,
    make_trainer,
    this_rank,
    weights,
)

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig


@pytest.fixture(
    params=[(1, True), (1, False), (2, True), (2, False)], ids=lambda p: f"{p[0]}-{'ours' if p[1] else 'fbgemm'}"
)
def setting(request):
    """One rank, or two with every kind of sharding at once; on either kernel."""
    (world, ours), six = request.param, partial(make_batches, steps=6)

    class Setting:
        size = world
        strategy = {"sharding": MIXED, "use_experimental_tbe": ours}  # noqa: RUF012
        batches = global_batches(world, six)

        def check(self, make_model, expected, tolerance=1e-5, make_options=dict, **options):
            options |= {"strategy": self.strategy, "batches": six}
            results = ranks.run(lambda: fit(make_model, world, **options, **make_options()), world=world)
            for actual in results:
                assert_same(actual, expected, tolerance)
            return results[0]

    return Setting()


def test_accumulation_updates_once_for_the_summed_gradient(setting):
    setting.check(Toy, Reference(Toy()).train(setting.batches, accumulate=2), accumulate_grad_batches=2)


@pytest.mark.parametrize(("algorithm", "limit"), [("norm", 0.3), ("value", 0.01)])
def test_clipping_covers_tables_and_dense_layers_on_all_ranks(setting, algorithm, limit):
    clip = {"norm": clip_grad_norm_, "value": clip_grad_value_}[algorithm]
    expected = Reference(Toy()).train(setting.batches, 2, before_step=lambda model: clip(model.parameters(), limit))
    unclipped = Reference(Toy()).train(setting.batches, 2)
    assert all((expected[name] - unclipped[name]).abs().max() > 1e-3 for name in expected)
    options = {"gradient_clip_val": limit, "gradient_clip_algorithm": algorithm, "accumulate_grad_batches": 2}
    setting.check(Toy, expected, **options)


class FullPrecision(Toy):
    """Computes in fp32 under any autocast, which leaves the scaler as the only difference from the reference."""

    def training_step(self, batch, batch_idx):
        with torch.autocast("cpu", enabled=False):
            return self.loss(batch)


def scaler():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))]}


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused=True"])
def test_the_loss_scale_is_taken_out_and_an_overflow_in_one_table_skips_the_whole_step(setting, fused):
    class Overflowing(FullPrecision):
        def forward(self, features):
            def overflow(module, args, output):
                output.values().register_hook(lambda grad: grad * float("inf"))

            last_rank = self.trainer.global_rank == self.trainer.world_size - 1
            hook = self.weighted.register_forward_hook(overflow if self.index == 3 and last_rank else lambda *_: None)
            with hook:
                return super().forward(features)

        def on_train_batch_start(self, batch, batch_idx):
            self.index = batch_idx

    limit = None if fused else 0.3
    before_step = limit and (lambda model: clip_grad_norm_(model.parameters(), limit))
    expected = Reference(Toy()).train(setting.batches[:3] + setting.batches[4:], before_step=before_step)
    make_model = partial(Overflowing, lambda m: torch.optim.Adagrad(m.parameters(), lr=0.05, eps=1e-3, fused=fused))
    setting.check(make_model, expected, make_options=scaler, gradient_clip_val=limit)


@pytest.mark.parametrize("ours", [True, False], ids=["ours", "fbgemm"])
def test_bf16_mixed_gives_the_numbers_of_the_auto_strategy(ours):
    make_model = partial(Toy, lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
    options = {"precision": "bf16-mixed", "batches": partial(make_batches, steps=3)}
    actual = fit(make_model, strategy={"use_experimental_tbe": ours}, **options)
    assert_same(actual, fit(make_model, strategy="auto", **options))


@pytest.mark.parametrize("how", ["return None", "zero_grad"])
def test_a_skipped_nan_step_leaves_tables_and_state_untouched(setting, how):
    class Skipping(Toy):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch) * (float("nan") if batch_idx == 4 else 1)
            return None if how == "return None" and loss.isnan() and self.trainer.world_size == 1 else loss

        def on_before_optimizer_step(self, optimizer):
            tables = [p for name, p in self.named_parameters() if "dense" not in name and p.grad is not None]
            if not all(torch.isfinite(p.grad).all() for p in tables):
                self.zero_grad()

    setting.check(Skipping, Reference(Toy()).train(setting.batches[:4] + setting.batches[5:]))


class Twice(Toy):
    def loss(self, batch):
        return super().loss(batch) + self(batch.features).abs().mean()


def test_a_collection_called_twice_in_a_step_is_updated_once(setting):
    setting.check(Twice, Reference(Twice()).train(setting.batches))


def test_two_backward_calls_with_a_clip_between_and_two_optimizers_under_manual_optimization(setting):
    def configure(model):
        tables = [p for name, p in model.named_parameters() if "dense" not in name]
        return [torch.optim.Adagrad(tables, lr=0.05, eps=1e-3), torch.optim.SGD(model.dense.parameters(), lr=0.1)], []

    class Manual(Toy):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            clip_grad_norm_(self.parameters(), 0.3)
            self.manual_backward(0.5 * self.loss(batch))
            for optimizer in self.optimizers():
                optimizer.step()

    reference = Reference(Toy(configure))
    for batch in setting.batches:
        reference.zero_grad()
        reference.backward(batch)
        clip_grad_norm_(reference.model.parameters(), 0.3)
        reference.backward(batch, 0.5)
        reference.step()
    setting.check(partial(Manual, configure), reference.weights())


def test_a_frozen_table_stays_bit_identical(setting):
    def make_model():
        model = Toy()
        model.bags.embedding_bags["shared"].requires_grad_(False)
        model.sequences.requires_grad_(False)
        return model

    actual, before = setting.check(make_model, Reference(make_model()).train(setting.batches)), weights(Toy())
    for name in ("bags.embedding_bags.shared.weight", "sequences.embeddings.history.weight"):
        assert torch.equal(actual[name], before[name])


def test_tables_can_be_frozen_and_thawed_mid_run(setting):
    def set_flags(model, step):
        model.bags.embedding_bags["shared"].weight.requires_grad = step < 1 or step > 3
        model.weighted.requires_grad_(step > 1)

    class Thawing(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            set_flags(self, batch_idx)

    def make_model():
        model = Thawing(lambda model: torch.optim.Adagrad(model.parameters(), lr=0.05, eps=1e-3, lr_decay=0.1))
        set_flags(model, 0)
        return model

    reference = Reference(make_model())
    for step, batch in enumerate(setting.batches):
        set_flags(reference.model, step)
        reference.train([batch])
    setting.check(make_model, reference.weights())


@pytest.mark.parametrize("world", [1, 2])
def test_a_table_can_join_the_optimizer_mid_run(world):
    def configure(model):
        return torch.optim.Adagrad(
            [p for name, p in model.named_parameters() if "weighted" not in name], 0.05, eps=1e-3
        )

    def add(model, optimizer):
        optimizer.add_param_group({"params": list(model.weighted.parameters()), "lr": 0.2})

    class Growing(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 5:
                add(self, self.trainer.optimizers[0])

    reference, batches = Reference(Toy(configure)), global_batches(world)
    reference.train(batches[:5])
    add(reference.model, reference.optimizer)
    expected = reference.train(batches[5:])
    for actual in ranks.run(
        lambda: fit(partial(Growing, configure), world, strategy={"sharding": "row_wise"}), world=world
    ):
        assert_same(actual, expected)


def test_optimizers_that_are_built_anew_mid_run_reach_the_tables(setting):
    class Restarting(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                self.trainer.strategy.setup_optimizers(self.trainer)

    first = Reference(Toy())
    first.train(setting.batches[:3])
    second = Reference(Toy())
    second.model.load_state_dict(first.weights())
    setting.check(Restarting, second.train(setting.batches[3:]))


@pytest.mark.parametrize("where", ["module", "module, no fused form", "elsewhere"])
def test_an_optimizer_that_lightning_does_not_know_of_trains_its_tables(where):
    elsewhere = {}

    class Keeping(Toy):
        automatic_optimization = False

        def configure_optimizers(self):
            kind = torch.optim.Adadelta if "no fused form" in where else partial(torch.optim.Adam, eps=1e-3)
            self.kept = {} if where.startswith("module") else None
            (elsewhere if self.kept is None else self.kept)["bags"] = kind(self.bags.parameters(), lr=0.02)
            return torch.optim.SGD(self.dense.parameters(), lr=0.1)

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            (self.kept or elsewhere)["bags"].step()
            self.zero_grad()

    assert_same(fit(Keeping), fit(Keeping, strategy="auto"))


def test_the_lookups_of_a_table_that_no_optimizer_has_do_not_pile_up():
    class Watching(Toy):
        def training_step(self, batch, batch_idx):
            grad = self.weighted.embedding_bags["weighted"].weight.grad
            assert grad is None or len(grad.record.for_kernel().lookups) <= 9
            return self.loss(batch)

    make_model = partial(Watching, lambda model: torch.optim.SGD(model.bags.parameters(), lr=0.1))
    batches = partial(make_batches, steps=20)
    assert_same(fit(make_model, batches=batches), Reference(make_model()).train(batches(0)))


def test_momentum_that_is_switched_on_and_off_follows_torch():
    def schedule(optimizer, step):
        optimizer.param_groups[0].update(momentum=0.9 * (step in (2, 3, 4, 7, 8)))

    class Switching(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            schedule(self.trainer.optimizers[0], batch_idx)

    make_model = partial(Switching, lambda model: torch.optim.SGD(model.parameters(), 0.05, 0.9, dampening=0.5))
    reference = Reference(make_model())
    for step, batch in enumerate(make_batches(0)):
        schedule(reference.optimizer, step)
        reference.train([batch])
    assert_same(fit(make_model), reference.weights())


@pytest.mark.parametrize("order", [2, 1, "inf"])
def test_logged_gradient_norms_are_those_of_whole_tables(order):
    class Logging(Toy):
        def on_before_optimizer_step(self, optimizer):
            self.norms = grad_norm(self, order)

    def job():
        model = Logging()
        make_trainer(2, strategy={"sharding": MIXED}).fit(model, make_batches(this_rank(), steps=1))
        return model.norms

    reference = Reference(Toy())
    reference.backward(global_batches(2)[0])
    for norms in ranks.run(job):
        assert_same(norms, grad_norm(reference.model, order))


def test_any_other_use_of_a_recorded_gradient_gets_its_values():
    class Noisy(Toy):
        def on_before_optimizer_step(self, optimizer):
            self.weighted.embedding_bags["weighted"].weight.grad.add_(0.1)

    assert_same(fit(Noisy), fit(Noisy, strategy="auto"))


def test_weights_of_a_weighted_collection_get_their_gradient(setting):
    class Learned(Toy):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.tensor(1.5))

        def loss(self, batch):
            f = batch.features
            return super().loss(
                Batch(batch.labels, type(f)(f.keys(), f.values(), self.gain * f.weights(), f.lengths()))
            )

    expected = Reference(Learned()).train(setting.batches)
    assert abs(expected["gain"] - 1.5) > 1e-2
    setting.check(Learned, expected)


def test_accumulation_on_a_large_table_allocates_nothing_of_its_size():
    class Large(Toy):
        def __init__(self):
            super().__init__()
            config = EmbeddingBagConfig(500_000, 8, "weighted", feature_names=["w"])
            self.weighted = EmbeddingBagCollection([config], is_weighted=True)

        def on_train_start(self):
            self.profile = torch.profiler.profile(profile_memory=True).__enter__()

        def on_train_end(self):
            self.profile.__exit__(None, None, None)

    model = Large()
    trainer = make_trainer(accumulate_grad_batches=4, gradient_clip_val=0.1)
    trainer.fit(model, Loader(make_batches(0, steps=8)))
    assert 0 < max(event.cpu_memory_usage for event in model.profile.events()) < 500_000
