"""A job moves here from real TorchRec, and back."""

import shutil
import sys
from functools import cache

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from lightning_rec import cli
from lightning_rec.strategies import consolidate, to_torchrec
from lightning_rec.strategies.checkpoints import archives, shards
from lightning_rec.strategies.checkpoints.torchrec import importing
from tests.strategies.checkpoints.torchrec.jobs import Moved, TorchRecJob, go_on
from tests.support import ranks
from tests.support.toy import Loader, assert_same, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:Not all of the TorchRec checkpoint")
CASES = {"adagrad": True, "row_wise": False}
"""Whether TorchRec splits a table's columns."""


def in_torchrec(job):
    outcomes = ranks.outcomes(job)
    assert [outcome.trace for outcome in outcomes if isinstance(outcome, ranks.Failure)] == []
    return outcomes[0]


def by_name(weights):
    return dict(sorted(weights.items()))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder that a job saved after 20 steps, and its weights after 40 and after 60."""

    @cache
    def run(optimizer, splits_columns=None):
        folder = tmp_path_factory.mktemp(optimizer) / "saved"

        def job():
            job, later = TorchRecJob(optimizer, splits_columns or CASES[optimizer]), []
            job.train(range(20))
            dcp.save(job.state(), checkpoint_id=folder)
            for start in (20, 40):
                job.train(range(start, start + 20))
                later.append(by_name(job.weights()))
            return later

        return folder, *in_torchrec(job)

    return run


@pytest.mark.parametrize(("world", "sharding"), [(1, "auto"), (3, "row_wise")])
@pytest.mark.parametrize("optimizer", CASES)
def test_we_go_on_as_torchrec_does_and_it_goes_on_from_us(saved, optimizer, world, sharding, tmp_path, monkeypatch):
    folder, after_40, after_60 = saved(optimizer)
    ours, back = tmp_path / "ours.ckpt", tmp_path / "back"
    for weights in ranks.run(go_on, optimizer, world, folder, range(20, 40), ours, sharding=sharding, world=world):
        assert_same(by_name(weights), after_40)

    monkeypatch.setattr(sys, "argv", ["lightning-rec", "to-torchrec", str(ours), str(back), "--like", str(folder)])
    cli.main()

    def job():
        job = TorchRecJob(optimizer, CASES[optimizer])
        job.load(back)
        job.train(range(40, 60))
        return by_name(job.weights())

    assert_same(in_torchrec(job), after_60)


def test_large_shards_are_read_in_pieces(saved, monkeypatch):
    folder, after_40, _ = saved("adagrad")
    for module in (archives, shards, importing):
        monkeypatch.setattr(module, "BUFFER_BYTES", 100)
    assert_same(by_name(go_on("adagrad", 1, folder, range(20, 40), storage={"users": "host"})), after_40)


def test_the_sums_of_a_split_row_are_averaged_and_handed_back_to_each_block(saved, tmp_path):
    folder, *_ = saved("row_wise", True)
    trainer = make_trainer(max_steps=0)
    with pytest.warns(
        UserWarning, match=r"kept 2 row-wise sums for each row of 'net.bags.embedding_bags.films.weight'"
    ):
        trainer.fit(Moved("row_wise"), Loader([None]), ckpt_path=folder)
    trainer.save_checkpoint(tmp_path / "ours.ckpt")
    report = to_torchrec(tmp_path / "ours.ckpt", tmp_path / "back", folder)
    assert f"Copied from {folder}: 'day'.\nLeft out: nothing." in report

    def sums(source):
        dcp_to_torch_save(source, tmp_path / "whole.pt")
        flat = torch.utils._pytree.tree_flatten_with_path(torch.load(tmp_path / "whole.pt"))[0]
        return next(value for path, value in flat if "films.momentum1" in path[-1].key).view(2, -1)

    torch.testing.assert_close(sums(tmp_path / "back"), sums(folder).mean(0).expand(2, -1))


def test_another_optimizer_is_refused_both_ways(saved, tmp_path):
    (adagrad, *_), (row_wise, *_) = saved("adagrad"), saved("row_wise")
    with pytest.raises(ValueError, match=r"'users' has the state \{'sum': \(61, 1\)\}, but Adagrad needs"):
        go_on("adagrad", 1, row_wise, range(1))
    go_on("adagrad", 1, adagrad, range(1), tmp_path / "ours.ckpt")
    with pytest.raises(ValueError, match=r"has the shape \(\d+,( 1)?\) in TorchRec's job, but \(\d+, 8\)"):
        to_torchrec(tmp_path / "ours.ckpt", tmp_path / "back", row_wise)
    with pytest.raises(FileExistsError, match=r"exists\. Name a new local folder"):
        to_torchrec(tmp_path / "ours.ckpt", adagrad, adagrad)
    with pytest.raises(ValueError, match="Only a Trainer with that strategy reads it, as ckpt_path"):
        consolidate(adagrad, tmp_path / "whole.ckpt")
    assert [path.name for path in tmp_path.iterdir()] == ["ours.ckpt"]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("__1_0.distcp", lambda file: file.unlink(), "__1_0.distcp is missing"),
        ("__1_0.distcp", lambda file: file.write_bytes(file.read_bytes()[:-500]), "is cut short or changed"),
        (".metadata", lambda file: file.write_bytes(file.read_bytes()[:-500]), ".metadata cannot be read"),
        (".metadata", lambda file: file.write_bytes(b"cos\ngetcwd\n(tR."), "asks for os.getcwd"),
        (".metadata", lambda file: file.unlink(), "but not their index"),
    ],
)
def test_a_damaged_folder_is_named(saved, name, damage, message, tmp_path):
    damage(shutil.copytree(saved("adagrad")[0], tmp_path / "copy") / name)
    with pytest.raises(ValueError, match=f"damaged or incomplete: .*{message}"):
        go_on("adagrad", 1, tmp_path / "copy", range(1))
