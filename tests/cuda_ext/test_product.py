"""Plain modules, meta tables, checkpoints and callbacks on one GPU."""

from functools import partial

import pytest
import torch

from examples import deepfm
from lightning_rec.callbacks import BaselineComparison, CompileModel, CompileOptimizerStep
from tests.strategies.lookup import test_plain_modules as plain
from tests.support.toy import Loader, Reference, Toy, assert_same, fit, make_batches, make_trainer, weights

pytestmark = pytest.mark.gpu
ON_GPU = {"accelerator": "cuda"}


def test_plain_modules_equal_the_auto_strategy():
    train = partial(fit, partial(plain.seeded, plain.every_call), batches=plain.batches)
    assert_same(train(**ON_GPU), train(strategy="auto"))


def test_large_meta_tables_are_made_on_the_gpu_and_leave_its_generator_alone():
    def made(rows):
        model = plain._without_predictions(plain.Plain(None, rows=torch.nn.Embedding(rows, 4, device="meta")))
        torch.manual_seed(0)
        before = torch.cuda.get_rng_state()
        make_trainer(**ON_GPU).predict(model, plain.batches(0))
        assert torch.equal(torch.cuda.get_rng_state(), before)
        return model.rows.weight.detach()

    longer, shorter = made(900_000), made(600_000)
    assert torch.equal(longer[: 2**19], shorter[: 2**19])
    assert not torch.equal(longer[: 2**18], longer[2**18 : 2**19])
    assert abs(float(longer.std()) - 1) < 0.01


def test_small_meta_tables_start_from_the_values_that_they_get_on_the_cpu():
    make_model = partial(Toy, device=torch.device("meta"))
    assert_same(fit(make_model, **ON_GPU), fit(make_model))


def test_a_resumed_run_equals_plain_pytorch(tmp_path):
    first, model = make_trainer(**ON_GPU), Toy(seed=1)
    first.fit(Toy(), make_batches(0))
    first.save_checkpoint(tmp_path / "one.ckpt")
    make_trainer(max_epochs=2, **ON_GPU).fit(model, make_batches(0), ckpt_path=tmp_path / "one.ckpt")
    assert_same(weights(model), Reference(Toy()).train(2 * make_batches(0).batches))


def test_a_compiled_run_passes_the_baseline_and_equals_the_auto_strategy(tmp_path):
    def batches(rank):
        return Loader(torch.utils.data.DataLoader(deepfm.dataset(320), 32))

    baseline = BaselineComparison(report_path=tmp_path / "report.json")
    train = partial(fit, partial(plain.seeded, deepfm.DeepFM), batches=batches)
    actual = train(callbacks=[CompileModel(), CompileOptimizerStep(), baseline], **ON_GPU)
    assert baseline.report["passed"]
    assert_same(actual, train(strategy="auto"))


def test_collections_pass_the_baseline(tmp_path):
    baseline = BaselineComparison(report_path=tmp_path / "report.json")
    assert_same(fit(Toy, callbacks=[baseline], **ON_GPU), Reference(Toy()).train(make_batches(0)))
    assert len(baseline.report["steps"]) == 10
