import bz2
import csv
import gc
import gzip
import io
import lzma
import math
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_rec.data import DataError, TabularData
from lightning_rec.data.encoding import Encoding
from lightning_rec.data.files import parquet, text
from lightning_rec.data.files.reader import connect, open_file
from lightning_rec.data.hashing import hash_cells
from lightning_rec.data.options import Dialect, Roles

CLEAN = """user,city,price,tags,clicked
7,Orléans,1234.5,a|b,1
12,New York,0.25,,0
7,,,b,0
305,Lima,-3,c|a|b,1
"""
ROLES = {"label": "clicked", "numeric": ["price"], "multi_valued": ["tags"], "val_fraction": 0}
COLUMNS = {
    "user": [7, 12, 7, 305],
    "city": ["Orléans", "New York", None, "Lima"],
    "price": [1234.5, 0.25, None, -3],
    "tags": [["a", "b"], None, ["b"], ["c", "a", "b"]],
    "clicked": [1, 0, 0, 1],
}


def contents(path, **options):
    [(dense, sparse, labels)] = TabularData(path, **ROLES | options).test_dataloader()
    return dense.tolist(), sparse.keys(), sparse.values().tolist(), sparse.lengths().tolist(), labels.tolist()


def lines(change):
    return "".join(change(line) + "\n" for line in CLEAN.splitlines())


def test_a_clean_file_gives_scaled_numbers_hashed_ids_and_labels(write):
    dense, keys, ids, lengths, labels = contents(write(CLEAN))
    logs = torch.tensor([math.log(1235.5), math.log(1.25), -math.log(4)])
    first, second, last = ((logs - logs.mean()) / logs.std(correction=0)).tolist()
    assert [row[0] for row in dense] == pytest.approx([first, second, 0, last], abs=1e-6)
    assert keys == ["city", "user", "tags"]
    cells = ["Orléans", "New York", "", "Lima", "7", "12", "7", "305", *"abbcab"]
    assert ids == (hash_cells(pa.array(cells)) % 4096).tolist()
    assert lengths == [1] * 8 + [2, 0, 1, 3]
    assert labels == [1, 0, 0, 1]


SEMICOLONS = CLEAN.replace(",", ";")
SAVED_OTHERWISE = {
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "header case": CLEAN.replace("user,city,price,tags,clicked", "User, CITY ,Price,Tags,Clicked "),
    "title rows": "Clicked\nExported,today\n\n" + CLEAN,
    "padded title": "Clicked,,,,\n,,,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n7,,", "\n\n   \n7,,") + ",,,,\n\n",
    "spaces": CLEAN.replace(",", ", ").replace("a|b", "a | b"),
    "quotes": lines(lambda line: ",".join(f'"{cell}"' for cell in line.split(","))),
    "trailing separator": lines(lambda line: line + ","),
    "unnamed index": lines(lambda line: ("," if line.startswith("user") else "9,") + line),
    "column order": lines(lambda line: ",".join(reversed(line.split(",")))),
    "ids as floats": CLEAN.replace("\n7,", "\n7.0,"),
    "missing as text": CLEAN.replace("7,,,", "7,,N/A,"),
    "labels as words": CLEAN.replace(",1\n", ",Yes\n").replace(",0\n", ",no\n"),
    "labels as signs": CLEAN.replace(",1\n", ",1.0\n").replace(",0\n", ",-1\n"),
    "trailing separator below the header": lines(lambda line: line + "," * (not line.startswith("user"))),
    "trailing separator in the header": CLEAN.replace("clicked", "clicked,"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip in two members": gzip.compress(CLEAN.encode()[:50]) + gzip.compress(CLEAN.encode()[50:]),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "lz4": pa.compress(CLEAN.encode(), "lz4", asbytes=True),
}


