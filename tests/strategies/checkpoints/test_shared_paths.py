"""We delete only what we wrote, and nothing that another live run is using."""

import gc
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from lightning_rec.strategies import consolidate
from lightning_rec.strategies.checkpoints import atomic, saving
from lightning_rec.strategies.checkpoints.location import Location
from lightning_rec.strategies.checkpoints.manifest import Manifest
from tests.strategies.checkpoints.resuming import adagrad, fitted, opened, train, uninterrupted
from tests.support.ranks import Failure, outcomes, run
from tests.support.toy import Toy, assert_same, this_rank

TABLE = "bags.embedding_bags.shared.weight"


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def save_copy(source, target):
    """Commit a directory as a save does, in one process."""
    with closing(atomic.Staging(Location.of(target))) as staging:
        manifest, folder = Manifest.read(source), staging.make_data_folder()
        shutil.copytree(source / manifest.folder, folder, dirs_exist_ok=True)
        staging.commit_directory(Manifest(folder.name, manifest.files))


@pytest.mark.parametrize(
    "theirs",
    [["data-2024/log.csv"], ["manifest.json"], ["data-202401011200/__0_0.distcp", "train.py"], [".metadata"]],
    ids=lambda names: names[0],
)
def test_a_folder_of_the_users_is_never_saved_over_or_removed(saved, tmp_path, theirs):
    def save_and_remove(world):
        trainer = fitted(world)
        with pytest.raises(OSError, match="something other than a checkpoint"):
            trainer.save_checkpoint(tmp_path / "out")
        trainer.strategy.remove_checkpoint(tmp_path / "out")

    plant(tmp_path / "out", *theirs)
    save_and_remove(1)
    run(save_and_remove, 2)
    with pytest.raises(OSError, match="something other than a checkpoint"):
        consolidate(saved[adagrad], tmp_path / "out")
    assert (os.listdir(tmp_path), files(tmp_path / "out")) == (["out"], theirs)


@pytest.mark.parametrize("name", ["notes.txt", "{data}/notes.txt", "data-0123456789ab/unsharded.pt", "data-1/a"])
def test_files_put_inside_a_checkpoint_outlast_it(saved, copied, name):
    plant(copied, name := name.format(data=Manifest.read(copied).folder))
    with pytest.raises(OSError, match="no part of the checkpoint"):
        consolidate(copied, copied)
    save_copy(saved[adagrad].with_name("step=10.ckpt"), copied)
    assert (opened(copied)["global_step"], len(files(copied))) == (10, 6)
    saving.remove(Location.of(copied))
    assert files(copied.parent) == [f"{copied.name}/{name}"]


def test_what_a_link_leads_to_is_left_alone(saved, copied, tmp_path):
    before, link, linked_data = files(copied), tmp_path / "link.ckpt", tmp_path / "linked-data.ckpt"
    folder = Manifest.read(copied).folder
    actions = [
        lambda path: save_copy(saved[adagrad], path),
        lambda path: saving.remove(Location.of(path)),
        lambda path: consolidate(path, path),
    ]
    for action in actions:
        link.symlink_to(copied)
        action(link)
        assert not link.is_symlink()
        saving.remove(Location.of(link))
    for action in actions[:2]:
        linked_data.mkdir()
        shutil.copy(copied / "manifest.json", linked_data)
        (linked_data / folder).symlink_to(copied / folder)
        action(linked_data)
        shutil.rmtree(linked_data)
    assert (os.listdir(tmp_path), files(copied)) == ([copied.name], before)


def test_a_save_that_begins_and_ends_during_another_leaves_it_to_finish(tmp_path):
    target = tmp_path / "last.ckpt"

    class Overlap:
        def __reduce__(self):
            saving.save_file({"state_dict": {}, "global_step": -1}, Location.of(target))
            return set, ()

    def save(world):
        trainer = fitted(world, steps=world)
        trainer.lightning_module.on_save_checkpoint = lambda checkpoint: checkpoint.update(overlap=Overlap())
        trainer.save_checkpoint(target)

    for world in (1, 2):
        run(save, world, world=world)
        assert (os.listdir(tmp_path), opened(target)["global_step"]) == ([target.name], world)


def test_loads_among_racing_saves_each_get_one_whole_checkpoint(saved, copied):
    sources = {step: saved[adagrad].with_name(f"step={step}.ckpt") for step in (5, 10)}
    tables = {step: opened(source)["state_dict"][TABLE].clone() for step, source in sources.items()}
    with ThreadPoolExecutor() as threads:
        savers = [threads.submit(lambda s=s: [save_copy(s, copied) for _ in range(15)]) for s in sources.values()]
        for _ in range(15):
            checkpoint = opened(copied)
            assert torch.equal(checkpoint["state_dict"][TABLE].clone(), tables[checkpoint["global_step"]])
    assert [len(saver.result()) for saver in savers] == [15, 15]
    assert os.listdir(copied.parent) == [copied.name]


@pytest.mark.parametrize("form", ["directory", "file"])
def test_a_load_gives_the_checkpoint_that_it_began_with_when_that_is_replaced(saved, copied, form):
    class Interrupted(Toy):
        def on_load_checkpoint(self, checkpoint):
            if this_rank() == 0:
                save_copy(saved[adagrad].with_name("step=10.ckpt"), copied)
            self.trainer.strategy.barrier()

    if form == "file":
        consolidate(copied, copied)
    for result in run(lambda: train(Interrupted(adagrad, seed=1), 2, "column_wise", copied)):
        assert_same(result, uninterrupted(adagrad))


def test_a_checkpoints_files_are_closed_with_its_last_tensor(copied):
    def held():
        links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        return [link for link in links if link.startswith(str(copied))]

    gc.disable()
    try:
        checkpoint = opened(copied)
        assert held()
        del checkpoint
        assert not held()
    finally:
        gc.enable()


def test_ranks_that_see_different_checkpoints_at_one_path_are_refused(saved):
    def resume():
        with pytest.raises(OSError, match="The ranks see different checkpoints"):
            train(Toy(adagrad), 2, resume=saved[adagrad].with_name(f"step={5 + 5 * this_rank()}.ckpt"))

    run(resume)


@pytest.mark.parametrize("renames", [1, 2, 4])
def test_the_next_save_clears_what_a_kill_left_inside_the_checkpoint(saved, copied, renames):
    def killed():
        countdown = iter(range(renames, -1, -1))
        sys.addaudithook(lambda event, _: event == "os.rename" and not next(countdown) and os._exit(9))
        save_copy(saved[adagrad], copied)

    assert outcomes(killed, world=1) == [Failure("exit", "9")]
    assert len(files(copied)) > 5
    save_copy(saved[adagrad], copied)
    assert (len(files(copied.parent)), len(os.listdir(copied))) == (5, 2)


def test_another_hosts_unfinished_save_is_left_for_a_day(saved, copied):
    # Its lock may be one that this host cannot see.
    with patch("socket.gethostname", lambda: "another"):
        staging = atomic.Staging(Location.of(copied))
    staging._lock.close()
    save_copy(saved[adagrad], copied)
    assert staging.scratch.exists()
    with patch("time.time", return_value=time.time() + 25 * 3600):
        save_copy(saved[adagrad], copied)
    assert os.listdir(copied.parent) == [copied.name]
