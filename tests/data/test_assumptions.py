"""What is assumed about the columns that the user does not name, and what a later file keeps of it."""

import logging
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_rec.data import DataError, TabularData
from lightning_rec.data.encoding import Encoding
from lightning_rec.data.rows import encode_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def log(write):
    draw = random.Random(0)
    ages = [draw.randrange(18, 80) for _ in range(400)]
    rows = [(int(draw.random() < age / 80), draw.randrange(50), age, n, draw.random()) for n, age in enumerate(ages)]
    return write("y,user,age,serial,price\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))


def test_real_numbers_are_numeric_and_a_telling_count_is_both(log, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    data = TabularData(log, "y")
    data.setup("fit")
    assert (list(data.encoding.numeric), data.encoding.sparse_keys) == (["age", "price"], ["age", "serial", "user"])
    assert "real numbers: price" in caplog.text
    assert "tells of the label: age (" in caplog.text
    assert "user (50 values, a table of 4,096)" in caplog.text


def test_a_column_that_is_both_may_later_hold_text(log, write):
    data = TabularData(write("user,age,serial,price\n1,unknown,2,0.5\n", "new.csv"))
    data.encoding = TabularData(log, "y").encoding
    [batch] = data.predict_dataloader()
    row = encode_rows(data.encoding, [{"user": 1, "age": "unknown", "serial": 2, "price": 0.5}])
    assert batch.dense[0, 0] == 0
    assert torch.equal(batch.dense, row.dense)


def test_real_numbers_are_hashed_only_with_a_warning_or_by_name(log, write):
    with pytest.warns(UserWarning, match=r"'price' is hashed as ids.*--data.numeric"):
        TabularData(log, "y", numeric="age").setup("fit")
    with pytest.warns(UserWarning, match="but also '#DIV/0!'"):
        TabularData(write(log.read_text() + "1,1,20,1,#DIV/0!\n", "other.csv"), "y").setup("fit")
    named = TabularData(log, "y", categorical="price,age")
    named.setup("fit")
    assert not named.encoding.numeric


@pytest.mark.parametrize(
    ("cells", "message", "kept"),
    [
        (["1.23457E+18", "1.23458E+18"], "rounded", True),
        ([2.0**60, 7.0], "rounded", True),
        (pa.array([2.0**25, 7.0], pa.float32()), "rounded", True),
        ([[0.5], [0.25]], "vectors of floats", False),
        ([{"a": 1}, {"a": 2}], "nested", False),
    ],
)
def test_a_column_that_is_no_good_as_ids_is_reported(tmp_path, cells, message, kept):
    pq.write_table(pa.table({"y": [0, 1], "user": ["a", "b"], "x": cells}), tmp_path / "log.parquet")
    for _ in ("encoded", "from the cache"):
        data = TabularData(tmp_path / "log.parquet", "y")
        with pytest.warns(UserWarning, match=f"'x'.*{message}"):
            data.setup("fit")
        assert ("x" in data.encoding.table_rows) == kept


def test_a_later_file_is_read_as_the_first_was(write):
    def saved(*rows):
        return "\n".join(["y\tquery\tprice", *rows]).encode("cp1252")

    first = TabularData(write(saved('1\t"é"\t1.234', "0\té\t2,5")), "y", quote="", charset="cp1252", val_fraction=0)
    later = TabularData(write(saved('1\t"é"\t1.234'), "later.tsv"))
    later.encoding = Encoding.from_dict(first.encoding.to_dict())
    [expected], [batch] = first.predict_dataloader(), later.predict_dataloader()
    assert torch.equal(batch.dense, expected.dense[:1])
    assert torch.equal(batch.dense, encode_rows(later.encoding, [{"query": None, "price": "1.234"}]).dense)
    assert torch.equal(batch.sparse.values(), expected.sparse.values()[:1])


@pytest.mark.parametrize(
    "option", [{"numeric": "user"}, {"ignored": "price"}, {"multi_valued": "user"}, {"positive": 0}, {"label": "user"}]
)
def test_an_option_that_the_trained_encoding_cannot_follow_is_refused(log, option):
    data = TabularData(log, **option)
    data.encoding = TabularData(log, "y").encoding
    with pytest.raises(DataError, match=f"--data.{next(iter(option))} .* but the model was trained"):
        data.train_dataloader()


def test_a_new_column_in_a_file_to_train_on_is_reported(log):
    data = TabularData(log)
    data.encoding = Encoding("y", ["0", "1"], {"price": [0, 1]}, {"user": 9}, {}, "|", left_out=["serial"])
    with pytest.warns(UserWarning, match=r"\['age'\] are not used"):
        data.train_dataloader()


def test_tables_grow_within_their_budget(log):
    sizes = [TabularData(log, "y", table_budget=budget).encoding.table_rows["serial"] for budget in (0, 16_000, 10**6)]
    assert sizes == [16 * 400, 31 * 400, 64 * 400]


@pytest.mark.parametrize("cell", ["$1,203.50", "(3.5)", "3.5-", "12,5 kg", "4.5%", "\uff13.\uff15"])
def test_amounts_with_signs_or_units_are_not_hashed_in_silence(write, cell):
    with pytest.warns(UserWarning, match="'x' is hashed as ids"):
        TabularData(write(f"y\tx\n0\t{cell}\n1\t{cell}\n1\t7\n"), "y").setup("fit")


def test_addresses_versions_and_dates_are_ids_with_no_warning(write):
    path = write("y,ip,os,day,n\n" + "0,10.0.0.1,v1.2,05.01.2024,7.0\n1,10.0.3.25,iOS 14.2,06.01.2024,8.0\n" * 3)
    data = TabularData(path, "y")
    data.setup("fit")
    assert not data.encoding.numeric