@pytest.mark.parametrize("change", SAVED_OTHERWISE)
def test_a_file_saved_another_way_reads_the_same(write, change):
    assert contents(write(SAVED_OTHERWISE[change], "other.txt")) == contents(write(CLEAN))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.split("\n", 1)[1], {"columns": "user,city,price,tags,clicked"}),
        (CLEAN, {"columns": "user,city,price,tags,clicked"}),
        (CLEAN.replace(",", "::"), {"delimiter": "::"}),
        (CLEAN.replace(",", "\t"), {"delimiter": r"\t", "quote": ""}),
        (CLEAN.replace("|", " "), {"value_separator": " "}),
        (CLEAN.encode("latin-1"), {"charset": "latin-1"}),
        (CLEAN.encode("utf-16"), {"charset": "utf-16"}),
        (("\ufeff" + CLEAN).encode("utf-16-be"), {"charset": "utf-16"}),
        (lines(lambda line: line + ",\u20ac").encode("cp1252"), {"charset": "latin-1", "ignored": "\u20ac"}),
        (lines(lambda line: line + r',"5\" wide"').replace(r'"5\" wide"', "x", 1), {"escape": "\\", "ignored": "x"}),
        (lines(lambda line: line + ",note"), {"ignored": ["Note"]}),
    ],
)
def test_options_describe_what_cannot_be_seen(write, content, options):
    assert contents(write(content, "other.txt"), **options) == contents(write(CLEAN))


def test_columns_without_a_header_are_named_by_position(write):
    roles = {"label": "column04", "numeric": ["column2"], "multi_valued": ["column3"]}
    dense, keys, _, _, labels = contents(write(CLEAN.split("\n", 1)[1], "bare.csv"), **roles)
    assert keys == ["column0", "column1", "column3"]
    assert (dense, labels) == (contents(write(CLEAN))[0], [1, 0, 0, 1])


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("retyped", [{}, {"user": [7.0, 12.0, 7.0, 305.0], "clicked": [True, False, False, True]}])
def test_parquet_gives_the_ids_of_csv(write, tmp_path, retyped, zipped):
    path = tmp_path / "rows.parquet"
    pq.write_table(pa.table(COLUMNS | retyped), path)
    if zipped:
        path = write(gzip.compress(path.read_bytes()), "rows.parquet.gz")
    assert contents(path, multi_valued=None) == contents(write(CLEAN))


def test_paths_and_names_stay_text(write):
    write(CLEAN.replace("305", "306"), "day1/it's.csv")
    odd = write(CLEAN.replace("city", '"c.""\'); --@"').replace("user", "items"), "day[1]/it's.csv")
    _, keys, ids, _, _ = contents(odd)
    assert ids == contents(write(CLEAN))[2]
    assert keys == ["c_________", "items_", "tags"]


def test_a_quoted_cell_may_hold_the_delimiter_a_quote_and_a_line_break(write):
    ids = contents(write(CLEAN.replace("New York", '"New, ""Old""\nYork"')))[2]
    assert ids[1] == hash_cells(pa.array(['New, "Old"\nYork']))[0] % 4096


