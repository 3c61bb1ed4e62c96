import tracemalloc
from dataclasses import replace
from itertools import islice

import pytest
import torch

from lightning_rec.data import DataError, TabularData, loader
from lightning_rec.data.encoded import split
from lightning_rec.data.encoding import Encoding


@pytest.fixture
def numbered(write, monkeypatch):
    """Makes data whose rows can be told apart, and that spans many blocks and windows."""
    monkeypatch.setattr(split, "BLOCK_ROWS", 16)
    monkeypatch.setattr(loader, "WINDOW_BLOCKS", 4)

    def make(count, **options):
        text = "".join(f"{n},u{n},{'|'.join(str(n + k) for k in range(n % 4))},{n % 2}\n" for n in range(count))
        return TabularData(write("n,user,tags,y\n" + text, f"{count}.csv"), "y", "n", "tags", **options)

    return make


def rows(*batches):
    """Each row of the batches, as a tuple of all that it holds."""
    return [
        (number, label, *(tuple(bag.tolist()) for bag in bags))
        for dense, sparse, labels in batches
        for number, label, *bags in zip(
            dense[:, 0].tolist(),
            labels.tolist(),
            *(feature.to_dense() for feature in sparse.to_dict().values()),
            strict=True,
        )
    ]


def test_the_last_fifth_validates_in_order(numbered):
    data = numbered(500, batch_size=48, shuffle=False)
    everything = rows(*data.test_dataloader())
    assert everything == sorted(set(everything))
    assert rows(*data.train_dataloader()) == everything[:400]
    assert rows(*data.val_dataloader()) == everything[400:]


def test_each_epoch_shuffles_all_the_training_rows_anew(numbered):
    data = numbered(501, batch_size=100)
    train = data.train_dataloader()
    first = rows(*train)
    train.set_epoch(1)
    second = rows(*train)
    in_order = rows(*data.test_dataloader())[:401]
    assert sorted(first) == sorted(second) == in_order
    assert first != second
    assert first == rows(*data.train_dataloader())
    places = torch.tensor([in_order.index(row) for row in first])
    assert (places.diff() == 1).float().mean() < 0.1
    assert places[:200].max() > 300


@pytest.mark.parametrize(("count", "world"), [(200, 2), (201, 2), (202, 3), (203, 3), (239, 7), (5, 4)])
def test_ranks_get_equal_counts_of_batches_that_join_to_one_ranks(numbered, count, world):
    alone = replace(numbered(count, batch_size=20, val_fraction=0).train_dataloader(), training=False)
    ranks = [replace(alone, rank=rank, world_size=world) for rank in range(world)]
    steps = list(zip(*ranks, strict=True))
    assert len(steps) == len(ranks[0])
    assert all(len(batch.labels) for step in steps for batch in step)
    assert [row for step in steps for row in rows(*step)] == rows(*alone)
    assert len(set(rows(*alone))) == count


def test_a_position_resumes_on_another_number_of_ranks(numbered):
    data = numbered(500, batch_size=30)
    whole, interrupted = data.train_dataloader(), data.train_dataloader()
    whole.set_epoch(3)
    interrupted.set_epoch(3)
    before = rows(*islice(interrupted, 5))
    ranks = [replace(whole, seed=99, rank=rank, world_size=2) for rank in range(2)]
    for rank in ranks:
        rank.load_state_dict(interrupted.state_dict())
        rank.set_epoch(3)
    assert before + [row for step in zip(*ranks, strict=True) for row in rows(*step)] == rows(*whole)


def test_a_position_within_an_epoch_refuses_another_batch_size(numbered):
    train = numbered(500, batch_size=30).train_dataloader()
    next(iter(train))
    other = replace(train, batch_size=40)
    other.load_state_dict(train.state_dict())
    with pytest.raises(DataError, match="batch_size=30, and this run has 40"):
        next(iter(other))
    other.load_state_dict(train.state_dict())
    other.set_epoch(1)
    assert len(rows(*other)) == 400


def test_rows_too_few_to_split_go_to_every_rank(numbered):
    data = numbered(10, batch_size=7)
    for alone, last in ((data.val_dataloader(), 0), (data.train_dataloader(), 1)):
        for rank in range(3):
            shared = replace(alone, rank=rank, world_size=3)
            assert rows(list(shared)[last]) == rows(list(alone)[last])
            assert shared.loss_weight(last) == 1


def test_bags_too_long_to_hold_a_window_of_give_the_same_batches(numbered, monkeypatch):
    train = numbered(500, batch_size=30).train_dataloader()
    held = rows(*train)
    monkeypatch.setattr(loader, "WINDOW_BAG_BYTES", 0)
    assert rows(*train) == held


@pytest.mark.parametrize(
    "spell",
    [str, lambda day: f"2024-01-{day + 1:02}", lambda day: f"2024-01-{day + 1:02}T{day % 2 + 9:02}:00:00+01:00"],
)
def test_the_latest_rows_validate_by_a_time_column(write, monkeypatch, spell):
    monkeypatch.setattr(split, "BLOCK_ROWS", 16)
    monkeypatch.setattr(loader, "WINDOW_BLOCKS", 2)
    days = [n * 7 % 20 if n < 160 else n % 3 for n in range(200)]  # some blocks have no row that validates
    path = write("n,user,day,y\n" + "".join(f"{n},u{n},{spell(day)},{n % 2}\n" for n, day in enumerate(days)))
    data = TabularData(path, "y", "n", time="day", batch_size=7)
    assert data.encoding.sparse_keys == ["user"]
    everything = rows(*data.test_dataloader())
    assert rows(*data.val_dataloader()) == [row for row, day in zip(everything, days, strict=True) if day >= 15]
    assert sorted(rows(*data.train_dataloader())) == [r for r, day in zip(everything, days, strict=True) if day < 15]


def test_labels_weights_and_groups_stay_with_their_rows(write):
    text = "".join(f"{n},u{n % 5},{n % 2},{'yes' if n % 3 else 'no'},{n / 2}\n" for n in range(50))
    data = TabularData(write("n,user,a,b,w\n" + text), ["b", "a"], "n", weight="w", group="user", val_fraction=0)
    [(dense, sparse, labels, weights, groups)] = data.train_dataloader()
    places = dense[:, 0].argsort().argsort()
    assert labels.tolist() == [[n % 3 > 0, n % 2] for n in places.tolist()]
    assert torch.equal(weights, places / 2)
    assert torch.equal(groups[:, None] == groups, places[:, None] % 5 == places % 5)
    assert sparse.keys() == ["user"]


def test_an_epoch_holds_only_a_window_of_the_file(numbered, monkeypatch):
    monkeypatch.setattr(split, "BLOCK_ROWS", 128)
    train = numbered(50_000, val_fraction=0).train_dataloader()
    next(iter(train))
    tracemalloc.start()
    try:
        served = sum(len(batch.labels) for batch in train)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert served == 50_000
    assert peak < (train.rows.encoded.folder / "records").stat().st_size / 8


def test_an_encoding_of_another_version_is_refused(numbered):
    encoding = numbered(10).encoding
    assert Encoding.from_dict(encoding.to_dict()) == encoding
    with pytest.raises(DataError, match="version 2"):
        Encoding.from_dict(encoding.to_dict() | {"version": 2})
