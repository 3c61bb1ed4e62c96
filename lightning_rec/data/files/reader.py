"""Streams the cells of a CSV, TSV or Parquet file as text. DuckDB does the parsing."""

import glob
import gzip
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_rec.data.errors import DataError
from lightning_rec.data.options import Dialect, column_name

CHUNK_CELLS = 2_000_000
MAX_TITLE_ROWS = 100
MAX_COLUMNS = 2_000

# No cell matches this null string, so a null marks a cell that its row lacks, and "" one that is empty.
# Padding and lax mode let title rows and mixed line ends through; _check_shape is then the strict part.
_CSV_OPTIONS = """header=false, delim=$delimiter, quote=$quote, escape=$quote, comment='', encoding=$charset,
    compression=$compression, null_padding=true, strict_mode=false, parallel=false, hive_partitioning=false,
    nullstr=$null, allow_quoted_nulls=false, buffer_size=8000000"""


@dataclass
class OpenFile:
    """An open file. Each chunk holds a column of strings, or of lists of strings, for each name."""

    names: list[str]  # "" for a column without a name
    chunks: Iterator[list[pa.Array]]
    lists: list[str] = field(default_factory=list)
    delimiter: str | None = None


@contextmanager
def open_file(path: Path, dialect: Dialect, wanted: Sequence[str], scratch: Path) -> Iterator[OpenFile]:
    """Open ``path``. The header is the row that names the ``wanted`` columns; what is above it is skipped."""
    with path.open("rb") as file:
        start = file.read(4)
    zipped = start.startswith(b"\x1f\x8b")
    if start == b"PK\x03\x04":
        raise DataError("it is a workbook or a zip archive. Save it as CSV, TSV or Parquet.")
    # One thread keeps DuckDB's read-ahead, and so its memory, small. Encoding the cells is the parallel part.
    config = {
        "threads": "1",
        "autoinstall_known_extensions": "false",
        "enable_external_file_cache": "false",
        "temp_directory": str(scratch / "spilled"),
    }
    unzipped = scratch / "unzipped.parquet"
    try:
        if zipped:
            with gzip.open(path) as packed:
                if (start := packed.read(4)) == b"PAR1":
                    # Parquet is read from its end, which gzip cannot seek to.
                    path = unzipped
                    packed.seek(0)
                    with path.open("wb") as unpacked:
                        shutil.copyfileobj(packed, unpacked)
        if not start:
            raise DataError("the file is empty.")
        with duckdb.connect(config={**config}) as database:
            database.execute("SET enable_progress_bar=false; SET TimeZone='UTC'")
            # DuckDB takes every path for a pattern.
            pattern = glob.escape(str(path))
            if start == b"PAR1":
                yield _parquet(database, pattern)
            else:
                yield _text(database, pattern, zipped, dialect, wanted)
    except (duckdb.Error, EOFError, gzip.BadGzipFile) as error:
        raise _unreadable(error) from None
    finally:
        unzipped.unlink(missing_ok=True)


def _unreadable(error: Exception) -> DataError:
    # What follows DuckDB's first paragraph is advice about options of its own.
    cause = re.split(r"\n\s*\n|\nPossible ", str(error))[0]
    if "unicode" in cause.lower() or "utf-" in cause.lower():
        return DataError(f"{cause}\nSave the file as UTF-8, or set --data.charset to latin-1 or utf-16.")
    return DataError(f"{cause}\nCheck that the file is whole, and --data.delimiter and --data.quote.")


