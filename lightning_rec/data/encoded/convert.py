"""Encodes a file's cells as the records of a store, a chunk at a time."""

import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_rec.data.encoded.records import RECORDS, Contents, bag_file
from lightning_rec.data.errors import DataError
from lightning_rec.data.files.listing import Listing, private_file
from lightning_rec.data.files.reader import open_file
from lightning_rec.data.hashing import DistinctCount, canonical, hash_cells
from lightning_rec.data.numbers import decimal_mark, parse_numbers
from lightning_rec.data.options import Dialect, Roles

_Chunk = dict[str, pa.Array]


def convert(listing: Listing, dialect: Dialect, roles: Roles, folder: Path) -> Contents:
    try:
        return _convert(listing.files[0], dialect, roles, folder)
    except DataError as error:
        raise DataError(f"Cannot read {listing.name}: {error}") from None


def _convert(path: Path, dialect: Dialect, roles: Roles, folder: Path) -> Contents:
    """Write the rows of ``path`` to ``folder``, in order."""
    with ExitStack() as stack:
        source = stack.enter_context(open_file(path, dialect, roles.named, folder))
        roles = roles.resolve(source.names, source.lists)
        chunks = (dict(zip(source.names, columns, strict=True)) for columns in source.chunks)
        chunk = next(chunks, None)
        if chunk is None:
            raise DataError("it has a header but no rows.")
        # Parquet's numbers reach us as DuckDB writes them, whatever the text files of this model use.
        decimal = (dialect.decimal if source.delimiter else ".") or decimal_mark(
            (chunk[name] for name in roles.numeric), source.delimiter
        )
        threads = stack.enter_context(ThreadPoolExecutor(min(os.cpu_count() or 1, 8)))
        encoder = _Encoder(roles, decimal, threads)
        names = [RECORDS, *map(bag_file, range(len(roles.multi_valued)))]
        files = [stack.enter_context(private_file(folder / name)) for name in names]
        while chunk is not None:
            following = threads.submit(lambda: next(chunks, None))
            for file, array in zip(files, encoder.encode(chunk), strict=True):
                file.write(array.data)
            chunk = following.result()
        return encoder.finish()


def _distinct(cells: pa.Array) -> tuple[pa.Array, NDArray[np.int32]]:
    """The distinct cells, and each row's place among them. Logs repeat, so this saves most work."""
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    return encoded.dictionary, np.asarray(encoded.indices)


class _Encoder:
    """Encodes the chunks of one file, in order, and keeps its totals."""

    def __init__(self, roles: Roles, decimal: str, threads: ThreadPoolExecutor) -> None:
        self.roles = roles
        self.decimal = decimal
        self.threads = threads
        self.contents = Contents(roles.label, [*roles.numeric], [*(roles.categorical or ())], [*roles.multi_valued])
        self.distinct = {name: DistinctCount() for name in (*self.contents.categorical, *roles.multi_valued)}
        self.bag_ids = Counter[str]()

    def encode(self, chunk: _Chunk) -> list[NDArray[np.generic]]:
        """The chunk's records, then the hashes of each multi-valued column."""
        contents = self.contents
        records = np.zeros(len(next(iter(chunk.values()))), contents.record)
        numbers = self.threads.map(partial(self._numbers, chunk), contents.numeric)
        hashes = self.threads.map(partial(self._hashes, chunk), contents.categorical)
        bags = self.threads.map(partial(self._bags, chunk), contents.multi_valued)
        if self.roles.label is not None:
            records["label"] = self._labels(chunk, self.roles.label)
        for field, columns in (("numbers", list(numbers)), ("hashes", list(hashes))):
            if columns:
                records[field] = np.stack(columns).T
        arrays: list[NDArray[np.generic]] = [records.view(np.uint8)]
        for position, (name, (lengths, values)) in enumerate(zip(contents.multi_valued, bags, strict=True)):
            records["bag_lengths"][:, position] = lengths
            records["bag_starts"][:, position] = self.bag_ids[name] + np.cumsum(lengths) - lengths
            self.bag_ids[name] += len(values)
            arrays.append(values)
        contents.rows += len(records)
        return arrays

    def finish(self) -> Contents:
        self.contents.distinct = {name: count.estimate() for name, count in self.distinct.items()}
        return self.contents

    def _where(self, name: str, faulty: NDArray[np.bool_]) -> str:
        return f"column {name!r} in data row {self.contents.rows + int(faulty.argmax()) + 1:,}"

    def _numbers(self, chunk: _Chunk, name: str) -> NDArray[np.float32]:
        cells, places = _distinct(chunk[name])
        numbers = parse_numbers(cells, self.decimal)[places]
        if (faulty := np.isinf(numbers)).any():
            cell = chunk[name][int(faulty.argmax())].as_py()
            raise DataError(
                f"numeric {self._where(name, faulty)} holds {cell[:80]!r}, which is not a finite number with "
                f"the decimal mark {self.decimal!r}. Mend or empty the cell, set --data.decimal, or take the "
                "column out of --data.numeric."
            )
        return numbers

    def _hashes(self, chunk: _Chunk, name: str) -> NDArray[np.uint32]:
        cells, places = _distinct(chunk[name])
        hashes = hash_cells(canonical(cells))
        self.distinct[name].add(hashes)
        return hashes[places]

    def _bags(self, chunk: _Chunk, name: str) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
        lists = chunk[name]
        if pa.types.is_string(lists.type):
            lists = pc.split_pattern(lists, self.roles.value_separator)
        cells, places = _distinct(pc.list_flatten(lists))
        cells = canonical(cells)
        hashes = hash_cells(cells)
        self.distinct[name].add(hashes)
        filled = np.asarray(pc.not_equal(cells, ""))[places]
        sizes = np.asarray(pc.list_value_length(lists).fill_null(0))
        rows = np.repeat(np.arange(len(lists)), sizes)
        return np.bincount(rows[filled], minlength=len(lists)), hashes[places[filled]]

    def _labels(self, chunk: _Chunk, name: str) -> NDArray[np.uint8]:
        """Each row's place among the label's values, which are kept in order of appearance."""
        cells, places = _distinct(chunk[name])
        values = [cell.casefold() for cell in canonical(cells).to_pylist()]
        # A file with decimal commas writes 1.0 as 1,0.
        values = [re.sub(r"^(-?\d+),0+$", r"\1", value) for value in values]
        counts = self.contents.labels
        for place, (value, count) in enumerate(zip(values, np.bincount(places), strict=True)):
            if not value:
                raise DataError(f"label {self._where(name, places == place)} is empty. Fill or remove the row.")
            if value not in counts and len(counts) == 2:
                seen = " and ".join(f"{known[:80]!r}" for known in counts)
                raise DataError(
                    f"the label is not binary: after {seen}, {self._where(name, places == place)} holds "
                    f"{value[:80]!r}. Choose a column with two values, or remove the rows that are not data."
                )
            counts[value] = counts.get(value, 0) + int(count)
        return np.array([list(counts).index(value) for value in values], np.uint8)[places]
