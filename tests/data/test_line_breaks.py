"""A line break within quotes is part of its cell, whatever ends the rows."""

import random

import pytest
import torch

from lightning_rec.data import DataError, TabularData
from lightning_rec.data.encoding import Encoding
from lightning_rec.data.files import text
from lightning_rec.data.rows import encode_rows

BREAKS = ["\n", "\r\n", "\r"]


@pytest.mark.parametrize("names", [["query"], ["query", "two\r\nlines", "user"]])
@pytest.mark.parametrize("ends", [["\n"], ["\r\n"], ["\r"], BREAKS])
def test_a_file_gives_the_ids_of_its_cells_as_written(write, monkeypatch, names, ends):
    monkeypatch.setattr(text, "_TOP_CHARACTERS", 200)
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 150)
    draw = random.Random(0)
    rows = [{name: "é".join(draw.choices([*BREAKS, "a", "\n\n", "\r\r\n"], k=3)) for name in names} for _ in range(30)]
    for row in rows[::4]:
        row["query"] = "plain"
    lines = [",".join(f'"{cell}"' for cell in cells) for cells in [names, *map(dict.values, rows)]]
    # In a file of one column, a blank line would be a row.
    saved = "".join(line + draw.choice(ends) * draw.randint(1, len(names)) for line in lines)
    data = TabularData(write(saved), quote='"')
    data.encoding = Encoding("y", ["0", "1"], {}, dict.fromkeys(names, 2**31), {}, "|")
    [batch] = data.predict_dataloader()
    assert torch.equal(batch.sparse.values(), encode_rows(data.encoding, rows).sparse.values())


@pytest.mark.parametrize("end", BREAKS)
def test_stray_quotes_that_enclose_rows_are_refused(write, end):
    with pytest.raises(DataError, match="runs on over the next rows"):
        TabularData(write(end.join(["y,size,user", '0,"big,a', "1,small,b", '0,5",c', "1,big,d"])), "y").setup("fit")
