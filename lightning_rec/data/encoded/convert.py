"""The one pass over the files, which writes their rows as records."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import duckdb

from lightning_rec.data.encoded.encoder import Encoder
from lightning_rec.data.encoded.records import Contents
from lightning_rec.data.errors import DataError
from lightning_rec.data.files.listing import Listing, checksum
from lightning_rec.data.files.reader import connect, open_file
from lightning_rec.data.options import Dialect, Roles


def convert(listing: Listing, dialect: Dialect, roles: Roles, folder: Path) -> Contents:
    """Write the rows of the files to ``folder``, in order. The first file that has rows settles the columns."""
    with ExitStack() as stack:
        database = stack.enter_context(connect())
        threads = stack.enter_context(ThreadPoolExecutor(min(os.cpu_count() or 1, 8)))
        encoder = stack.enter_context(Encoder(roles, dialect.decimal, folder, threads, database.cursor()))
        has_header = False
        for path in listing.files:
            try:
                has_header |= _convert_file(path, dialect, encoder, database, folder)
            except DataError as error:
                raise DataError(f"Cannot read {path}: {error}") from None
        if encoder.contents is None:
            problem = "it has a header but no rows" if has_header else "the file is empty"
            raise DataError(f"Cannot read {listing.name}: {problem}.")
        checksums = [checksum(path) for path in listing.files]
        return replace(encoder.finish(), fingerprint=hashlib.sha256(ascii(checksums).encode()).hexdigest()[:16])


def _convert_file(
    path: Path, dialect: Dialect, encoder: Encoder, database: duckdb.DuckDBPyConnection, folder: Path
) -> bool:
    """Whether the file has columns. A job that had nothing to write leaves a part without any."""
    # The reading thread ends before the file closes, also after an error.
    with open_file(path, dialect, encoder.roles, database, folder / "unpacked") as file, ThreadPoolExecutor(1) as ahead:
        if not file.names:
            return False
        roles = encoder.roles.resolve(file.names, file.lists, file.unfit)
        chunks, rows = file.chunks(roles.read), 0
        chunk = next(chunks, None)
        while chunk is not None:
            following = ahead.submit(lambda: next(chunks, None))
            rows += encoder.write(chunk, roles, file.delimiter, rows)
            chunk = following.result()
        if contents := encoder.contents:
            contents.columns = sorted({*contents.columns, *file.names} - {""})
            contents.rounded = sorted({*contents.rounded, *file.rounded})
            contents.unfit |= file.unfit
            contents.blank_rows += file.blank_rows
            contents.title_rows += file.titles
    return True
