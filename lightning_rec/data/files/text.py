"""Streams the cells of a CSV or TSV file. DuckDB's strict parser reads it, a block of whole lines at a time.

Given the file itself, DuckDB would hold 2,048 rows however long they are, and verify no checksum.
"""

import codecs
import io
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import BinaryIO

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_rec.data.errors import DataError
from lightning_rec.data.files.header import Header, find_header
from lightning_rec.data.options import Dialect, Roles

BLOCK_CHARACTERS = 12 * 2**20
MAX_ROW_CHARACTERS = 64 * 2**20
_TOP_CHARACTERS = 2**20
_END = "end of the block"
_BREAK = r"\r\n?|\n"

# No cell matches this null string, so a null is a cell that its row lacks, and "" is one that is empty.
_QUERY = """SELECT * FROM read_csv($path, auto_detect=false, header=false, columns=$columns, delim=$delimiter,
    quote=$quote, escape=$escape, comment='', new_line='\\n', strict_mode=true, null_padding=true, nullstr=$null,
    allow_quoted_nulls=false, compression='none', parallel=false, max_line_size=$size, buffer_size=$size)"""
_QUOTING = (
    "If quotes in this file are plain text, pass --data.quote=''. If a backslash escapes them, as in Spark's "
    "files, pass --data.escape='\\'."
)


