"""One rank fails, or is signalled, in a run whose ranks were started for it."""

import os
import signal
import time

import pytest
from lightning.pytorch.callbacks import Callback, ModelCheckpoint, OnExceptionCheckpoint

from lightning_rec.strategies.failures import heartbeat
from tests.strategies.checkpoints.resuming import Positioned, adagrad, train, uninterrupted
from tests.support.ranks import Failure, outcomes, run
from tests.support.toy import Toy, assert_same, make_batches, make_trainer, this_rank

LIMIT = 60
"""Seconds. A rank that is left waiting would wait for the process group's 30 minutes."""


class At(Callback):
    """Does something on some ranks, before one batch."""

    def __init__(self, batch, ranks, action):
        self.batch, self.ranks, self.action = batch, ranks, action

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == self.batch and trainer.global_rank in self.ranks:
            self.action()


def fail():
    raise ArithmeticError("the cause")


def send(number):
    return lambda: os.kill(os.getpid(), number)


def impatient():
    """Shorten the waits in a process that was started for one test."""
    heartbeat._INTERVAL, heartbeat._TO_FOLLOW, heartbeat._TO_NOTICE = 0.05, 0.5, 0.5


def fit_with(callbacks, world=2, logs=None, loader=Positioned, patient=True):
    if not patient:
        impatient()
    if logs is not None:
        os.dup2(os.open(logs / str(this_rank()), os.O_WRONLY | os.O_CREAT), 2)
    trainer = make_trainer(
        world, strategy={"sharding": "row_wise"}, callbacks=callbacks, enable_checkpointing=True, default_root_dir=logs
    )
    trainer.fit(Toy(adagrad), loader(world))


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_exception_in_one_step_ends_the_other_rank_with_the_cause(tmp_path, culprit):
    results = outcomes(fit_with, [At(3, [culprit], fail)], logs=tmp_path, patient=culprit == 1, time_limit=LIMIT)
    assert (results[culprit].kind, results[culprit].message) == ("ArithmeticError", "the cause")
    assert isinstance(results[1 - culprit], Failure)
    assert f"Rank {culprit} raised ArithmeticError: the cause" in results[1 - culprit].message


def test_an_exception_in_one_loader_is_raised_on_every_rank(tmp_path):
    class Failing(Positioned):
        def __iter__(self):
            for index, batch in enumerate(super().__iter__()):
                yield fail() if (index, self.rank) == (3, 1) else batch

    for result in outcomes(fit_with, [], logs=tmp_path, loader=Failing, time_limit=LIMIT):
        assert "the cause" in result.message


@pytest.mark.parametrize(
    ("culprit", "action", "cause"),
    [
        (2, fail, "Rank 2 raised ArithmeticError: the cause"),
        (2, send(signal.SIGKILL), "Rank 2 is gone"),
        (0, send(signal.SIGKILL), "Rank 0 is gone"),
    ],
    ids=["raised", "killed", "first killed"],
)
def test_ranks_that_get_no_connection_error_are_ended_too(tmp_path, culprit, action, cause):
    # As under NCCL, where a collective blocks without noticing that a peer has gone.
    others = [rank for rank in range(3) if rank != culprit]
    callbacks = [At(3, [culprit], action), At(3, others, lambda: time.sleep(600))]
    results = outcomes(fit_with, callbacks, 3, logs=tmp_path, patient=False, world=3, time_limit=LIMIT)
    for rank in others:
        assert results[rank] == Failure("exit", "1")
        assert cause in (tmp_path / str(rank)).read_text()


def test_ranks_that_raised_together_stay_alive_and_can_save_and_train_again(tmp_path):
    def recover():
        heartbeat._TO_NOTICE = 0.1
        trainer = make_trainer(2, strategy={"sharding": "row_wise"}, callbacks=[At(3, [0, 1], fail)])
        with pytest.raises(ArithmeticError):
            trainer.fit(Toy(adagrad), Positioned(2))
        time.sleep(heartbeat._TO_FOLLOW + heartbeat._TO_NOTICE + 2 * heartbeat._INTERVAL)
        trainer.save_checkpoint(tmp_path / "caught.ckpt")
        return train(Toy(adagrad), 2, "row_wise")

    for result in outcomes(recover, time_limit=LIMIT):
        assert_same(result, uninterrupted(adagrad))
    assert (tmp_path / "caught.ckpt" / "manifest.json").exists()


