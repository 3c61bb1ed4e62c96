"""Streams the cells of a Parquet file as the text that a CSV file of them would hold."""

import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lightning_rec.data.errors import DataError
from lightning_rec.data.options import Dialect, column_name

CHUNK_BYTES = 8 * 2**20
_MAX_ROWS_AT_ONCE = 1024


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _item(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if _is_list(kind) else kind


def _unfit(kind: pa.DataType) -> str | None:
    """What a column holds, if that is not ids."""
    if pa.types.is_nested(_item(kind)):
        return "a map, or other nested values"
    return "vectors of floats" if _is_list(kind) and pa.types.is_floating(_item(kind)) else None


class ParquetFile:
    delimiter = None
    titles = blank_rows = 0

    def __init__(self, stream: BinaryIO, dialect: Dialect, database: duckdb.DuckDBPyConnection) -> None:
        self._dialect, self._database = dialect, database
        self._file = pq.ParquetFile(stream, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True)
        schema = self._file.schema_arrow
        # pandas saves its index as a column, which in a CSV file has no name.
        self.names = ["" if re.fullmatch(r"__index_level_\d+__", name) else column_name(name) for name in schema.names]
        kinds = dict(zip(self.names, schema.types, strict=True))
        self.lists = [name for name, kind in kinds.items() if _is_list(kind)]
        self.unfit = {name: what for name, kind in kinds.items() if name and (what := _unfit(kind))}
        self.rounded: set[str] = set()  # columns of floats too large to hold every whole number

    def chunks(self, names: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        """These columns, as strings or lists of strings."""
        stored = {name: self._file.schema_arrow.names[self.names.index(name)] for name in names}
        for batches in self._batches(list(stored.values())):
            table = pa.Table.from_batches(batches)
            yield {name: self._as_text(name, table[column].combine_chunks()) for name, column in stored.items()}

    def _batches(self, columns: list[str]) -> Iterator[list[pa.RecordBatch]]:
        """Rows of about CHUNK_BYTES at a time. No metadata tells their decoded size, so each read sets the next."""
        held, size = [], 0
        for group in range(self._file.num_row_groups):
            for batch in self._file.iter_batches(16, [group], columns, use_threads=False):
                # A number or an index into a dictionary grows when it is spelled out.
                grown = sum(map(_text_bytes, batch.columns))
                self._file.reader.set_batch_size(min(max(len(batch) * CHUNK_BYTES // 4 // grown, 1), _MAX_ROWS_AT_ONCE))
                held.append(batch)
                size += grown
                if size >= CHUNK_BYTES:
                    yield held
                    held, size = [], 0
        if held:
            yield held

    def _as_text(self, name: str, cells: pa.Array) -> pa.Array:
        if _is_list(cells.type):
            cells = cells.cast(pa.list_(cells.type.value_type))
            return pa.ListArray.from_arrays(cells.offsets, self._spelled(name, cells.values))
        return self._spelled(name, cells)

    def _spelled(self, name: str, cells: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(cells.type):
            cells = cells.dictionary_decode()
        if pa.types.is_duration(cells.type):
            cells = cells.cast(pa.int64())  # as Parquet stores it
        kind = cells.type
        if pa.types.is_integer(kind) or pa.types.is_string(kind) or pa.types.is_large_string(kind):
            return cells.cast(pa.string())
        if pa.types.is_floating(kind):
            cells = cells.cast(pa.float32()) if kind.bit_width == 16 else cells
            if (pc.max(pc.abs(cells)).as_py() or 0) > {16: 2**11, 32: 2**24, 64: 2**53}[kind.bit_width]:
                self.rounded.add(name)
        # Models know the ids of DuckDB's spelling of floats, dates and the rest.
        try:
            relation = self._database.from_arrow(pa.table({"cell": cells}))
            is_text = str(relation.types[0]) == "BLOB" and not self._dialect.escaped_binary
            spelling = "coalesce(try(decode(cell)), cell::VARCHAR)" if is_text else "cell::VARCHAR"
            return relation.project(spelling).to_arrow_table().column(0).combine_chunks()
        except duckdb.Error:
            raise DataError(
                f"column {name!r} is of the type {kind}, which cannot be read as text. Save it as another type, or "
                "name it in --data.ignored."
            ) from None


def _text_bytes(cells: pa.Array) -> int:
    values = cells.flatten() if _is_list(cells.type) else cells
    if pa.types.is_dictionary(values.type):
        return int(len(values) * (4 + values.dictionary.nbytes // max(len(values.dictionary), 1)) + len(cells))
    return int(values.nbytes + 2 * len(values) + len(cells))
