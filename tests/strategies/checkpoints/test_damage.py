"""A save that fails leaves a whole checkpoint, and a checkpoint that is not whole is refused."""

import json
import os
import pickle
import random
import re
import resource
import shutil
import sys
import zlib
from contextlib import closing

import pytest
import torch

from lightning_rec.strategies import consolidate
from lightning_rec.strategies.checkpoints import atomic
from lightning_rec.strategies.checkpoints.location import Location
from lightning_rec.strategies.checkpoints.manifest import Digest, Manifest
from tests.strategies.checkpoints.kills import kill_and_check
from tests.strategies.checkpoints.resuming import Positioned, Touches, adagrad, opened, train
from tests.support.ranks import outcomes, run
from tests.support.toy import Toy, assert_same, make_trainer, this_rank, weights


def test_kills_at_random_moments_of_a_save_leave_the_old_checkpoint_or_the_new(tmp_path):
    assert kill_and_check(4, tmp_path).total() == 4


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_checkpoint_is_whole_before_each_file_operation_of_every_kind_of_overwrite(saved, tmp_path, can_exchange):
    directories = {5: saved[adagrad], 10: saved[adagrad].with_name("step=10.ckpt")}
    for step, directory in directories.items():
        consolidate(directory, tmp_path / str(step))
    target = tmp_path / "target.ckpt"

    def overwrite_in_turn():
        seen, watching = [], False

        def look(event, _):
            if watching and event in ("ctypes.dlopen", "os.rename", "os.remove", "os.rmdir"):
                seen.append(opened(target)["global_step"])

        # An audit hook cannot be removed, so this runs in a process of its own.
        sys.addaudithook(look)
        atomic._RENAME_EXCHANGE = atomic._RENAME_EXCHANGE if can_exchange else 2**20
        target.symlink_to(directories[5])
        for form, step in [("directory", 10), ("directory", 5), ("file", 10), ("file", 5), ("directory", 10)]:
            with closing(atomic.Staging(Location.of(target))) as staging:
                if form == "directory":
                    manifest, folder = Manifest.read(directories[step]), staging.make_data_folder()
                    shutil.copytree(directories[step] / manifest.folder, folder, dirs_exist_ok=True)
                    watching = True
                    staging.commit_directory(Manifest(folder.name, manifest.files))
                else:
                    shutil.copy(tmp_path / str(step), staging.scratch / "file")
                    watching = True
                    staging.commit_file(staging.scratch / "file")
            watching = False
            assert (seen[0], seen[-1], target.is_dir()) == (15 - step, step, form == "directory")
            seen.clear()
        return len(os.listdir(target))

    assert outcomes(overwrite_in_turn, world=1) == [2]
    assert sorted(os.listdir(tmp_path)) == ["10", "5", "target.ckpt"]
    assert opened(directories[5])["global_step"] == 5


@pytest.mark.parametrize(("world", "full_on"), [(1, 0), (2, 0), (2, 1)])
def test_a_full_disk_is_an_error_on_every_rank_and_leaves_the_old_checkpoint(copied, world, full_on):
    def save_with_no_room():
        trainer = make_trainer(world, strategy={"sharding": "row_wise"}, max_steps=1)
        trainer.fit(Toy(adagrad), Positioned(world))
        if this_rank() == full_on:
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        trainer.save_checkpoint(copied)

    for result in outcomes(save_with_no_room, world=world):
        assert result.kind == "OSError"
        assert re.search(f"Could not save the checkpoint {copied}.*File too large", result.message)
    assert opened(copied)["global_step"] == 5
    assert os.listdir(copied.parent) == [copied.name]


def test_ranks_with_no_shared_file_system_and_a_folder_of_other_files_are_refused(tmp_path):
    def save():
        (own := tmp_path / str(this_rank())).mkdir()
        os.chdir(own)
        trainer = make_trainer(2, max_steps=1)
        trainer.fit(Toy(), Positioned(2))
        # One path, which leads each process to a folder of its own.
        with pytest.raises(OSError, match="file system that all nodes share"):
            trainer.save_checkpoint("/proc/self/cwd/x.ckpt")
        with pytest.raises(OSError, match="holds something other than a checkpoint"):
            trainer.save_checkpoint(tmp_path)

    assert outcomes(save) == [None, None]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["0", "1"]


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 0x10]) + content[place + 1 :]


