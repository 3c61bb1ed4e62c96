"""The whole strategy on a GPU, against plain PyTorch."""

import multiprocessing
import traceback
from datetime import timedelta
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from lightning_rec._compat.fbgemm import missing_cuda_kernels
from lightning_rec.cuda_ext import jagged
from lightning_rec.cuda_ext.runtime import driver
from lightning_rec.optim import RowWiseAdagrad
from tests.strategies.fused_optim import test_exact_updates as exact
from tests.support import ranks
from tests.support.toy import (
    KINDS,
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

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("sort_aside")]
OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
    "momentum": lambda model: torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01),
    "adagrad": None,
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4),
    "row_wise": lambda model: RowWiseAdagrad(model.parameters(), lr=0.05, eps=1e-3),
}


def on_gpu(strategy=None, **options):
    return {"accelerator": "cuda", "strategy": strategy, **options}


@pytest.fixture
def launched(monkeypatch):
    """The name and the stream of each kernel launch."""
    launches, launch = [], driver.launch

    def note(device, program, grids, *fields):
        launches.extend((name, torch.cuda.current_stream()) for name in grids)
        launch(device, program, grids, *fields)

    monkeypatch.setattr(driver, "launch", note)
    return launches


@pytest.mark.parametrize("pipeline", [True, False])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_weights_equal_plain_pytorch(optimizer, pipeline):
    expected = Reference(Toy(OPTIMIZERS[optimizer])).train(make_batches(0))
    assert_same(fit(lambda: Toy(OPTIMIZERS[optimizer]), **on_gpu({"pipeline": pipeline})), expected)


def test_our_kernels_run_by_default_and_every_sort_is_on_another_stream(launched):
    fit(Toy, **on_gpu())
    streams = {name: {stream for other, stream in launched if other == name} for name, _ in launched}
    assert streams["pool"] == streams["gather"] == streams["sum_chunks"]
    assert streams["scatter"].isdisjoint(streams["pool"])


def test_fbgemms_kernel_does_every_lookup_and_update_where_it_is_asked_for(launched):
    if reason := missing_cuda_kernels(torch.device("cuda")):
        pytest.skip(f"FBGEMM: {reason}")
    assert_same(fit(Toy, **on_gpu({"use_experimental_tbe": False})), Reference(Toy()).train(make_batches(0)))
    assert not launched


def test_rows_come_to_rest_and_catch_up_as_under_the_auto_strategy(launched):
    make_model = partial(exact.Factors, exact.SHORT_MEMORY)
    exact.assert_equal_runs(exact.train(make_model, 200, **on_gpu()), exact.train(make_model, 200, strategy="auto"))
    assert [name for name, _ in launched].count("sweep_rows") == 200


@pytest.mark.parametrize("late", ["step", "transfer"])
def test_streams_stay_in_order_when_the_gpu_lags(late):
    class Lagging(Toy):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            batch.labels, batch.features = batch.labels.pin_memory(), batch.features.pin_memory()
            return batch

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            torch.cuda._sleep(10**8 if late == "transfer" else 1)
            parts = (part.to(device, non_blocking=True) for part in (batch.labels, batch.features))
            return type(batch)(*parts)

        def training_step(self, batch, batch_idx):
            torch.cuda._sleep(10**8 if late == "step" else 1)
            return self.loss(batch)

        def on_before_backward(self, loss):
            torch.cuda._sleep(10**8 if late == "step" else 1)

    assert_same(fit(Lagging, **on_gpu()), Reference(Toy()).train(make_batches(0)))


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(("algorithm", "limit"), [("norm", 0.3), ("value", 0.01)])
def test_accumulation_and_clipping_equal_plain_pytorch(accumulate, algorithm, limit):
    def clip(model):
        getattr(torch.nn.utils, f"clip_grad_{algorithm}_")(model.parameters(), limit)

    expected = Reference(Toy()).train(make_batches(0), accumulate, clip)
    options = {"gradient_clip_algorithm": algorithm, "gradient_clip_val": limit}
    assert_same(fit(Toy, **on_gpu(accumulate_grad_batches=accumulate, **options)), expected)


class Snapshots(L.Callback):
    def __init__(self):
        self.weights = []

    def on_train_batch_end(self, trainer, model, *_):
        self.weights.append(weights(model))


def test_16_mixed_equals_lightnings_own_and_an_overflow_skips_the_tables():
    class Overflowing(Toy):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (1e6 if batch_idx == 4 else 1)

    def train(**options):
        scaler, snapshots = torch.amp.GradScaler("cuda", init_scale=1024), Snapshots()
        plugin = MixedPrecision("16-mixed", "cuda", scaler)
        fit(lambda: Overflowing(OPTIMIZERS["sgd"]), plugins=[plugin], callbacks=[snapshots], **options)
        assert scaler.get_scale() == 512
        return snapshots.weights

    jagged.register()
    actual, expected = train(**on_gpu()), train(accelerator="cuda", strategy="auto")
    assert_same(actual[4], actual[3], tolerance=0)
    assert all((actual[-1][name] - before).abs().max() > 3e-3 for name, before in weights(Toy()).items())
    # Sums in another order can round an activation to the next fp16 value.
    assert_same(actual[-1], expected[-1], tolerance=1e-4)


@pytest.mark.parametrize("pipeline", [True, False])
@pytest.mark.parametrize(("feature", "bad"), [("c", 41), ("t", -5)])
def test_a_bad_id_is_named_and_changes_no_weight(pipeline, feature, bad):
    batches, model = make_batches(0), Toy()
    expected = Reference(Toy()).train(make_batches(0, steps=5))
    batches.batches[5].features[feature].values()[0] = bad
    with pytest.raises(IndexError, match=f"Feature '{feature}' has id {bad}"):
        make_trainer(**on_gpu({"pipeline": pipeline})).fit(model, batches)
    assert_same(weights(model), expected)


def test_a_bad_id_in_the_last_prediction_is_named():
    class Predicting(Toy):
        def predict_step(self, batch):
            return self(batch.features)

    batches = make_batches(0, steps=2)
    batches.batches[-1].features["u"].values()[0] = 9
    with pytest.raises(IndexError, match="Feature 'u' has id 9"):
        make_trainer(**on_gpu()).predict(Predicting(), batches)


def train_every_kind_as_one_of_two_ranks():
    # NCCL refuses two ranks on one GPU. Lightning would bind gloo's group to the device, after which torch
    # cannot make the subgroups of table_row_wise.
    torch.distributed.init_process_group("gloo", rank=this_rank(), world_size=2, timeout=timedelta(seconds=60))
    results = {}
    for kind in KINDS:
        strategy = {"sharding": kind, "process_group_backend": "gloo"}
        strategy["parallel_devices"] = [torch.device("cuda", 0)] * 2
        try:
            results[kind] = fit(Toy, **on_gpu(strategy))
        except Exception:
            results[kind] = traceback.format_exc()
    return results


@pytest.fixture(scope="module")
def two_ranks():
    with pytest.MonkeyPatch.context() as patch:
        # A forked process cannot use CUDA if an import in its parent asked for a device.
        patch.setattr(ranks, "_context", multiprocessing.get_context("spawn"))
        return ranks.outcomes(train_every_kind_as_one_of_two_ranks)


@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_on_one_gpu_equal_plain_pytorch(two_ranks, kind):
    expected = Reference(Toy()).train(global_batches(2))
    for results in two_ranks:
        assert isinstance(results, dict), results
        assert not isinstance(results[kind], str), results[kind]
        assert_same(results[kind], expected)
