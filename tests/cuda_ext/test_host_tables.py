"""Tables in pinned host memory. Without a GPU, all but the pinning itself runs under emulation."""

import pytest
import torch

from lightning_rec.callbacks import CaptureStep
from lightning_rec.cuda_ext import staging
from lightning_rec.cuda_ext.runtime import pinning
from lightning_rec.tbe.storage import Pinned, storage_of
from tests.cuda_ext.models import Plain, Pooled, Sequences, batches, train
from tests.support.toy import Loader, assert_same, make_trainer, weights

CASES = [(Pooled, {"b": "host"}), (Sequences, {"*": "host"}), (Plain, {"*": "host"})]


@pytest.fixture
def unpinned(monkeypatch):
    monkeypatch.setattr(pinning, "pinned_bytes", lambda size, device: torch.empty(size, dtype=torch.uint8))
    monkeypatch.setattr(pinning, "seen_from", lambda device, pages: torch.from_numpy(pages.numpy()))


@pytest.mark.usefixtures("unpinned")
@pytest.mark.parametrize(("model", "storage"), CASES)
def test_host_tables_give_the_same_bits_with_no_wait(gpu, model, storage):
    expected = train(model(), batches(7), gpu)
    gpu.batch, gpu.waits, gpu.launches = 0, [], []
    assert_same(train(model(), batches(7), gpu, strategy={"storage": storage}), expected, tolerance=0)
    assert (5, "stage_rows") in gpu.launches
    assert not gpu.waits_in([5, 6])


@pytest.mark.usefixtures("unpinned")
def test_a_captured_step_reads_host_tables(gpu):
    expected = train(Pooled(), batches(7), gpu)
    assert_same(train(Pooled(), batches(7), gpu, CaptureStep(), strategy={"storage": {"*": "host"}}), expected, 1e-6)
    assert "graph" in {name for _, name in gpu.launches}


@pytest.mark.usefixtures("unpinned")
def test_each_distinct_row_is_copied_once(gpu, monkeypatch):
    copies, copy = [], staging.Stage.copy
    monkeypatch.setattr(staging.Stage, "copy", lambda *given: (copies.append(copy(*given)), copies[-1])[1])
    (batch,) = batches(1)
    train(Pooled(), [batch], gpu, strategy={"storage": {"a": "host"}})
    ids, ((_, slots),) = batch.features["a"].values(), copies
    assert len(slots[: len(ids)].unique()) == len(ids.unique()) < len(ids)


def test_a_gpu_refuses_the_disk(gpu):
    with pytest.raises(ValueError, match=r"'a' cannot have storage='disk' on a GPU.* Use 'host'"):
        train(Pooled(), batches(1), gpu, strategy={"storage": {"a": "disk"}})


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "storage"), CASES)
def test_on_a_gpu_they_keep_the_bits_through_a_resume_and_a_second_fit(model, storage, tmp_path):
    def life(**strategy):
        for epochs, path in [(1, None), (2, tmp_path / "saved.ckpt")]:
            trainer = make_trainer(accelerator="cuda", strategy=strategy, max_epochs=epochs)
            trainer.fit(trained := model(), Loader(batches(5)), ckpt_path=path)
            trainer.save_checkpoint(tmp_path / "saved.ckpt")
        make_trainer(accelerator="cuda", strategy=strategy).fit(trained, Loader(batches(5)))
        assert any(isinstance(storage_of(p), Pinned) and p.is_cpu for p in trained.parameters()) == bool(strategy)
        return weights(trained)

    # `index_add`, which one of the models calls, sums in any order on a GPU.
    assert_same(life(storage=storage), life(), tolerance=1e-6 if model is Sequences else 0)
