"""Tables on the host and on disk. Those in pinned memory are in tests/cuda_ext."""

import io
import logging
import os
import pickle
import re
import resource
import shutil
import signal
import threading
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.optim import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop, SparseAdam
from torch.utils._pytree import tree_leaves

from lightning_rec._common import progress
from lightning_rec._common.ranks import Ranks
from lightning_rec.inference import export, load
from lightning_rec.optim import RowWiseAdagrad, SplitOptimizer
from lightning_rec.strategies import RecShardedStrategy, consolidate
from lightning_rec.strategies.planner import memory
from lightning_rec.strategies.planner.memory import TableConstraints
from lightning_rec.strategies.planner.planner import plan
from lightning_rec.strategies.tables.table import ShardedTable
from lightning_rec.tbe import host, read_ahead, storage
from lightning_rec.tbe.spec import Rule
from tests.nn import dictionary
from tests.support import ranks
from tests.support.toy import MIXED, Loader, Toy, assert_same, make_batches, make_trainer, this_rank, weights

OPTIMIZERS = {
    "sgd": partial(SGD, lr=0.1),
    "momentum": partial(SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adagrad": partial(Adagrad, lr=0.1, initial_accumulator_value=0.1),
    "row_wise": partial(RowWiseAdagrad, lr=0.1),
    "adamw": partial(AdamW, lr=0.01, betas=(0.5, 0.9)),
    "amsgrad": partial(Adam, lr=0.01, amsgrad=True),
    "sparse_adam": partial(SparseAdam, lr=0.01),
    "rmsprop": partial(RMSprop, momentum=0.5),
}


def toy(optimizer, **options):
    return Toy(lambda model: SplitOptimizer(model, OPTIMIZERS[optimizer], OPTIMIZERS["sgd"]), **options)


def stored(place, folder, **options):
    return {"storage": {"*": place}, "storage_dir": folder, **options}


def lies_in(folder, tensor):
    """As the system has it."""
    address = getattr(tensor, "local", tensor).data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return str(folder) in line
    return None


@pytest.mark.parametrize(
    ("world", "optimizer", "sharding"),
    [*((1, name, "auto") for name in OPTIMIZERS), (2, "adamw", MIXED), (2, "momentum", MIXED), (2, "row_wise", "auto")],
)
def test_every_storage_gives_the_bits_of_the_default(world, optimizer, sharding, tmp_path):
    def job(place):
        model = toy(optimizer, device=torch.device("meta") if world > 1 else None)
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
        trainer = make_trainer(world, strategy=stored(place, tmp_path, sharding=sharding), **options)
        trainer.fit(model, make_batches(this_rank(), steps=6))
        tables = [p for name, p in model.named_parameters() if "dense" not in name]
        state = [t for p in tables for t in trainer.optimizers[0].state[p].values() if torch.is_tensor(t) and t.dim()]
        assert {lies_in(tmp_path, tensor) for tensor in (*tables, *state)} - {None} == {place == "disk"}
        return weights(model)

    expected = ranks.run(job, "device", world=world)[0]
    for place in ["disk", "host"] if optimizer == "sgd" else ["disk"]:
        assert_same(ranks.run(job, place, world=world)[0], expected, tolerance=0)


@pytest.mark.parametrize("world", [1, 2])
def test_raw_ids_and_a_resume_with_another_storage_keep_the_bits(world, tmp_path):
    def job(*places):
        path = None
        for epoch, place in enumerate(places, 1):
            model = dictionary.Raw(partial(Adam, lr=0.05), rows=(200, 200), device="meta")
            trainer = make_trainer(world, strategy=stored(place, tmp_path, sharding="row_wise"), max_epochs=epoch)
            trainer.fit(model, dictionary.batches(world, range(3)), ckpt_path=path)
            trainer.save_checkpoint(path := tmp_path / "saved.ckpt")
        return model.outcome()

    expected = ranks.run(job, "device", "device", "device", world=world)[0]
    assert_same(ranks.run(job, "disk", "device", "disk", world=world)[0], expected, tolerance=0)


@pytest.mark.parametrize("world", [1, 2])
def test_one_model_goes_through_fits_with_different_storages(world, tmp_path):
    def job(*places):
        model = toy("adagrad")
        for place in places:
            trainer = make_trainer(world, strategy=stored(place, tmp_path, sharding=MIXED))
            trainer.fit(model, make_batches(this_rank(), steps=2))
            assert lies_in(tmp_path, model.bags.embedding_bags["shared"].weight) == (place == "disk")
        return weights(model)

    expected = ranks.run(job, *["device"] * 3, world=world)[0]
    assert_same(ranks.run(job, "disk", "disk", "device", world=world)[0], expected, tolerance=0)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("place", ["device", "disk"])
def test_training_goes_on_after_weights_and_state_are_sent_to_another_process(world, place, tmp_path):
    """That moves each tensor to shared memory, and frees what it had."""

    def send(trainer, model, *_):
        if trainer.global_step == 2:
            held = tree_leaves([model.state_dict(), trainer.optimizers[0].state_dict()["state"]])
            sent = [getattr(tensor, "local", tensor) for tensor in held]
            torch.testing.assert_close(pickle.loads(ForkingPickler.dumps(sent)), sent, rtol=0, atol=0)

    def job(*callbacks):
        model, strategy = toy("adamw"), stored(place, tmp_path, sharding=MIXED)
        make_trainer(world, strategy=strategy, callbacks=[*callbacks]).fit(model, make_batches(this_rank(), steps=5))
        return weights(model)

    actual = ranks.run(lambda: job(LambdaCallback(on_train_batch_end=send)), world=world)[0]
    assert_same(actual, ranks.run(job, world=world)[0], tolerance=0)


class OneTable(L.LightningModule):
    def __init__(self, rows, optimizer=Adagrad):
        super().__init__()
        torch.manual_seed(0)
        self.items, self.head, self.optimizer = nn.Embedding(rows, 64, device="meta"), nn.Linear(64, 1), optimizer

    def forward(self, ids):
        return self.head(self.items(ids)).squeeze(1)

    def training_step(self, ids, batch_idx):
        return self(ids).square().mean()

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=0.1)


