"""`CaptureStep`, on a simulated GPU whose graphs replay the recorded launches."""

import random
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import SGD, Adagrad, AdamW
from torchmetrics import MeanAbsoluteError, MeanMetric

from lightning_rec.callbacks import CaptureStep, CompileModel, CompileOptimizerStep
from lightning_rec.optim import SplitOptimizer
from tests.cuda_ext.models import ROWS, Plain, Pooled, Sequences, TwoTowers, batches, make_batch, train
from tests.support.toy import Loader, assert_same, make_trainer, weights

EAGER = 4
"""Optimizer steps before the first replay that counts, with one of warm-up."""


def scheduled(model, steps=200):
    """The rate and the first beta change at every step, and rows come to rest."""
    optimizer = AdamW(model.parameters(), betas=(0.5, 0.99), eps=1e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.01, total_steps=steps, base_momentum=0.4, max_momentum=0.5
    )
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def captured_alike(gpu, make_model, data, *others, callbacks=list, **options):
    """Returns the callback, and both models."""
    capture, model, stock = CaptureStep(warmup_steps=1), make_model(), make_model()
    actual = train(model, data(), capture, gpu, *others, *callbacks(), **options)
    assert_same(actual, train(stock, data(), *callbacks(), strategy="auto", **options))
    assert model.trainer.fit_loop.state_dict() == stock.trainer.fit_loop.state_dict()
    return capture, model, stock


def test_200_steps_with_a_schedule_and_bags_of_changing_length_equal_stock_lightning(gpu):
    def data():
        made = [make_batch(seed, size=4) for seed in range(200)]
        for batch in made[20:150]:
            batch.features.values().clamp_(max=ROWS - 5)
        made[90], made[-1] = make_batch(0, size=4, lengths=(20, 21)), make_batch(1, size=3)
        return made

    capture, model, stock = captured_alike(gpu, partial(Pooled, scheduled), data, gradient_clip_val=0.5)
    assert (capture.cause, capture.replays) == (None, 200 - EAGER - 2)
    assert gpu.waits_in(range(EAGER + 2, 200)) == set()
    assert [name for batch, name in gpu.launches if batch == 50].count("graph") == 1
    assert not [name for batch, name in gpu.launches if batch == 50 and name in ("pool", "addmm", "step_dense")]
    ours, theirs = (each.trainer.optimizers[0].state_dict()["state"] for each in (model, stock))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("make_model", [TwoTowers, Plain])
def test_some_of_a_batchs_keys_and_plain_modules_are_replayed(gpu, make_model):
    capture, *_ = captured_alike(gpu, make_model, partial(batches, 8))
    assert (capture.cause, capture.replays) == (None, 8 - EAGER)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation_goes_on_eagerly_from_a_batch_that_does_not_fit(gpu, set_to_none):
    class Zeroing(Pooled):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=set_to_none)

    def data():
        made = batches(3 * 7 + 1)
        made[3 * 5 + 1] = make_batch(0, size=5)
        return made

    make_model = partial(Zeroing, lambda m: SplitOptimizer(m, partial(Adagrad, eps=1e-3), partial(SGD, momentum=0.9)))
    capture, *_ = captured_alike(gpu, make_model, data, accumulate_grad_batches=3, gradient_clip_val=0.3)
    assert (capture.cause, capture.replays) == (None, 3 + 1 + 3)


class Watcher(L.Callback):
    def on_train_start(self, trainer, model):
        model.seen = []

    def on_train_batch_end(self, trainer, model, output, batch, index):
        grads = [parameter.grad.norm() for parameter in model.parameters()]
        model.seen.append((output, dict(trainer.callback_metrics), grads, trainer.global_step))