def test_an_on_exception_checkpoint_on_one_rank_is_skipped_and_spoils_no_earlier_one(tmp_path):
    folder = tmp_path / "checkpoints"
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=5, save_last="link", save_on_exception=True)
    # A rank that went on would hear of the exception, and raise it too.
    callbacks = [saver, OnExceptionCheckpoint(folder), At(7, [0], fail), At(7, [1], lambda: time.sleep(600))]
    results = outcomes(fit_with, callbacks, logs=tmp_path, patient=False, time_limit=LIMIT)
    assert results[0].message == "the cause"
    assert "was not saved" in (tmp_path / "0").read_text()
    assert sorted(os.listdir(folder)) == ["last.ckpt", "step=5.ckpt"]
    assert_same(train(Toy(adagrad, seed=1), resume=folder / "last.ckpt"), uninterrupted(adagrad))


def test_an_on_exception_checkpoint_is_whole_if_the_other_rank_hears_of_the_exception_before_its_update(tmp_path):
    results = outcomes(fit_with, [OnExceptionCheckpoint(tmp_path), At(7, [0], fail)], logs=tmp_path, time_limit=LIMIT)
    assert [result.kind for result in results] == ["ArithmeticError"] * 2
    resumed = train(Toy(adagrad, seed=1), resume=tmp_path / "on_exception.ckpt", max_steps=7)
    assert_same(resumed, uninterrupted(adagrad, steps=7))


def test_a_declined_save_leaves_the_checkpoint_callback_as_it_was(tmp_path):
    def fail_around_an_update():
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_last="link", save_on_exception=True)
        model, seen = Toy(adagrad), []

        def hook(*_):
            if model.trainer.fit_loop.epoch_loop.batch_idx == 7:
                seen.append(dict(vars(saver)))
                fail()

        # Rank 0 has not counted the step yet, and rank 1 has.
        if this_rank():
            model.on_train_batch_end = hook
        else:
            model.optimizer_step = lambda *args: (Toy.optimizer_step(model, *args), hook())
        trainer = make_trainer(2, strategy={"sharding": "row_wise"}, callbacks=[saver], enable_checkpointing=True)
        with pytest.warns(UserWarning, match="was not saved"), pytest.raises(ArithmeticError):
            trainer.fit(model, Positioned(2))
        assert [vars(saver)] == seen
        train(Toy(adagrad), 2, resume="last", callbacks=[saver], enable_checkpointing=True)

    run(fail_around_an_update, time_limit=LIMIT)
    assert os.readlink(tmp_path / "last.ckpt") == "step=10.ckpt"


@pytest.mark.parametrize(("batch", "ranks"), [(3, [0]), (3, [1]), (3, [0, 1])])
def test_sigterm_stops_all_ranks_at_one_step_with_a_checkpoint_that_resumes(tmp_path, batch, ranks):
    callbacks = [OnExceptionCheckpoint(tmp_path), At(batch, ranks, send(signal.SIGTERM))]
    results = outcomes(fit_with, callbacks, logs=tmp_path, time_limit=LIMIT)
    assert [result.kind for result in results] == ["SIGTERMException"] * 2
    assert_same(train(Toy(adagrad, seed=1), resume=tmp_path / "on_exception.ckpt"), uninterrupted(adagrad))


@pytest.mark.parametrize("hook", ["on_validation_batch_start", "on_train_epoch_end"])
def test_sigterm_outside_a_training_step_stops_all_ranks(hook):
    class Validated(Toy):
        def validation_step(self, batch, batch_idx):
            self.loss(batch)

    def terminated():
        callback = Callback()
        setattr(callback, hook, lambda *_: this_rank() == 1 and send(signal.SIGTERM)())
        options = {"callbacks": [callback], "max_epochs": 3, "num_sanity_val_steps": 0}
        trainer = make_trainer(2, strategy={"sharding": "row_wise"}, **options)
        trainer.fit(Validated(), make_batches(this_rank(), 2), make_batches(this_rank(), 4))

    assert [result.kind for result in outcomes(terminated, time_limit=LIMIT)] == ["SIGTERMException"] * 2


def test_slurms_requeue_signal_saves_between_steps_and_hpc_resumes_from_there(tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/requeued\n')
    scontrol.chmod(0o755)

    def under_slurm():
        rank = str(this_rank())
        os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_JOB_NAME="job", SLURM_JOB_ID="7")
        os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", PATH=str(tmp_path))
        fit_with([At(3, [1], send(signal.SIGUSR1))], logs=tmp_path)

    assert outcomes(under_slurm, time_limit=LIMIT) == [None, None]
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    assert_same(train(Toy(adagrad, seed=1), resume="hpc", default_root_dir=tmp_path), uninterrupted(adagrad))
