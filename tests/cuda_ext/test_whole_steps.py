"""On a real GPU: that a Trainer's step never waits, and that `CaptureStep` changes no result."""

from functools import partial

import lightning as L
import pytest
import torch

from lightning_rec.callbacks import CaptureStep, CompileModel
from tests.cuda_ext.models import ROWS, Plain, Pooled, Sequences, TwoTowers, batches, make_batch, train
from tests.cuda_ext.test_capture import EAGER, Logging, Scaled, scheduled
from tests.support.toy import assert_same, weights

pytestmark = pytest.mark.gpu
on_gpu = partial(train, accelerator="cuda")


class ForbidWaits(L.Callback):
    """The first steps load the kernels, and learn which lookups to read ahead."""

    def on_train_batch_end(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if 5 <= trainer.global_step < 10 else "default")

    def on_exception(self, *_):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("callbacks", [[], [partial(CaptureStep, 1)]], ids=["eager", "captured"])
@pytest.mark.parametrize("make_model", [Pooled, partial(Pooled, scheduled), TwoTowers, Sequences, Plain])
def test_a_steady_step_never_waits(make_model, callbacks):
    actual = on_gpu(make_model(), batches(12), ForbidWaits(), *(make() for make in callbacks), gradient_clip_val=0.3)
    assert_same(actual, train(make_model(), batches(12), strategy="auto", gradient_clip_val=0.3))


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.usefixtures("sort_aside")
def test_200_replays_with_a_schedule_and_bags_of_changing_length_equal_eager_steps(accumulated):
    def run(*callbacks):
        data = [*batches(200 * accumulated - 1), make_batch(0, size=3)]
        return on_gpu(Pooled(scheduled), data, *callbacks, accumulate_grad_batches=accumulated, gradient_clip_val=0.5)

    assert_same(run(capture := CaptureStep(1)), run(), tolerance=1e-6)
    assert capture.cause is None
    assert capture.replays >= (190 - EAGER) * accumulated


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_compiled_step_with_dropout_and_metrics_is_replayed(precision):
    def run(*callbacks):
        model = Logging()
        model.head.insert(0, torch.nn.Dropout(0.2))
        model.on_before_optimizer_step = lambda optimizer: None
        return on_gpu(model, batches(14), CompileModel(), *callbacks, precision=precision)

    assert_same(run(capture := CaptureStep()), run(), tolerance=1e-5 if precision == "32-true" else 2e-2)
    assert (capture.cause, capture.replays > 0) == (None, True)


def test_a_capture_that_fails_leaves_the_gpu_and_its_generator_usable():
    def run(*callbacks):
        model = Scaled(lambda model, batch, _: torch.rand_like(batch.labels).mean().item())
        return on_gpu(model, batches(8), *callbacks)

    assert_same(run(capture := CaptureStep(1)), run(), tolerance=0)
    assert "waits for the GPU" in capture.cause


@pytest.mark.parametrize("callbacks", [[], [partial(CaptureStep, 1)]], ids=["eager", "captured"])
def test_a_bad_id_is_named_with_its_batch_and_changes_no_weight(callbacks):
    data, model = batches(12), Pooled()
    data[7].features.values()[0] = ROWS
    with pytest.raises(IndexError, match=r"Feature 'a' has id 30.*training batch 7 "):
        on_gpu(model, data, *(make() for make in callbacks))
    assert_same(weights(model), train(Pooled(), batches(7), strategy="auto"))
