"""Opens a file of any format and compression that is read."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from lightning_rec.data.errors import DataError
from lightning_rec.data.files.listing import private_file
from lightning_rec.data.files.parquet import ParquetFile
from lightning_rec.data.files.text import TextFile
from lightning_rec.data.options import Dialect, Roles

# By how a file starts. Each of these verifies the checksums that its format has, when it comes to them.
_OPENERS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda path: io.BufferedReader(pa.input_stream(path, "zstd")),
    rb"\x04\x22\x4d\x18": lambda path: io.BufferedReader(pa.input_stream(path, "lz4")),
}
_OTHER_FORMATS = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or a zip archive",
    rb"(?s).{257}ustar[ \0]": "a tar archive",
    rb"ARROW1|FEA1|Obj\x01|ORC[\0-\x08\n-\x1f]": "an Arrow, Avro or ORC file",
    rb"\s*(\[\s*)?\{\s*\"": "JSON",
}


def connect() -> duckdb.DuckDBPyConnection:
    # One thread keeps DuckDB's memory small. Encoding the cells is the parallel part.
    config = {"threads": 1, "autoinstall_known_extensions": False, "enable_external_file_cache": False}
    database = duckdb.connect(config={**config, "temp_directory": ""})
    return database.execute("SET enable_progress_bar=false; SET TimeZone='UTC'")


@contextmanager
def open_file(
    path: Path, dialect: Dialect, roles: Roles, database: duckdb.DuckDBPyConnection, scratch: Path
) -> Iterator[TextFile | ParquetFile]:
    """Its contents decide how a file is read, not its name. ``scratch`` is a name at which it may be unpacked."""
    with ExitStack() as stack:
        stream = stack.enter_context(path.open("rb"))
        unpack = next((opener for magic, opener in _OPENERS.items() if re.match(magic, stream.peek(16))), None)
        with _naming_damage():
            if unpack:
                stream = stack.enter_context(unpack(path))
            start = stream.peek(512)
            for magic, kind in _OTHER_FORMATS.items():
                if re.match(magic, start):
                    raise DataError(f"it is {kind}. Save or unpack it as CSV, TSV or Parquet.")
            if not re.match(rb"PAR1(?!\w*[,;\t|])", start):
                yield TextFile(stream, dialect, roles, database)
                return
        if unpack:
            # Parquet is read from its end, which a compressed stream cannot seek to.
            stack.callback(scratch.unlink, missing_ok=True)
            with private_file(scratch) as unpacked, _naming_damage():
                shutil.copyfileobj(stream, unpacked)
            stream = stack.enter_context(scratch.open("rb"))
        with _naming_damage():
            yield ParquetFile(stream, dialect, database)


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        if getattr(error, "errno", None):  # the system's fault, such as a full disk, and not the file's
            raise
        raise DataError(
            f"it is damaged or cut short: {error}. Check that the file is whole, or copy it again."
        ) from None