def test_chunks_join_up(write, monkeypatch):
    rows = "".join(f"{n},c{n % 7},{n}.5,{'|'.join('xyz'[: n % 4])},{n // 3000 % 2}\n" for n in range(7000))
    saved = CLEAN.splitlines()[0] + "\n" + rows
    whole = contents(write(saved), batch_size=7000)
    monkeypatch.setattr(text, "_TOP_CHARACTERS", 1000)
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 50_000)
    assert contents(write(saved, "again.csv"), batch_size=7000) == whole
    with pytest.raises(DataError, match="row 7,001 holds 'x'"):
        contents(write(saved + "1,c,x,,1\n"))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "rows.csv: the file is empty"),
        ("\n \n", {}, "the file is empty"),
        (CLEAN.splitlines()[0], {}, "a header but no rows"),
        (CLEAN, {"label": "click"}, "no column 'click'.*'clicked'"),
        (CLEAN, {"ignored": ["town"]}, "no column 'town'.*'city'"),
        (CLEAN, {"label": None}, "--data.label"),
        (CLEAN.split("\n", 1)[1], {}, "no column 'clicked'.*--data.columns"),
        (CLEAN.split("\n", 1)[1], {"columns": "price,tags,clicked"}, "names 3 columns.*5 cells"),
        (CLEAN, {"label": "user"}, "not binary.*'user' in data row 4 holds '305'"),
        (CLEAN.replace(",0\n", ",1\n"), {}, "not binary.*'clicked' holds '1' in every row"),
        (CLEAN.replace("b,0\n", "b,\n"), {}, "'clicked' in data row 3 is empty"),
        (CLEAN, {"positive": "yes"}, "--data.positive is 'yes'"),
        (CLEAN.replace("0.25", "#DIV/0!"), {}, "'price' in data row 2 holds '#DIV/0!'"),
        (CLEAN.replace("0.25", "1e99"), {}, "not a finite number"),
        (SEMICOLONS.replace("1234.5", "1.234").replace("0.25", "2"), {}, "'1.234'.*--data.decimal"),
        (CLEAN.replace("New York", "York, New"), {}, "data row 2 has more cells"),
        (CLEAN.replace("New York", "York,,New"), {}, "data row 2.*more cells"),
        (CLEAN.replace("b,0\n", "b,0,\n"), {}, "data row 3 has more cells"),
        (CLEAN.replace("New", '"New').replace("Lima", 'Lima"'), {}, "quote in data row 2.*--data.quote"),
        (CLEAN.replace("New York", r'"New \" York"'), {}, "quote.*--data.escape"),
        (CLEAN.replace("b,1\n", 'b,"1\n'), {}, "quote"),
        (CLEAN[:-2] + '"1', {}, "quote in data row 4 is never closed"),
        ("7,Lima\n" + CLEAN.split("\n", 1)[1], {"columns": "user,city,price,tags,clicked"}, "row 1 has fewer"),
        (CLEAN, {"weight": "city"}, "weight column 'city' in data row 1 holds 'Orl"),
        (CLEAN.replace("Orléans", "01/02/24"), {"time": "city", "val_fraction": 0.5}, "row 1 holds '01/02/24'"),
        (CLEAN, {"time": "city"}, "--data.time picks the rows"),
        (CLEAN, {"charset": "klingon"}, "--data.charset is 'klingon'"),
        (gzip.compress(CLEAN.encode(), 0).replace(b"Lima", b"Lime"), {}, "damaged.*CRC"),
        (bz2.compress(CLEAN.encode())[:-5], {}, "damaged"),
        (pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-5], {}, "damaged"),
        ('{"user": 7, "clicked": 1}\n', {}, "it is JSON"),
        (CLEAN.replace("New York", "York, New"), {"delimiter": ","}, "data row 2 has more cells"),
        (CLEAN + "8,Li", {}, "data row 5 has fewer cells"),
        (CLEAN.replace("New", '"New'), {}, "quote"),
        (
            CLEAN.replace(",", "\t").replace("New", '"New').replace("Lima", 'Lima"'),
            {},
            "quote in data row 2.*--data.quote",
        ),
        (CLEAN.replace(",", "::"), {}, "--data.delimiter"),
        (CLEAN.replace("city", "User"), {}, "2 columns are called 'user'"),
        (CLEAN, {"ignored": ["price"]}, "'price' has two roles"),
        (CLEAN, {"ignored": "user,city,tags", "multi_valued": None}, "No column is left to embed"),
        (CLEAN.encode("latin-1"), {}, "--data.charset"),
        (CLEAN.encode("utf-16"), {}, "--data.charset"),
        (gzip.compress((CLEAN + CLEAN.split("\n", 1)[1] * 3000).encode())[:-40], {}, "whole|fewer cells"),
        (b"PAR1 cut short", {}, "file is whole"),
        (b"PK\x03\x04", {}, "workbook"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_file_gets_a_message_that_names_the_cause(write, tmp_path, content, options, message):
    with pytest.raises(DataError, match=message):
        contents(write(content), **options)
    assert len(list(tmp_path.glob("cache/**/records"))) == len(list(tmp_path.glob("cache/**/contents.json")))


def test_the_positive_class_is_the_rarer_word_unless_named(write):
    path = write("user,outcome\na,stayed\nb,left\nc,stayed\n")
    assert TabularData(path, "outcome").encoding.classes == ["stayed", "left"]
    assert TabularData(path, "outcome", positive="Stayed").encoding.classes == ["left", "stayed"]


def test_a_file_is_encoded_once_and_again_when_it_changes(write, tmp_path):
    path = write(CLEAN)
    before = contents(path)
    [records] = tmp_path.glob("cache/**/records")
    written = records.stat().st_mtime_ns
    data = TabularData(path, **ROLES)
    data.setup("fit")
    data.setup("predict")
    assert [file.stat().st_mtime_ns for file in tmp_path.glob("cache/**/records")] == [written]

    del data
    gc.collect()
    write(CLEAN.replace("Lima", "Cusco"))
    assert contents(path) != before
    assert len(list(tmp_path.glob("cache/**/records"))) == 1


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("tags,extra,price,city,user\nc|a|b,x,-3,Lima,305\n", {}),
        ("305,Lima,-3,c|a|b\n", {"columns": "user,city,clicked,price,tags"}),
        ("user,city,price,tags,clicked\n305,Lima,-3,c|a|b,\n", {}),
    ],
)
def test_a_file_to_score_takes_the_trained_encoding_and_needs_no_label(write, content, options):
    trained = TabularData(write(CLEAN), **ROLES, batch_size=1)
    *_, expected = trained.test_dataloader()
    data = TabularData(write(content, "new.csv"), **options)
    data.encoding = trained.encoding
    [batch] = data.predict_dataloader()
    assert batch.labels is None
    assert torch.equal(batch.dense, expected.dense)
    assert torch.equal(batch.sparse.values(), expected.sparse.values())


