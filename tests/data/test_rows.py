import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_rec.data import DataError, TabularData
from lightning_rec.data.encoding import Encoding
from lightning_rec.data.rows import encode_rows

ENCODING = Encoding("clicked", ["0", "1"], {"price": [1.0, 2.0]}, {"user": 97}, {"tags": 89}, "|")
ROW = {"user": "7", "price": 3.5, "tags": ["a", "b"]}


def plain(batch):
    dense, sparse, labels = batch
    tensors = dense, sparse.values(), sparse.lengths()
    return sparse.keys(), sparse.length_per_key(), labels, [(tensor.dtype, tensor.tolist()) for tensor in tensors]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_rows_give_the_batch_of_their_file(write, suffix):
    draw = random.Random(0)
    rows = [
        {
            "User": draw.choice([7, -3, 2**62, None]),
            "city": draw.choice(["007", " Zoë", "TRUE", "", None]),
            "size": draw.choice([1.5, 7.0, 1e-7, None]),
            "price": draw.choice([draw.lognormvariate(0, 9), -2, None]),
            "tags": draw.choice([None, draw.choices(["a", "07", "", "é"], k=draw.randrange(4))]),
            "seen": draw.choices(range(9), k=draw.randrange(3)),
            "clicked": n % 2,
        }
        for n in range(100)
    ]

    def cell(value):
        return "|".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)

    path = write("\n".join(",".join(map(cell, row)) for row in [rows[0], *map(dict.values, rows)]))
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    data = TabularData(path)
    data.encoding = Encoding(
        "clicked", ["0", "1"], {"price": [1, 2]}, {"city": 99, "size": 98, "user": 97}, {"seen": 7, "tags": 89}, "|"
    )
    [batch] = data.predict_dataloader()
    assert plain(encode_rows(data.encoding, rows)) == plain(batch)


@pytest.mark.parametrize(
    "change", [{"user": 7}, {"user": np.int64(7)}, {"user": 7.0}, {"price": "3.5"}, {"tags": "a|b"}, {"clicked": None}]
)
def test_a_value_may_be_given_in_any_of_its_forms(change):
    assert plain(encode_rows(ENCODING, [ROW | change])) == plain(encode_rows(ENCODING, [ROW]))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([ROW, {"user": 1, "tags": None}], r"Row 1 lacks the keys \['price'\]"),
        ([ROW | {"prize": 1}], r"unknown keys \['prize'\]"),
        ([ROW | {"USER": 1}], "letter case"),
        ([ROW | {"user": [1]}], "'user' is a list in row 0"),
        ([ROW, ROW | {"price": "cheap"}], "'price' is 'cheap' in row 1"),
        ([ROW | {"price": 10**400}], "not a finite number"),
        ([["7", 3.5]], "Row 0 is a list"),
        (ROW, "list of one or more rows"),
        ([], "list of one or more rows"),
    ],
)
def test_a_bad_row_gets_a_message_that_names_the_key(rows, message):
    with pytest.raises(DataError, match=message):
        encode_rows(ENCODING, rows)