def _batches(relation: duckdb.DuckDBPyRelation) -> Iterator[pa.RecordBatch]:
    try:
        yield from relation.to_arrow_reader(min(CHUNK_CELLS // len(relation.columns), 65_536))
    except (OSError, pa.ArrowException) as error:  # how DuckDB's errors come through an Arrow stream
        raise _unreadable(error) from None


def _parquet(database: duckdb.DuckDBPyConnection, pattern: str) -> OpenFile:
    table = "read_parquet(?, hive_partitioning=false)"
    schema = database.execute(f"DESCRIBE SELECT * FROM {table}", [pattern]).fetchall()
    names = [column_name(name) for name, *_ in schema]
    types = ["VARCHAR[]" if kind.endswith("]") else "VARCHAR" for _, kind, *_ in schema]
    cells = ", ".join(f"#{position}::{kind}" for position, kind in enumerate(types, start=1))
    batches = _batches(database.sql(f"SELECT {cells} FROM {table}", params=[pattern]))
    return OpenFile(
        # pandas saves its index as a column, which in a CSV file has no name.
        ["" if re.fullmatch(r"__index_level_\d+__", name) else name for name in names],
        (batch.columns for batch in batches),
        lists=[name for name, kind in zip(names, types, strict=True) if kind == "VARCHAR[]"],
    )


def _text(
    database: duckdb.DuckDBPyConnection, pattern: str, zipped: bool, dialect: Dialect, wanted: Sequence[str]
) -> OpenFile:
    options = {
        "path": pattern,
        "delimiter": dialect.delimiter,
        "quote": dialect.quote,
        "charset": dialect.charset,
        "compression": "gzip" if zipped else "none",
        "null": "\n",
    }
    known = _CSV_OPTIONS if dialect.delimiter else _CSV_OPTIONS.replace("delim=$delimiter,", "")
    [(delimiter, width)] = database.execute(
        f"SELECT Delimiter, len(Columns) FROM sniff_csv($path, all_varchar=true, {known})",
        {name: value for name, value in options.items() if value is not None},
    ).fetchall()
    if width > MAX_COLUMNS:
        raise DataError(f"it has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")
    # DuckDB keeps the text that it has read until it runs out of room. Unzipped text is then spilled.
    database.execute(f"SET memory_limit='{96 + width // 4}MB'")
    # One column more than there should be, to see the rows that overflow.
    columns = {f"c{position}": "VARCHAR" for position in range(width + 1)}
    batches = _batches(
        database.sql(
            f"SELECT * FROM read_csv($path, auto_detect=false, columns=$columns, {_CSV_OPTIONS})",
            params={**options, "delimiter": delimiter, "columns": columns},
        )
    )
    filled = (batch for batch in map(_without_blank_rows, batches) if len(batch))
    first = next(filled, None)
    if first is None:
        raise DataError("the file is empty.")
    top = [_cells(first, row) for row in range(min(len(first), MAX_TITLE_ROWS + 1))]
    names, skipped = _find_header(top, dialect.columns, wanted)
    chunks = _checked(chain([first.slice(skipped)], filled), len(names), delimiter)
    return OpenFile(names, chunks, delimiter=delimiter)


def _cells(batch: pa.RecordBatch, row: int) -> list[str]:
    return [column[row].as_py() for column in batch.columns if column[row].is_valid]


def _is_filled(column: pa.Array) -> pa.Array:
    return pc.not_equal(pc.utf8_trim_whitespace(column), "").fill_null(False)


def _without_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    filled = pa.repeat(False, len(batch))
    for column in batch.columns:
        filled = pc.or_(filled, _is_filled(column))
        if filled.false_count == 0:
            return batch
    return batch.filter(filled)


def _find_header(top: list[list[str]], given: Sequence[str], wanted: Sequence[str]) -> tuple[list[str], int]:
    """The names of the columns, and the number of rows above the data."""
    rows = [[column_name(cell) for cell in row] for row in top]
    sizes = sorted(len(row) for row in rows)
    width = sizes[len(sizes) // 2]
    sought = set(given or wanted)
    # A title may hold a column's name too, but fills fewer cells than the header.
    best = max(rows, key=lambda row: (len(sought & set(row)), len(row) == width, _mostly_filled(row)))
    if len(sought & set(best)) > len(given) // 2:
        last = max(position for position, name in enumerate(best) if name)
        return best[: last + 1], rows.index(best) + 1

    start = next(position for position, row in enumerate(rows) if len(row) == width)
    if width == 1 or (len(rows[0]) == 1 and sought <= set(re.split("[,;\t|]", rows[0][0]))):
        raise DataError(
            f"its first row, {top[0][0][:80]!r}, does not split into cells. Either the delimiter is unusual, "
            "or a row with an extra cell or an unclosed quote hides it. Set --data.delimiter, and any such "
            "row will be named."
        )
    if given:
        # A file to score has no need of the label, which is the one column that is not wanted.
        names = list(given) if width >= len(given) else [name for name in given if name in wanted]
        if len(names) != width and (len(names) > width or any(rows[start][len(names) :])):
            raise DataError(f"--data.columns names {len(given)} columns, but its rows have {width} cells.")
        return names, start
    if all(re.fullmatch(r"column\d+", name) for name in wanted):
        return [f"column{position}" for position in range(width)], start
    first_row = ", ".join(repr(cell.strip()[:40]) for cell in top[start][:50])
    raise DataError(
        f"it has no column {wanted[0]!r}. Its first row is: {first_row}. If the file has no header, name the "
        f"columns with --data.columns, or call them column0 to column{width - 1}."
    )


def _mostly_filled(row: list[str]) -> bool:
    return sum(map(bool, row)) * 2 > len(row)


def _checked(batches: Iterator[pa.RecordBatch], width: int, delimiter: str) -> Iterator[list[pa.Array]]:
    rows_before = 0
    for batch in batches:
        if len(batch):
            _check_shape(batch, width, delimiter, rows_before)
            yield batch.columns[:width]
            rows_before += len(batch)


def _check_shape(batch: pa.RecordBatch, width: int, delimiter: str, rows_before: int) -> None:
    ragged = batch.column(width - 1).is_null()
    for column in batch.columns[width:]:
        ragged = pc.or_(ragged, _is_filled(column))
    if ragged.true_count:
        row = pc.index(ragged, True).as_py()
        cells = _cells(batch, row)
        raise DataError(
            f"data row {rows_before + row + 1:,} has {'fewer' if len(cells) < width else 'more'} cells than "
            f"the {width} columns: {delimiter.join(cells)[:200]!r}. Mend or remove it; a cell that holds "
            f"{delimiter!r} needs quotes around it, and each quote must be closed."
        )
    if delimiter != "\t":
        return
    # Tab-separated files often leave quotes unescaped, and two stray ones swallow the rows between them.
    for column in batch.columns[:width]:
        if (np.frombuffer(column.buffers()[2] or b"", np.uint8) == ord("\n")).any():
            swallowed = pc.and_(
                pc.match_substring(column, "\n"), pc.greater_equal(pc.count_substring(column, "\t"), width - 1)
            )
            if swallowed.true_count:
                raise DataError(
                    f"a quote in data row {rows_before + pc.index(swallowed, True).as_py() + 1:,} runs on "
                    "over the next rows. If quotes in this file are plain text, pass --data.quote=''."
                )