def test_labels_that_the_model_does_not_know_are_refused(write):
    other = write(CLEAN.replace(",1\n", ",2\n"), "other.csv")
    with pytest.raises(DataError, match=r"holds '2', but the model's classes are \['0', '1'\]"):
        TabularData(write(CLEAN), **ROLES, val_path=other).val_dataloader()


@pytest.mark.parametrize("size", [1, 30, 200])
def test_cells_of_several_lines_may_span_blocks(write, tmp_path, monkeypatch, size):
    cities = ['"\n\n', "a\nb", 'x"', "\n", "plain", '""\n,"', "end of the block"]
    table = {name: (cells * 2)[:7] for name, cells in COLUMNS.items()} | {"city": cities, "tags": ["a"] * 7}
    pq.write_table(pa.table(table), tmp_path / "rows.parquet")
    saved = io.StringIO()
    csv.writer(saved).writerows([table, *zip(*table.values(), strict=True)])
    monkeypatch.setattr(text, "_TOP_CHARACTERS", 10)
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", size)
    assert contents(write(saved.getvalue())) == contents(tmp_path / "rows.parquet")


def test_a_chunk_is_bounded_in_bytes_however_long_the_rows(write, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_TOP_CHARACTERS", 10)
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 100_000)
    monkeypatch.setattr(parquet, "CHUNK_BYTES", 100_000)
    pages = ["x" * 5000] * 200  # which Parquet's dictionary makes look small
    pq.write_table(pa.table({"page": pages}), tmp_path / "rows.parquet")
    for path in (tmp_path / "rows.parquet", write("\n".join(["page", *pages]))):
        with connect() as database, open_file(path, Dialect(), Roles(("page",)), database, tmp_path / "x") as file:
            sizes = [len(chunk["page"]) for chunk in file.chunks(["page"])]
        assert (sum(sizes), max(sizes) < 30) == (200, True)