class TextFile:
    """``names`` is empty if the file is."""

    lists: Sequence[str] = ()
    unfit: Mapping[str, str] = MappingProxyType({})
    rounded: Collection[str] = ()

    def __init__(self, stream: BinaryIO, dialect: Dialect, roles: Roles, database: duckdb.DuckDBPyConnection) -> None:
        self._dialect, self._database, self._labelled = dialect, database, bool(roles.labels)
        self._quote = '"' if dialect.quote is None else dialect.quote
        self._charset = codecs.lookup(dialect.charset or "utf-8").name
        # As in the WHATWG Encoding Standard. The two differ only where Latin-1 has control codes.
        self._text = io.TextIOWrapper(stream, "cp1252" if self._charset == "iso8859-1" else self._charset, newline="")
        self._rows = self.blank_rows = 0
        self._top = self._lines(_TOP_CHARACTERS).removeprefix("\ufeff")
        header = find_header(self._top, dialect.delimiter, self._quote, dialect.columns or (), roles)
        if header is None and self._lines(1):
            raise DataError("it starts with a megabyte of blank rows. Remove them.")
        self._header = header or Header([], ",", 0, 0, 0)
        self.names, self.delimiter, self.titles = self._header.names, self._header.delimiter, self._header.titles

    def chunks(self, names: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        """These columns, as strings."""
        with os.fdopen(os.memfd_create("block"), "wb") as block:
            yield from self._chunks({name: self.names.index(name) for name in names}, block)

    def _chunks(self, places: dict[str, int], block: BinaryIO) -> Iterator[dict[str, pa.Array]]:
        left, self._top = self._top[self._header.start :], ""
        text = left + self._lines(BLOCK_CHARACTERS)
        while text:
            rows, left = self._parse(text, block)
            del text
            rows = self._checked(rows)
            self._rows += len(rows)
            if len(rows):
                yield {name: rows.column(place) for name, place in places.items()}
            del rows
            text = left + self._lines(BLOCK_CHARACTERS)
            if left and (len(text) == len(left) or len(left) > MAX_ROW_CHARACTERS):
                raise DataError(f"a quote in data row {self._rows + 1:,} is never closed: {left[:80]!r}. {_QUOTING}")

    def _lines(self, size: int) -> str:
        try:
            text, rest = self._text.read(size), self._text.readline(MAX_ROW_CHARACTERS)
        except UnicodeError as error:
            near = ""
            if isinstance(error, UnicodeDecodeError):
                near = f", near {error.object[max(error.start - 30, 0) : error.end + 10]!r}"
            raise DataError(
                f"it is not {self._charset} text{near}. Set --data.charset: cp1252 is that of Excel's plain CSV in "
                "western Europe and America, utf-16 that of its Unicode text, and utf-16-le lacks the byte order mark."
            ) from None
        if len(rest) == MAX_ROW_CHARACTERS:
            raise DataError(f"it has a row of over {MAX_ROW_CHARACTERS:,} characters, which is the limit.")
        text += rest
        return text + "\n" if text and not text.endswith(("\n", "\r")) else text

    def _parse(self, text: str, block: BinaryIO) -> tuple[pa.RecordBatch, str]:
        """The whole rows of ``text``, with a column to spare, and the lines of a last row that is still in quotes."""
        # The strict parser takes one kind of line end.
        written = plain = text.encode()
        if b"\r" in written:
            plain = written.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if self._header.width == 1:
            # There an empty line is a row, which DuckDB would skip.
            plain = re.sub(rb"(?m)^\n", b" \n", plain)
        # DuckDB drops a row whose quote is open at the end, without a word. So one more line is added, which either
        # closes that quote or is a row of its own. Its line breaks then tell where the last row starts.
        block.seek(0)
        size = block.write(plain) + block.write(f"{_END}{self._quote}\n".encode())
        block.truncate()
        options = {
            "path": f"/proc/self/fd/{block.fileno()}",
            "columns": {f"c{place}": "VARCHAR" for place in range(self._header.width + 1)},
            "delimiter": self.delimiter,
            "quote": self._quote,
            "escape": self._quote and (self._dialect.escape or self._quote),
            "null": "\n",
            "size": size + 1024,
        }
        try:
            [rows] = self._database.sql(_QUERY, params=options).to_arrow_table().combine_chunks().to_batches()
        except duckdb.Error as error:
            raise self._refusal(str(error)) from None
        last = "".join(_cells(rows, len(rows) - 1))
        if not last.rstrip(self._quote).endswith(_END):
            raise self._refusal("a quote is never closed")
        rows, unfinished = rows.slice(0, len(rows) - 1), last.count("\n")
        left = b"".join(written.splitlines(keepends=True)[-unfinished:]).decode() if unfinished else ""
        return rows if plain == written else self._with_breaks_as_written(rows, written), left

    def _with_breaks_as_written(self, rows: pa.RecordBatch, written: bytes) -> pa.RecordBatch:
        """A line break within quotes is part of the cell, and so of its id."""
        broken = {place: column.to_pylist() for place, column in enumerate(rows.columns) if _has_breaks(column)}
        if not broken:
            return rows
        lines = iter(written.splitlines(keepends=True))
        firsts = (line for line in lines if self._header.width == 1 or line.rstrip(b"\r\n"))
        for row, line in zip(range(len(rows)), firsts, strict=False):
            for cells in broken.values():
                if "\n" in (cells[row] or ""):
                    parts = cells[row].split("\n")
                    for n, part in enumerate(parts[:-1]):
                        filled = len(line.rstrip(b"\r\n"))
                        parts[n], line = (part if filled else "") + line[filled:].decode(), next(lines)
                    cells[row] = "".join(parts)
        for place, cells in broken.items():
            rows = rows.set_column(place, rows.field(place), pa.array(cells, pa.string()))
        return rows

    def _refusal(self, cause: str) -> DataError:
        # DuckDB counts blank lines too, and goes on to advise options of its own.
        found = re.search(r"Error on Line: (\d+)\n(?:Original Line: \n*(.*))?", cause)
        where = f"data row {self._rows + int(found[1]):,}, or one just above it," if found else "a row"
        shown = f": {found[2][:200]!r}" if found and found[2] else ""
        if "Expected Number of Columns" in cause:
            return self._ragged(where, "more", shown)
        if "quote" in cause.partition("Possible")[0]:
            return DataError(f"{where} has a quote that is not closed where its cell ends{shown}. {_QUOTING}")
        return DataError(f"{cause.partition('Possible')[0][:400].strip()}\nCheck --data.delimiter and --data.quote.")

    def _ragged(self, where: str, how: str, shown: str) -> DataError:
        return DataError(
            f"{where} has {how} cells than the {self._header.width} of the other rows{shown}. Mend or remove it; a "
            f"cell that holds {self.delimiter!r} needs quotes around it, and each quote must be closed."
        )

    def _checked(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        width = self._header.width
        short = np.asarray(rows.column(width - 1).is_null())
        ragged = short | np.asarray(rows.column(width).is_valid())
        blank = np.ones(len(rows), np.bool_)
        for column in rows.columns:
            if blank.any():
                blank &= ~_is_filled(column)
        # A row of empty cells is no example to learn from, but it is a row to score.
        self.blank_rows += int((blank & ~ragged).sum()) if self._labelled else 0
        skipped = blank if self._labelled else blank & ragged
        if skipped.any():
            rows, short, ragged = rows.filter(~skipped), short[~skipped], ragged[~skipped]
        for column in rows.columns[len(self.names) : width]:
            ragged |= _is_filled(column)
        if ragged.any():
            row = int(ragged.argmax())
            shown = f": {self.delimiter.join(_cells(rows, row))[:200]!r}"
            raise self._ragged(f"data row {self._rows + row + 1:,}", "fewer" if short[row] else "more", shown)
        if self._dialect.quote is None and width > 1:
            for place, column in enumerate(rows.columns[:width]):
                self._require_no_swallowed_rows(column, place)
        return rows

    def _require_no_swallowed_rows(self, column: pa.Array, place: int) -> None:
        """Two stray quotes make one valid cell of the rows between them. Its lines then hold just a row's cells."""
        if not _has_breaks(column):
            return
        for row in np.flatnonzero(pc.match_substring_regex(column, _BREAK).fill_null(False)):
            first, *middle, last = (line.count(self.delimiter) for line in re.split(_BREAK, column[row].as_py()))
            others = self._header.width - 1
            if first + place == others and last == place and set(middle) <= {0, others}:
                raise DataError(
                    f"a quote in data row {self._rows + row + 1:,} runs on over the next rows. If quotes in this "
                    "file are plain text, pass --data.quote=''. If that is one cell, pass --data.quote='\"'."
                )


def _cells(rows: pa.RecordBatch, row: int) -> list[str]:
    return [column[row].as_py() for column in rows.columns if column[row].is_valid]


def _has_breaks(column: pa.Array) -> bool:
    characters = bytes(column.buffers()[2] or b"")
    return b"\n" in characters or b"\r" in characters


def _is_filled(column: pa.Array) -> np.ndarray:
    return np.asarray(pc.not_equal(pc.utf8_trim_whitespace(column), "").fill_null(False))
