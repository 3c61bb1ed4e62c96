"""Two ranks over NCCL, against plain PyTorch. They share one GPU, so that any machine with a GPU can run this."""

import multiprocessing
import os
from functools import partial

import pytest
import torch

from tests.strategies.lookup import test_plain_modules as plain
from tests.strategies.pipeline.test_uneven_ranks import Evaluated
from tests.support import ranks
from tests.support.toy import (
    KINDS,
    MIXED,
    Loader,
    Reference,
    Toy,
    assert_same,
    fit,
    global_batches,
    make_batch,
    make_batches,
    make_trainer,
    this_rank,
    weights,
)

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda", 0)


def options(sharding, **strategy):
    # NCCL refuses two ranks on one GPU of one host. As two hosts, they talk over sockets on loopback.
    os.environ.update(NCCL_HOSTID=f"host{this_rank()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    strategy |= {"sharding": sharding, "parallel_devices": [DEVICE] * 2}
    return {"accelerator": DEVICE.type, "devices": 1, "strategy": strategy}


@pytest.fixture(scope="module", autouse=True)
def _spawned_ranks():
    ranks.end_shared()
    with pytest.MonkeyPatch.context() as patch:
        # A forked process cannot use CUDA if an import in its parent asked for a device.
        patch.setattr(ranks, "_context", multiprocessing.get_context("spawn"))
        yield
    ranks.end_shared()


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_equals_plain_pytorch(kind):
    for actual, backend in ranks.run(lambda: (fit(Toy, 2, **options(kind)), torch.distributed.get_backend())):
        assert backend == "nccl"
        assert_same(actual, Reference(Toy()).train(global_batches(2)))


@pytest.mark.parametrize("pipeline", [True, False])
def test_uneven_batches_accumulation_and_clipping_equal_plain_pytorch_when_the_gpu_lags(pipeline):
    class Lagging(Toy):
        def on_before_backward(self, loss):
            torch.cuda._sleep(10**7)

    def batches(rank):
        return Loader(make_batch(10 * rank + step, 2 + (step + rank) % 3) for step in range(6))

    reference = Reference(Toy())
    for first in range(0, 6, 2):
        reference.zero_grad()
        for batch in (*batches(0).batches[first : first + 2], *batches(1).batches[first : first + 2]):
            reference.backward(batch, 0.25)
        torch.nn.utils.clip_grad_norm_(reference.model.parameters(), 0.3)
        reference.step()
    train = partial(fit, Lagging, 2, batches=batches, accumulate_grad_batches=2, gradient_clip_val=0.3)
    for actual in ranks.run(lambda: train(**options(MIXED, pipeline=pipeline))):
        assert_same(actual, reference.weights())


def test_plain_modules_equal_the_auto_strategy():
    make_model = partial(plain.seeded, plain.every_call)
    expected = fit(make_model, batches=plain.batches, strategy="auto")
    train = partial(fit, make_model, 2, batches=partial(plain.batches, world=2))
    for actual in ranks.run(lambda: train(**options("row_wise"))):
        assert_same(actual, expected)


def test_a_rank_that_runs_out_of_batches_goes_on_serving():
    def job():
        batches = make_batches(this_rank(), 1 + 2 * this_rank())
        return make_trainer(2, **options(MIXED)).validate(Evaluated(), batches, verbose=False)[0]["samples"]

    assert ranks.run(job) == [24, 24]


def test_a_checkpoint_of_two_gpu_ranks_resumes_on_the_cpu(tmp_path):
    def save():
        trainer = make_trainer(2, **options(MIXED))
        trainer.fit(Toy(), make_batches(this_rank()))
        trainer.save_checkpoint(tmp_path / "two.ckpt")

    ranks.run(save)
    model = Toy(seed=1)
    make_trainer(max_epochs=2).fit(model, Loader(global_batches(2)), ckpt_path=tmp_path / "two.ckpt")
    assert_same(weights(model), Reference(Toy()).train(2 * global_batches(2)))