def test_a_row_past_the_limit_is_refused(write, monkeypatch):
    monkeypatch.setattr(text, "_TOP_CHARACTERS", 10)
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 10)
    monkeypatch.setattr(text, "MAX_ROW_CHARACTERS", 100)
    with pytest.raises(DataError, match="row of over 100 characters"):
        contents(write(CLEAN.replace("Lima", "x" * 200)))


@pytest.mark.parametrize("content", ["user,item\nu1,a\n,\n\nu2,b\n", "user\nu1\n\nu2\n"])
def test_a_row_of_empty_cells_is_scored(write, content):
    data = TabularData(write(content))
    data.encoding = Encoding("y", ["0", "1"], {}, {"user": 4096}, {}, "|")
    [batch] = data.predict_dataloader()
    assert batch.sparse.values().tolist() == (hash_cells(pa.array(["u1", "", "u2"])) % 4096).tolist()


def test_a_folder_or_a_pattern_reads_as_its_files_joined(write, tmp_path):
    header, *rows = CLEAN.splitlines(keepends=True)
    write(header + rows[0], "logs/day2.csv")
    write(gzip.compress((header + rows[1]).replace(",", "\t").encode()), "logs/day10.tsv.gz")
    for name, content in {"day1.csv": header, "day11.csv": "", "_SUCCESS": "done", ".day2.csv.crc": "x"}.items():
        write(content, f"logs/{name}")
    (tmp_path / "logs/day12").mkdir()
    pq.write_table(pa.table(dict(reversed(COLUMNS.items())))[2:], tmp_path / "logs/day12/part-0.parquet")
    for path in ("logs", "logs/day*"):
        assert contents(tmp_path / path, cache_dir=tmp_path / "logs/cache") == contents(write(CLEAN))
    shutil.rmtree(tmp_path / "logs/cache")
    write(header + "1,x\n", "logs/day13.csv")
    with pytest.raises(DataError, match=r"day13\.csv: data row 1 has fewer"):
        contents(tmp_path / "logs")


def test_a_backslash_and_brackets_name_just_that_file(write):
    write(CLEAN.replace("305", "306"), "day/[1].csv")
    assert contents(write(CLEAN, "day\\[1].csv")) == contents(write(CLEAN))


def test_lists_of_one_length_do_not_hide_the_delimiter(write):
    path = write("".join(f"{n % 2},u{n},a|b|c|d|e\n" for n in range(9)))
    assert contents(path, label="column0", numeric=None, multi_valued="column2")[3] == [1] * 9 + [5] * 9


def test_parquet_binary_strings_are_text(write, tmp_path):
    cities = [city and city.encode() for city in COLUMNS["city"]]
    pq.write_table(pa.table(COLUMNS | {"city": cities}), tmp_path / "rows.parquet")
    assert contents(tmp_path / "rows.parquet") == contents(write(CLEAN))


def test_parquet_with_a_name_twice_or_a_damaged_page_is_refused(write, tmp_path):
    path, table = tmp_path / "rows.parquet", pa.table(COLUMNS)
    pq.write_table(table.append_column("Clicked", table["clicked"]), path)
    with pytest.raises(DataError, match="2 columns are called 'clicked'"):
        contents(path)
    pq.write_table(table, path, compression="none", write_page_checksum=True)
    with pytest.raises(DataError, match=r"damaged.*checksum"):
        contents(write(path.read_bytes().replace(b"New York", b"New Cork")))


def test_a_parquet_type_that_has_no_spelling_is_named(tmp_path):
    pq.write_table(pa.table(COLUMNS | {"big": pa.array([1, 2, 3, 4], pa.decimal256(60))}), tmp_path / "rows.parquet")
    with pytest.raises(DataError, match=r"'big' is of the type decimal256.*--data.ignored"):
        contents(tmp_path / "rows.parquet")