def ids(rows, steps=3):
    return Loader(torch.randint(rows, (steps, 32), generator=torch.Generator().manual_seed(0)))


def cap_memory(room):
    """Private memory of every kind counts, touched or not. The libraries have taken some already."""
    taken = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (taken + room, resource.RLIM_INFINITY))


@pytest.mark.parametrize("world", [1, 2])
def test_a_table_four_times_the_free_memory_is_created_trained_saved_resumed_and_exported(world, tmp_path):
    room = 112 << 20

    def life(rows):
        for epochs, path in [(1, None), (2, tmp_path / "saved.ckpt")]:
            model = OneTable(rows)
            trainer = make_trainer(world, strategy=stored("disk", tmp_path, sharding="row_wise"), max_epochs=epochs)
            trainer.fit(model, ids(rows), ckpt_path=path)
            if path is None:
                trainer.save_checkpoint(tmp_path / "saved.ckpt")
        request = ids(rows).batches[0]
        export(model, (request,), tmp_path / "model.lrec", "int8" if world > 1 else "fp32")
        if world > 1 and not this_rank():
            consolidate(tmp_path / "saved.ckpt", tmp_path / "whole.ckpt")
        make_trainer(world, strategy=stored("disk", tmp_path, sharding="row_wise")).fit(model, Loader([request[:0]]))
        return request, model.items(request).detach()

    def job():
        life(100)
        cap_memory(room)
        with pytest.raises(RuntimeError, match="allocate memory"):
            torch.empty(2 * room, dtype=torch.uint8)
        return life(4 * room // (2 * 64 * 4))

    outcomes = ranks.outcomes(job, world=world)
    assert [outcome.trace for outcome in outcomes if isinstance(outcome, ranks.Failure)] == []
    request, rows = outcomes[0]
    model = OneTable(4 * room // (2 * 64 * 4))
    make_trainer(max_epochs=2).fit(model, ids(len(model.items.weight)))
    torch.testing.assert_close(rows, model.items(request).detach())
    with load(tmp_path / "model.lrec") as predictor:
        torch.testing.assert_close(
            predictor(request), model(request).detach(), atol=0.05 if world > 1 else 1e-6, rtol=0
        )
    shutil.rmtree(tmp_path)


def test_a_killed_run_leaves_nothing_and_its_files_have_no_names(tmp_path):
    class Killed(OneTable):
        def on_train_batch_end(self, *_):
            assert lies_in(tmp_path, self.items.weight)
            assert not list(tmp_path.iterdir())
            os.kill(os.getpid(), signal.SIGKILL)

    (outcome,) = ranks.outcomes(
        lambda: make_trainer(strategy={"storage": {"items": "disk"}}, default_root_dir=tmp_path).fit(
            Killed(99), ids(99)
        ),
        world=1,
    )
    assert outcome.message == str(-signal.SIGKILL)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_an_error_at_set_up(tmp_path):
    rows = shutil.disk_usage(tmp_path).total // 64
    with pytest.raises(OSError, match=rf"Could not reserve .* in {tmp_path}: only .* are free. Make room"):
        make_trainer(strategy=stored("disk", tmp_path)).fit(OneTable(rows), ids(rows))


@pytest.mark.parametrize("optimizer", ["momentum", "adamw"])
def test_no_step_needs_more_of_the_disk(optimizer, tmp_path, monkeypatch):
    class Filling(L.Callback):
        def on_fit_start(self, *_):
            monkeypatch.setattr(os, "posix_fallocate", lambda *_: pytest.fail("space was reserved late"))

    trainer = make_trainer(strategy=stored("disk", tmp_path), callbacks=[Filling()])
    trainer.fit(OneTable(99, OPTIMIZERS[optimizer]), ids(99))
    assert trainer.global_step == 3


@pytest.mark.parametrize(("world", "sharding"), [(1, "auto"), (2, "row_wise")])
def test_the_next_batchs_rows_are_asked_for_before_this_step_ends(world, sharding, tmp_path):
    def job():
        asked, in_background, ask = [], [], read_ahead.ReadAhead._ask

        def noting(self, ids, *rest):
            ask(self, ids, *rest)
            (in_background if "read-ahead" in threading.current_thread().name else asked).append(int(ids[0]))

        class Watching(OneTable):
            def on_train_batch_end(self, outputs, batch, batch_idx):
                for thread in (t for t in threading.enumerate() if "read-ahead" in t.name):
                    thread.join()
                # Listed only now, since they may finish before or after the step's own request.
                asked.extend([*in_background, f"end of {batch_idx}"])
                in_background.clear()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(read_ahead.ReadAhead, "_ask", noting)
            batches = Loader(torch.tensor([step, 50 + step]) for step in range(4))
            make_trainer(world, strategy=stored("disk", tmp_path, sharding=sharding)).fit(Watching(100), batches)
        return asked

    for asked in ranks.run(job, world=world):
        assert asked[asked.index("end of 1") - 1 :] == [2, "end of 1", 3, "end of 2", "end of 3"]


@pytest.mark.parametrize(("may_wait", "dropped"), [(2**30, 0), (0, 4)])
def test_large_tables_leave_the_cache_after_each_pass_in_order(may_wait, dropped, tmp_path, monkeypatch):
    class Saving(OneTable):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 1:
                self.trainer.save_checkpoint(tmp_path / "saved.ckpt")

    calls, page_out, models = [], host.page_out, [Saving(999), Saving(999)]
    monkeypatch.setattr(storage, "_bytes_that_may_wait", lambda: may_wait)
    monkeypatch.setattr(host, "page_out", lambda *span: (calls.append(span), page_out(*span)))
    for model, place in zip(models, ("disk", "device"), strict=True):
        make_trainer(strategy=stored(place, tmp_path)).fit(model, ids(999, steps=5))
    assert len(calls) == dropped
    assert_same(*map(weights, models), tolerance=0)


def test_long_passes_show_progress_and_the_plan_names_the_storage(tmp_path, monkeypatch, caplog):
    shown = io.StringIO()
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(progress, "tqdm", partial(progress.tqdm, file=shown))
    with caplog.at_level(logging.INFO, "lightning.pytorch.utilities.rank_zero"):
        for path in (None, tmp_path / "saved.ckpt"):
            trainer = make_trainer(strategy=stored("disk", tmp_path, use_experimental_tbe=False))
            trainer.fit(model := OneTable(1024), ids(99), ckpt_path=path)
            trainer.save_checkpoint(tmp_path / "saved.ckpt")
    export(model, (torch.arange(3),), tmp_path / "model.lrec")
    for what in ("Creating 'items'", "Saving", "Checking", "Loading the weights", "Loading the optimizer", "Exporting"):
        assert what in shown.getvalue()
    assert re.search(r"items .* 512.0 KiB +disk +lightning_rec .*FBGEMM: ", caplog.text)
    assert "Disk of tables, by rank: 0: 512.0 KiB" in caplog.text


@pytest.mark.parametrize(
    ("options", "optimizer", "error", "message"),
    [
        ({"storage": "disk"}, Adagrad, TypeError, r"give \{'\*': 'disk'\}"),
        ({"storage": {"items": "ssd"}}, Adagrad, ValueError, "'ssd' for 'items'. Use one of device, host, disk"),
        ({"storage": {"item": "disk"}}, Adagrad, ValueError, "names 'item', but .* Its tables: 'items'"),
        ({"storage": {"items": "disk"}}, Adadelta, ValueError, r"not fused \(Adadelta has no fused form\)"),
        (stored("disk", "s3://bucket/x"), Adagrad, ValueError, "a folder on this machine"),
        (stored("disk", __file__), Adagrad, OSError, "Could not reserve .* give another folder"),
        ({}, Adagrad, MemoryError, r"Give the strategy storage=\{'items': 'disk'\}"),
    ],
)
def test_bad_options_and_a_table_that_does_not_fit_name_the_remedy(options, optimizer, error, message):
    with pytest.raises(error, match=message):
        make_trainer(strategy=options).fit(OneTable(99 if options else 2**40, optimizer), ids(99))


def test_yaml_sets_the_storage():
    from jsonargparse import ArgumentParser

    parser = ArgumentParser()
    parser.add_class_arguments(RecShardedStrategy, "strategy", skip={"kwargs"})
    strategy = parser.instantiate(parser.parse_string("strategy: {storage: {items: disk}, storage_dir: /x}")).strategy
    assert (strategy._options.storage, str(strategy._options.storage_dir)) == ({"items": "disk"}, "/x")


class TestOnGpus:
    """Planning allocates nothing, so it needs no GPU."""

    @pytest.fixture(autouse=True)
    def sizes(self, monkeypatch):
        monkeypatch.setattr(memory, "memory_of", lambda device: (100 if device.type == "cuda" else 300) << 20)

    def storages(self, *tables):
        needs = []
        for index, (megabytes, ids_per_bag, *asked) in enumerate(tables):
            module = nn.Embedding(megabytes << 11, 64, device="meta")
            table = ShardedTable(f"t{index}", f"t{index}.weight", module, nn.init.normal_, torch.float32)
            options = {"ids_per_bag": (ids_per_bag,), "storage": [*asked, "device"][0], "may_move": not asked}
            needs.append(TableConstraints(table, ("table_wise",), (Rule.ADAGRAD,), **options))
        return [need.storage for need, _ in plan(needs, Ranks(torch.device("cuda")))]

    def test_the_tables_that_are_read_least_for_their_size_move_and_no_more(self):
        assert self.storages((40, 1), (40, 1)) == ["device", "device"]
        assert self.storages((60, 20), (50, 1), (5, 1)) == ["device", "host", "device"]
        assert self.storages((60, 1), (50, 20), (5, 1)) == ["host", "device", "device"]
        assert self.storages((60, 1, "device"), (50, 20), (5, 1)) == ["device", "host", "host"]

    def test_what_cannot_move_or_fits_nowhere_is_refused(self):
        with pytest.raises(MemoryError, match=r"on the GPU of rank 0.* storage=\{'t0': 'host'\}"):
            self.storages((120, 1, "device"))
        with pytest.raises(MemoryError, match=r"on the host of rank 0.* on the CPU with storage=\{'t0': 'disk'\}"):
            self.storages((400, 1))
