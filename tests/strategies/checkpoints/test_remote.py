"""Checkpoints on an object store, and at an http address."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from unittest.mock import patch

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

from lightning_rec.strategies import consolidate
from tests.strategies.checkpoints.bucket import Bucket, keys, make_bucket
from tests.strategies.checkpoints.resuming import Positioned, Touches, adagrad, fitted, opened, train, uninterrupted
from tests.support.ranks import run
from tests.support.toy import Toy, assert_same, make_trainer, this_rank, weights

FILES = 5
"""Of a directory that two ranks saved."""


@pytest.fixture
def bucket(tmp_path):
    return make_bucket(tmp_path)


def on_two_ranks(function):
    # The class travels along, so that each process registers it.
    return run(lambda registered: function(), Bucket)


def upload(directory, url):
    for file in filter(lambda path: path.is_file(), directory.rglob("*")):
        fsspec.filesystem("bucket").pipe_file(f"{url}/{file.relative_to(directory)}", file.read_bytes())


def test_two_ranks_save_remove_and_reshard_and_one_process_consolidates(bucket):
    def session():
        saver = ModelCheckpoint(f"{bucket}/run", "{step}", every_n_train_steps=1, save_last=True)
        trainer = fitted(2, 5, callbacks=[saver], enable_checkpointing=True)
        trainer.predict(model := Predicting(adagrad, seed=1), Positioned(2), ckpt_path="best")
        return weights(model), train(Toy(adagrad, seed=1), 2, "column_wise", f"{bucket}/run/last.ckpt")

    class Predicting(Toy):
        def predict_step(self, batch):
            pass

    for best, resumed in on_two_ranks(session):
        assert_same(best, uninterrupted(adagrad, 5))
        assert_same(resumed, uninterrupted(adagrad))
    assert [key.split("/")[1] for key in keys(bucket)] == ["last.ckpt"] * FILES + ["step=5.ckpt"] * FILES

    consolidate(f"{bucket}/run/step=5.ckpt", f"{bucket}/one.ckpt")
    assert_same(weights(Toy.load_from_checkpoint(f"{bucket}/one.ckpt", seed=1)), uninterrupted(adagrad, 5))
    for name in ("one.ckpt", "run/step=5.ckpt"):
        assert_same(train(Toy(adagrad, seed=1), resume=f"{bucket}/{name}"), uninterrupted(adagrad))


def test_a_checkpoint_is_whole_before_each_request_of_every_kind_of_overwrite(bucket, saved):
    target = f"{bucket}/x.ckpt"
    upload(saved[adagrad], target)

    def overwrite_in_turn():
        seen, trainer = [], fitted(2)
        with patch.object(Bucket, "before_change", lambda *_: seen.append(opened(target)["global_step"])):
            trainer.save_checkpoint(target)
            if this_rank() == 0:
                consolidate(saved[adagrad], target)
                assert keys(bucket) == ["x.ckpt"]
            trainer.strategy.barrier()
            trainer.save_checkpoint(target)
        return [step for index, step in enumerate(seen) if seen[index - 1 : index] != [step]]

    assert on_two_ranks(overwrite_in_turn)[0] == [5, 1, 5, 1]
    assert len(keys(bucket)) == FILES


@pytest.mark.parametrize("failing", ["__1_0.distcp", "manifest.json"])
def test_a_failed_upload_keeps_the_old_checkpoint_and_is_cleared_away_in_time(bucket, saved, failing):
    target = f"{bucket}/x.ckpt"
    upload(saved[adagrad], target)

    def refuse(action, path):
        if action == "put" and path.endswith(failing):
            raise OSError("the store is down")

    def fail_then_save():
        trainer = fitted(2)
        with patch.object(Bucket, "before_change", refuse), pytest.raises(OSError, match="the store is down"):
            trainer.save_checkpoint(target)
        assert opened(target)["global_step"] == 5
        trainer.strategy.barrier()
        trainer.save_checkpoint(target)
        soon = len(keys(bucket))
        with patch("time.time", partial(lambda now: now() + 25 * 3600, time.time)):
            trainer.save_checkpoint(target)
        return soon

    # A manifest that was reported as failed might yet arrive, so its data and its claim stay for a day.
    assert on_two_ranks(fail_then_save)[0] == (2 * FILES if failing == "manifest.json" else FILES)
    assert len(keys(bucket)) == FILES


def test_other_objects_outlast_saving_and_removing(bucket, saved):
    upload(saved[adagrad], f"{bucket}/x.ckpt")
    theirs = ["project/data-2024/log.csv", f"{keys(bucket)[0].rpartition('/')[0]}/notes.txt", "x.ckpt/notes.txt"]
    for key in theirs:
        fsspec.filesystem("bucket").pipe_file(f"{bucket}/{key}", b"mine")

    def save_and_remove():
        trainer = fitted(2)
        with pytest.raises(OSError, match="something other than a checkpoint"):
            trainer.save_checkpoint(f"{bucket}/project")
        trainer.save_checkpoint(f"{bucket}/x.ckpt")
        for name in ("x.ckpt", "project", "nothing"):
            trainer.strategy.remove_checkpoint(f"{bucket}/{name}")

    on_two_ranks(save_and_remove)
    assert keys(bucket) == theirs


def test_a_changed_missing_or_replaced_object_is_named(bucket, saved):
    target, store = f"{bucket}/x.ckpt", fsspec.filesystem("bucket")
    with pytest.raises(FileNotFoundError, match=target.replace("+", r"\+")):
        opened(target)
    upload(saved[adagrad], target)
    table = opened(target)["state_dict"]["bags.embedding_bags.shared.weight"]
    (shards,) = (f"{bucket}/{key}" for key in keys(bucket) if "__1_" in key)
    store.pipe_file(shards, store.cat_file(shards)[::-1])
    with pytest.raises(ValueError, match="distcp fails its checksum"):
        opened(target)
    store.rm_file(shards)
    with pytest.raises(ValueError, match="distcp is missing"):
        opened(target)
    upload(saved[adagrad].with_name("step=10.ckpt"), target)
    with pytest.raises(OSError, match="was replaced or removed while"):
        table.clone()


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server, ThreadPoolExecutor() as threads:
        threads.submit(server.serve_forever, 0.01)
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("plugins", [list, lambda: [AsyncCheckpointIO()]], ids=["plain", "plugin"])
def test_a_checkpoint_at_an_http_address_runs_no_code_unless_it_is_trusted(saved, tmp_path, served, plugins):
    consolidate(saved[adagrad], tmp_path / "sound.ckpt")
    torch.save({**torch.load(tmp_path / "sound.ckpt"), "extra": Touches(tmp_path / "ran")}, tmp_path / "code.ckpt")

    def resume(name, **options):
        model = Toy(adagrad, seed=1)
        make_trainer(plugins=plugins()).fit(model, Positioned(), ckpt_path=f"{served}/{name}", **options)
        return weights(model)

    assert_same(resume("sound.ckpt?signature=a"), uninterrupted(adagrad))
    with pytest.raises(FileNotFoundError):
        resume("nothing.ckpt")
    with pytest.raises(pickle.UnpicklingError, match="Weights only"):
        resume("code.ckpt")
    assert not (tmp_path / "ran").exists()
    resume("code.ckpt", weights_only=False)
    assert (tmp_path / "ran").exists()