class Logging(Pooled):
    """With batch norm, metrics, and an average of a weight that a hook inside the step keeps."""

    def __init__(self):
        super().__init__()
        self.head.insert(1, nn.BatchNorm1d(4, affine=False))
        self.head[0].bias = None
        self.error, self.mean = MeanAbsoluteError(), MeanMetric(nan_strategy=0.0)
        self.register_buffer("average", self.head[0].weight.detach().clone())

    def training_step(self, batch, batch_idx):
        return self.shared_step(batch, batch_idx)

    def shared_step(self, batch, batch_idx):
        scores = self.head(self.embed(batch)).squeeze(1)
        loss = nn.functional.mse_loss(scores, batch.labels)
        self.mean.update(loss.detach())
        self.log_dict({"loss": loss, "error": self.error(scores, batch.labels)}, on_epoch=True, batch_size=8)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return {"loss": loss, "scores": scores.detach()}

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.head[0].weight.grad.norm())
        self.average.data.lerp_(self.head[0].weight.data, 0.1)


@pytest.mark.parametrize("compiled", [False, True])
def test_logs_metrics_outputs_gradients_and_buffers_are_those_of_eager_steps(gpu, compiled):
    others = [CompileModel("aot_eager", compile_on_step=1), CompileOptimizerStep("aot_eager")] * compiled
    capture, model, stock = captured_alike(gpu, Logging, partial(batches, 8), *others, callbacks=lambda: [Watcher()])
    assert (capture.cause, capture.replays) == (None, 8 - EAGER - compiled)
    torch.testing.assert_close(model.seen, stock.seen, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(model.trainer.callback_metrics, stock.trainer.callback_metrics)


def test_a_checkpoint_from_between_replays_resumes_to_the_same_weights(gpu, tmp_path):
    make_model, capture = partial(Pooled, partial(scheduled, steps=12)), CaptureStep(1)
    saving = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    unbroken = train(make_model(), batches(6), capture, gpu, saving, max_epochs=2, enable_checkpointing=True)
    assert capture.replays == 12 - EAGER
    resumed = make_model()
    make_trainer(strategy="auto", max_epochs=2).fit(resumed, Loader(batches(6)), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert_same(weights(resumed), unbroken)


def test_a_bad_id_in_a_replay_is_named_and_changes_no_weight(gpu):
    data, model, capture, gpu.lag = batches(10), Pooled(), CaptureStep(1), 2
    data[6].features.values()[0] = -3
    with pytest.raises(IndexError, match=r"Feature 'a' has id -3.*training batch 6 "):
        train(model, data, capture, gpu)
    assert capture.replays > 2
    assert_same(weights(model), train(Pooled(), batches(6), strategy="auto"))
    assert {int(state["step"]) for state in model.trainer.optimizers[0].state.values()} == {6}


FACTOR = 1.0


class Scaled(Pooled):
    """`factor` is a function of the model, the batch and its index."""

    def __init__(self, factor):
        super().__init__()
        self.factor, self.settings, self.history, self.calls = factor, {"scale": 1.0}, [], 0

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.factor(self, batch, batch_idx)


@pytest.mark.parametrize(
    ("change", "factor"),
    [
        (lambda model: model.settings.update(scale=0.5), lambda model, *_: model.settings["scale"]),
        (lambda model: globals().update(FACTOR=0.5), lambda *_: FACTOR),
        (lambda model: model.head[0].requires_grad_(False), lambda *_: 1),
        (lambda model: model.trainer.optimizers[0].param_groups[0].update(weight_decay=0.1), lambda *_: 1),
    ],
    ids=["a setting", "a global", "freezing", "the optimizer's rule"],
)
def test_a_change_from_outside_the_step_takes_effect_and_the_step_is_captured_again(gpu, change, factor):
    class Changing(L.Callback):
        def on_train_batch_start(self, trainer, model, batch, index):
            globals().update(FACTOR=1.0) if index == 0 else change(model) if index == 5 else None
            model.history.append("The step never names this.")

    capture, *_ = captured_alike(gpu, partial(Scaled, factor), partial(batches, 11), callbacks=lambda: [Changing()])
    assert (capture.cause, capture.replays) == (None, 2)


def counting(model, *_):
    model.calls += 1
    return 1


@pytest.mark.parametrize(
    ("factor", "cause"),
    [
        (lambda model, batch, index: 1 + (index > 5), "uses `index`"),
        (lambda model, *_: 1 + (model.global_step > 5), "uses `global_step`"),
        (lambda model, *_: model.history.append(0) or 1, "it changes `self.history`"),
        (counting, "it changes `self.calls`"),
        (lambda *_: print(end="") or 1, r"it calls print\(\)"),
        (lambda *_: 1 + 0 * random.random(), "random numbers on the host"),
        (lambda model, batch, _: batch.labels.max().item(), r"waits for the GPU at .*test_capture.py:\d+"),
        (lambda model, batch, _: batch.features["a"].values().float().mean(), "waits for the GPU"),
    ],
)
def test_a_step_that_a_replay_would_get_wrong_stays_eager_with_one_message(gpu, monkeypatch, factor, cause):
    messages = []
    monkeypatch.setattr("lightning_rec.callbacks.capture_step.rank_zero_info", messages.append)
    capture, *_ = captured_alike(gpu, partial(Scaled, factor), partial(batches, 4))
    assert (capture.replays, len(messages)) == (0, 1)
    with pytest.raises(ValueError, match=f"runs eagerly, because .*{cause}"):
        raise ValueError(messages[0])


def test_the_first_replay_is_compared_with_an_eager_step(gpu):
    # State in C, which nothing but the comparison can see.
    def make_model():
        model = Scaled(lambda model, *_: sum(torch.tensor([0.0]).tolist(), model.ticks.__next__()))
        model.ticks = map(float, range(1, 100))
        return model

    capture = CaptureStep(1)
    train(make_model(), batches(5), capture, gpu)
    assert (capture.replays, capture.cause) == (0, "a replay and an eager step differ in the step's output")


def test_a_replay_that_updates_wrongly_is_found_and_leaves_no_trace(gpu, monkeypatch):
    capture = gpu.capture

    def without_the_last_launches(work):
        replay, result = capture(work)
        tape = replay.__closure__[replay.__code__.co_freevars.index("tape")].cell_contents
        tape[:] = [launch for launch in tape if "sum_chunks" not in str(getattr(launch, "args", ""))]
        return replay, result

    monkeypatch.setattr(gpu, "capture", without_the_last_launches)
    callback, *_ = captured_alike(gpu, Pooled, partial(batches, 6))
    assert callback.cause == "a replay and an eager step differ in table 'a'"


@pytest.mark.parametrize(
    ("make_model", "cause"),
    [
        (Sequences, "waits for the GPU"),
        (partial(Pooled, lambda m: SplitOptimizer(m, Adagrad, torch.optim.NAdam)), "NAdam has no fused form"),
    ],
)
def test_sequences_of_changing_length_and_other_optimizers_stay_eager(gpu, make_model, cause):
    capture, *_ = captured_alike(gpu, make_model, partial(batches, 4))
    assert cause in capture.cause


def test_batches_that_keep_changing_their_shape_end_the_attempts(gpu):
    capture, *_ = captured_alike(gpu, Pooled, lambda: [make_batch(0, size) for size in range(1, 23)])
    assert (capture.replays, capture.cause) == (0, "its batches differ in their shapes or in what else they hold")


def test_a_loss_scaler_keeps_the_step_eager(gpu):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    train(Pooled(), batches(1), capture := CaptureStep(), gpu, plugins=[plugin])
    assert "loss scaler" in capture.cause


def test_a_run_on_the_cpu_is_eager():
    capture = CaptureStep()
    assert_same(train(Pooled(), batches(8), capture), train(Pooled(), batches(8)), tolerance=0)
    assert (capture.replays, capture.cause) == (0, "this run is not on a GPU")


@pytest.mark.parametrize("warms_up", [False, True])
def test_torchrecs_wrappers_keep_their_numbers(gpu, warms_up):
    from torchrec import optim

    def configure(model):
        keyed = optim.KeyedOptimizerWrapper(dict(model.named_parameters()), lambda p: torch.optim.Adagrad(p, eps=1e-3))
        return optim.WarmupOptimizer(keyed, [optim.WarmupStage(max_iters=20, value=0.1)]) if warms_up else keyed

    expected = train(Pooled(configure), batches(12), strategy="auto")
    assert_same(train(Pooled(configure), batches(12), gpu, CaptureStep()), expected)
    assert ("graph" in {name for _, name in gpu.launches}) != warms_up
