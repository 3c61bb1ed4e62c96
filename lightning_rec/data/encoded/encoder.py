"""Encodes cells as records, a chunk at a time."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_rec.data.encoded.records import RECORDS, Contents, bag_file
from lightning_rec.data.encoding import squash
from lightning_rec.data.errors import DataError
from lightning_rec.data.files.listing import private_file
from lightning_rec.data.hashing import DistinctCount, Hashes, canonical, hash_cells, murmur64
from lightning_rec.data.numbers import decimal_mark, mostly_numbers, parse_numbers, real_number_among
from lightning_rec.data.options import Roles

_Chunk = dict[str, pa.Array]
_SAMPLE_ROWS = 2048
_ROUNDED = r"^-?\d(?:\.\d+)?[eE]\+(?:1[1-9]|[2-9]\d)$"  # as a spreadsheet writes a number of twelve digits or more


def _distinct(cells: pa.Array) -> tuple[pa.Array, NDArray[np.int32]]:
    """The distinct cells, and each row's place among them. Logs repeat, so this saves most work."""
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    return encoded.dictionary, np.asarray(encoded.indices)


class Encoder(ExitStack):
    """Encodes chunks in order, and keeps their totals. ``contents`` is None until the first."""

    def __init__(
        self,
        roles: Roles,
        decimal: str | None,
        folder: Path,
        threads: ThreadPoolExecutor,
        database: duckdb.DuckDBPyConnection,
    ) -> None:
        super().__init__()
        self.roles = roles
        self.contents: Contents | None = None
        self._given_decimal, self._folder, self._threads, self._database = decimal, folder, threads, database
        self._bag_ids = Counter[str]()
        self._rounded: set[str] = set()
        self._times_are_numbers: bool | None = None

    def _start(self, chunk: _Chunk, roles: Roles) -> Contents:
        unnamed = [name for name in roles.categorical if name not in self.roles.categorical]
        samples = {
            name: chunk[name].take(np.arange(0, n := len(chunk[name]), n // _SAMPLE_ROWS + 1)) for name in unnamed
        }
        maybe_numeric = [name for name, cells in samples.items() if roles.find_numeric and mostly_numbers(cells)]
        numeric = sorted({*roles.numeric, *maybe_numeric})
        contents = Contents(
            {label: {} for label in roles.labels},
            numeric,
            [*roles.categorical],
            [*roles.multi_valued],
            [roles.weight, roles.time, roles.group],
            decimal=self._given_decimal,
            wide=roles.wide,
        )
        for name, cells in samples.items():
            if name not in numeric and (example := real_number_among(cells)):
                contents.fractions[name] = example
        self.roles = roles
        self._distinct = {name: DistinctCount() for name in (*roles.categorical, *roles.multi_valued)}
        names = [RECORDS, *map(bag_file, range(len(roles.multi_valued)))]
        self._files = [self.enter_context(private_file(self._folder / name)) for name in names]
        return contents

    def write(self, chunk: _Chunk, roles: Roles, delimiter: str | None, rows_before: int) -> int:
        """Encode a chunk of a text file with this delimiter, or with None of a Parquet file. Returns its rows."""
        contents = self.contents = self._contents = self.contents or self._start(chunk, roles)
        roles, self._rows_before = self.roles, rows_before
        if delimiter and contents.decimal is None:
            # Until a cell shows the mark, the numbers so far are the same with either.
            columns = [*contents.numeric, *filter(None, [roles.weight])]
            contents.decimal = decimal_mark((_marked(chunk[name]) for name in columns), delimiter)
        # Parquet's numbers reach us as DuckDB writes them, whatever the text files of this model use.
        self._decimal = (delimiter and contents.decimal) or "."

        records = np.zeros(len(next(iter(chunk.values()))), contents.record)
        numbers = self._threads.map(partial(self._numbers, chunk), contents.numeric)
        hashes = self._threads.map(partial(self._hashes, chunk), contents.categorical)
        bags = self._threads.map(partial(self._bags, chunk), contents.multi_valued)
        for position, name in enumerate(roles.labels):
            records["labels"][:, position] = self._labels(chunk, name)
        if roles.weight:
            records["weight"][:, 0] = self._weights(chunk, roles.weight)
        if roles.time:
            records["time"][:, 0] = self._times(chunk, roles.time)
        if roles.group:
            cells, places = _distinct(chunk[roles.group])
            records["group"][:, 0] = murmur64(canonical(cells)).view(np.int64)[places]
        for field, arrays in (("numbers", list(numbers)), ("hashes", list(hashes))):
            if arrays:
                records[field] = np.stack(arrays).T
        for position, (name, (lengths, values)) in enumerate(zip(contents.multi_valued, bags, strict=True)):
            records["bag_lengths"][:, position] = lengths
            records["bag_starts"][:, position] = self._bag_ids[name] + np.cumsum(lengths) - lengths
            self._bag_ids[name] += len(values)
            self._files[position + 1].write(values.data)
        self._files[0].write(records.view(np.uint8).data)
        contents.rows += len(records)
        return len(records)

    def finish(self) -> Contents:
        contents = self._contents
        contents.distinct = {name: count.estimate() for name, count in self._distinct.items()}
        contents.rounded = sorted({*contents.rounded, *self._rounded} & set(contents.distinct))
        return contents

    def _refuse_any(self, faulty: NDArray[np.bool_], chunk: _Chunk, name: str, role: str, problem: str) -> None:
        if faulty.any():
            cell = chunk[name][row := int(faulty.argmax())].as_py()
            holds = f"holds {cell[:80]!r}" if cell and cell.strip() else "is empty"
            raise DataError(f"{role} column {name!r} in data row {self._rows_before + row + 1:,} {holds}{problem}")

    def _numbers(self, chunk: _Chunk, name: str) -> NDArray[np.float32]:
        cells, places = _distinct(chunk[name])
        numbers = parse_numbers(cells, self._decimal)
        faulty = np.isinf(numbers)
        if name in self.roles.categorical:
            with np.errstate(invalid="ignore"):
                examples = ((self._contents.texts, faulty), (self._contents.fractions, numbers % 1 > 0))
            for kept, found in examples:
                if found.any():
                    kept.setdefault(name, cells[int(found.argmax())].as_py()[:80])
            numbers[faulty] = np.nan
        elif faulty.any():
            problem = (
                f", which is not a finite number with the decimal mark {self._decimal!r}. Mend or empty the cell, "
                "set --data.decimal, or train with the column in --data.categorical."
            )
            self._refuse_any(faulty[places], chunk, name, "numeric", problem)
        return squash(numbers.astype(np.float32))[places]

    def _weights(self, chunk: _Chunk, name: str) -> NDArray[np.float64]:
        weights = parse_numbers(chunk[name], self._decimal)
        self._refuse_any(~np.isfinite(weights) | (weights < 0), chunk, name, "weight", ". Give a number of 0 or more.")
        return weights

    def _times(self, chunk: _Chunk, name: str) -> NDArray[np.float64]:
        """Numbers as they are, and dates in seconds. Only a date that starts with its year has one reading."""
        cells, places = _distinct(chunk[name])
        times = parse_numbers(cells, self._decimal)
        if self._times_are_numbers is None:
            self._times_are_numbers = bool(np.isfinite(times[0]))
        if not self._times_are_numbers:
            seconds = r"if(regexp_matches(cell, '^\s*\d{4}[-/]'), epoch(TRY_CAST(cell AS TIMESTAMPTZ)), NULL)"
            dates = self._database.from_arrow(pa.table({"cell": cells})).project(seconds).to_arrow_table()
            times = dates.column(0).to_numpy()
        problem = ". Give every row a number, or every row a time such as 2024-01-31 or 2024-01-31 18:00:00+01:00."
        self._refuse_any(~np.isfinite(times)[places], chunk, name, "time", problem)
        return times[places]

    def _hash(self, name: str, cells: pa.Array) -> tuple[pa.Array, Hashes]:
        has_plus = (np.frombuffer(cells.buffers()[2] or b"", np.uint8) == ord("+")).any()
        if has_plus and pc.match_substring_regex(cells, _ROUNDED).true_count:
            self._rounded.add(name)
        cells = canonical(cells)
        hashes = hash_cells(cells, self.roles.wide)
        self._distinct[name].add(hashes.astype(np.uint32, copy=False))
        return cells, hashes

    def _hashes(self, chunk: _Chunk, name: str) -> Hashes:
        cells, places = _distinct(chunk[name])
        return self._hash(name, cells)[1][places]

    def _bags(self, chunk: _Chunk, name: str) -> tuple[NDArray[np.int64], Hashes]:
        lists = chunk[name]
        if pa.types.is_string(lists.type):
            lists = pc.split_pattern(lists, self.roles.value_separator)
        cells, places = _distinct(pc.list_flatten(lists))
        cells, hashes = self._hash(name, cells)
        filled = np.asarray(pc.not_equal(cells, ""))[places]
        ends = np.cumsum(np.asarray(pc.list_value_length(lists).fill_null(0)), dtype=np.int64)
        return np.diff(ends - np.searchsorted(np.flatnonzero(~filled), ends), prepend=0), hashes[places[filled]]

    def _labels(self, chunk: _Chunk, name: str) -> NDArray[np.uint8]:
        """Each row's place among the label's values, which are kept in order of appearance."""
        cells, places = _distinct(chunk[name])
        values = [cell.casefold() for cell in canonical(cells).to_pylist()]
        # A file with decimal commas writes 1.0 as 1,0.
        values = [re.sub(r"^(-?\d+),0+$", r"\1", value) for value in values]
        counts = self._contents.labels[name]
        for place, (value, count) in enumerate(zip(values, np.bincount(places), strict=True)):
            if not value:
                self._refuse_any(places == place, chunk, name, "label", ". Fill or remove the row.")
            if value not in counts and len(counts) == 2:
                seen = " and ".join(f"{known[:80]!r}" for known in counts)
                problem = ". Choose a column with two values, or remove the rows that are not data."
                self._refuse_any(places == place, chunk, name, f"the label is not binary: after {seen},", problem)
            counts[value] = counts.get(value, 0) + int(count)
        return np.array([list(counts).index(value) for value in values], np.uint8)[places]


def _marked(cells: pa.Array) -> pa.Array:
    """The cells, unless none of them holds a point or a comma. That is quick to see, and so for counts."""
    characters = np.frombuffer(cells.buffers()[2] or b"", np.uint8)
    return cells if (characters == ord(".")).any() or (characters == ord(",")).any() else cells[:0]