def test_any_file_that_is_flipped_cut_short_or_missing_is_refused_by_name(copied):
    generator, files = random.Random(0), [path for path in copied.rglob("*") if path.is_file()]
    assert len(files) == 5
    for path in sorted(files):
        content = path.read_bytes()
        places = [generator.randrange(len(content) - 1) for _ in range(20)]
        for broken in [*(flipped(content, place) for place in places), content[:-9], b"", None]:
            path.unlink() if broken is None else path.write_bytes(broken)
            with pytest.raises(ValueError, match=f"checkpoint {copied} (is damaged|has format)"):
                opened(copied)
        path.write_bytes(content)
    assert opened(copied)["global_step"] == 5


def test_a_flipped_byte_in_one_file_is_refused_or_harmless(copied, tmp_path):
    consolidate(copied, path := tmp_path / "one.ckpt")
    generator, content, whole = random.Random(0), path.read_bytes(), torch.load(path)["state_dict"]
    refusals = []
    for broken in [content[:-30], *(flipped(content, generator.randrange(len(content))) for _ in range(100))]:
        path.write_bytes(broken)
        try:
            # Some bytes of an archive are padding.
            assert_same(opened(path)["state_dict"], whole, tolerance=0)
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > 70
    assert all(f"checkpoint {path} is damaged" in message for message in refusals)


def test_damage_that_one_rank_finds_stops_all_before_a_weight_changes(copied):
    (shards,) = copied.glob("data-*/__1_*")
    shards.write_bytes(flipped(shards.read_bytes(), 1000))

    def resume():
        with pytest.raises(ValueError, match=f"{shards.name} fails its checksum"):
            train(model := Toy(adagrad, seed=1), 2, "row_wise", copied)
        return weights(model)

    for result in run(resume):
        assert_same(result, weights(Toy(seed=1)), tolerance=0)


def test_a_folder_that_is_no_checkpoint_is_called_what_it_is(copied, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/manifest.json").write_text('{"name": "app", "format": "zip"}')
    kinds = {
        tmp_path / "app": "no manifest.json of rec_sharded's",
        tmp_path: f"folder of checkpoints. Give one of them, such as {copied}",
        next(copied.glob("data-*")): f"one part of a checkpoint. Give {copied}",
    }
    for folder, kind in kinds.items():
        with pytest.raises(ValueError, match=kind):
            train(Toy(), resume=folder)


def test_a_model_on_meta_does_not_bury_the_cause(copied):
    (copied / "manifest.json").unlink()
    with pytest.raises(ValueError, match="is damaged"):
        train(Toy(adagrad, device=torch.device("meta")), resume=copied)


def test_a_later_format_is_refused_in_both_forms(copied, tmp_path):
    consolidate(copied, one := tmp_path / "one.ckpt")
    torch.save({**torch.load(one), "lightning_rec": {"format": 3}}, one)
    (copied / "manifest.json").write_text(json.dumps({"format": 3}))
    for path in (copied, one):
        with pytest.raises(ValueError, match="has format 3, but this release reads up to 2"):
            train(Toy(adagrad), resume=path)


@pytest.mark.parametrize("name", ["unsharded.pt", ".metadata", "__1_0.distcp", "one file"])
def test_weights_only_holds_for_every_file(copied, tmp_path, name):
    marker, manifest = tmp_path / "ran", Manifest.read(copied)
    path = copied / manifest.folder / name
    if name == "one file":
        consolidate(copied, path := tmp_path / "one.ckpt")
    if name == ".metadata":
        path.write_bytes(pickle.dumps(Touches(marker)))
    elif name.endswith("distcp"):
        metadata = pickle.loads(path.with_name(".metadata").read_bytes())
        torch.save(Touches(marker), path)
        for place in metadata.storage_data.values():
            if place.relative_path == name:
                place.offset, place.length = 0, path.stat().st_size
        path.with_name(".metadata").write_bytes(pickle.dumps(metadata))
    else:
        torch.save({**torch.load(path), "extra": Touches(marker)}, path)
    contents = {file.name: file.read_bytes() for file in (copied / manifest.folder).iterdir()}
    files = {file: Digest(len(content), zlib.crc32(content)) for file, content in contents.items()}
    (copied / "manifest.json").write_text(Manifest(manifest.folder, files).text())

    def resume(**options):
        checkpoint = path if name == "one file" else copied
        make_trainer(max_steps=6).fit(Toy(adagrad), Positioned(), ckpt_path=checkpoint, **options)

    for options in ({}, {"weights_only": True}):
        with pytest.raises(
            (pickle.UnpicklingError, RuntimeError, ValueError), match=r"Weights only|no checkpoint needs"
        ):
            resume(**options)
    assert not marker.exists()
    if name in ("unsharded.pt", "one file"):
        resume(weights_only=False)
        assert marker.exists()
