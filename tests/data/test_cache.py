import copy
import gc
import os
import pickle
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from lightning_rec.data import DataError, TabularData


@pytest.fixture
def log(write):
    def save(rows, name="log.csv"):
        return write("clicked,user,tags\n" + "".join(f"{n % 2},u{n},a|t{n}\n" for n in range(rows)), name)

    return save


def loader(path, **options):
    # Lightning's save_hyperparameters leaves a cycle, so a dropped data module holds its entries until a collection.
    gc.collect()
    return TabularData(path, "clicked", multi_valued="tags", **options).test_dataloader()


def ids(batches):
    return [batch.sparse.values().tolist() for batch in batches]


def entries(tmp_path):
    return sorted(file.parent for file in tmp_path.glob("cache/**/records"))


@pytest.mark.parametrize("keep", [lambda it: it, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_grown_log_replaces_its_entry_only_when_no_run_uses_that(log, tmp_path, keep):
    running = keep(loader(log(50)))
    before = ids(running)
    assert ids(loader(log(51))) != before
    assert ids(running) == before
    del running
    loader(log(52))
    assert len(entries(tmp_path)) == 1


@pytest.mark.parametrize("name", ["records", "bag0", "contents.json"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:200] + b"7" * 8 + data[208:], None])
def test_a_damaged_entry_is_made_again(log, tmp_path, name, damage):
    path = log(100)
    expected = ids(loader(path))
    [entry] = entries(tmp_path)
    if damage:
        (entry / name).write_bytes(damage((entry / name).read_bytes()))
    else:
        (entry / name).unlink()
    assert ids(loader(path)) == expected
    assert not entry.exists()


def test_only_its_user_can_read_the_cache(log, tmp_path):
    loader(log(10), cache_dir=tmp_path / "mine")
    made = [tmp_path / "mine", *(tmp_path / "mine").rglob("*")]
    assert len(made) > 5
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o600, 0o700}


def test_a_link_in_place_of_the_users_folder_is_refused(log, tmp_path):
    (tmp_path / f"user-{os.getuid()}").symlink_to(tmp_path)
    with pytest.raises(DataError, match="is a link"):
        loader(log(10), cache_dir=tmp_path)


def test_files_that_the_cache_did_not_write_stay(log, tmp_path):
    loader(log(10))
    [entry] = entries(tmp_path)
    (entry.parent / "saved").mkdir()
    mine = [entry / "notes.txt", entry.parent / "saved" / "records", entry.parents[1] / "records"]
    for file in mine:
        file.write_text("mine")
    loader(log(11))
    assert not (entry / "records").exists()
    assert [file.read_text() for file in mine] == ["mine"] * 3


def test_runs_that_start_together_encode_the_file_once(log, tmp_path):
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(lambda path: ids(loader(path)), [log(3000)] * 4)
    assert others == [first] * 3
    assert len(entries(tmp_path)) == 1


def test_the_least_recently_used_entries_leave_a_full_cache(log, tmp_path):
    first, second, third = (log(100, f"{name}.csv") for name in "abc")
    kept, dropped = (loader(path).rows.encoded.folder for path in (first, second))
    os.utime(dropped / "lock", (0, 0))
    size = sum(file.stat().st_size for file in kept.iterdir())
    newest = loader(third, cache_gb=2 * size / 1e9).rows.encoded.folder
    assert entries(tmp_path) == sorted([kept, newest])
    assert ids(loader(second, cache_gb=0)) == ids(loader(first))


def test_a_run_reads_a_growing_log_as_it_was_at_the_start(log):
    data = TabularData(log(50), "clicked")
    data.setup("fit")
    log(100)
    assert len(data.val_dataloader().rows) == 10
    data.teardown("fit")
    assert len(data.val_dataloader().rows) == 20
