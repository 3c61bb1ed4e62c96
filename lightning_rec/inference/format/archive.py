"""The export on disk: one uncompressed zip file of JSON and raw little-endian tensors."""

import json
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_rec._common import progress
from lightning_rec._common.files import replacing
from lightning_rec.inference.format.errors import ExportError
from lightning_rec.inference.format.graph import DTYPES, StoredGraph, dtype_name
from lightning_rec.inference.format.manifest import ExportManifest
from lightning_rec.inference.format.tables import row_bytes

FORMAT = "lightning-rec export"
VERSION = 3
_ENCRYPTED = 1
_READ_BYTES = 1 << 24


@dataclass(frozen=True)
class ExportContents:
    manifest: ExportManifest
    graphs: list[StoredGraph]
    """One for each branch."""
    constants: Mapping[str, Tensor]
    read_table: Callable[[int], Tensor]
    version: int = VERSION


def write(path: Path, contents: ExportContents) -> None:
    header = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": {name: version(name) for name in ("lightning-rec", "torch")},
        "model": asdict(contents.manifest),
        "constants": {
            name: {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
            for name, tensor in contents.constants.items()
        },
    }
    with replacing(path) as partial, zipfile.ZipFile(partial, "x") as archive:
        archive.writestr("description.txt", contents.manifest.describe() + "\n")
        archive.writestr("manifest.json", json.dumps(header, indent=1))
        for branch, graph in enumerate(contents.graphs):
            archive.writestr(_graph_member(branch), json.dumps(graph))
        for name, tensor in contents.constants.items():
            _write_tensor(archive, f"constants/{name}", tensor)
        for index in range(len(contents.manifest.tables)):
            _write_tensor(archive, f"tables/{index}", contents.read_table(index))


def _graph_member(branch: int) -> str:
    return f"graphs/{branch}.json" if branch else "graph.json"


def _write_tensor(archive: zipfile.ZipFile, name: str, tensor: Tensor) -> None:
    with archive.open(name, "w", force_zip64=True) as member:
        progress.Writer(member).write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


@contextmanager
def read(path: Path) -> Iterator[ExportContents]:
    """Open an export. Whatever is wrong with it, here or in the ``with`` block, is raised with its name."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield _contents(archive)
        except ExportError as error:
            raise ExportError(f"Cannot load '{path}': {error}.") from None
        except (
            zipfile.BadZipFile,
            EOFError,
            LookupError,
            NotImplementedError,
            OSError,
            TypeError,
            ValueError,
        ) as error:
            raise ExportError(
                f"Cannot load '{path}': it is damaged, incomplete or no export ({error!r}). "
                "Copy it again, or export the model again."
            ) from error


def _contents(archive: zipfile.ZipFile) -> ExportContents:
    if any(info.flag_bits & _ENCRYPTED or info.compress_type != zipfile.ZIP_STORED for info in archive.infolist()):
        raise ValueError("it is encrypted or compressed")
    if "manifest.json" not in archive.namelist():
        raise ExportError("it has no manifest.json. A checkpoint must go through `lightning-rec export` first")
    header: dict[str, Any] = json.loads(archive.read("manifest.json"))
    if header["format"] != FORMAT:
        raise ValueError(f"its format is {header['format']!r}")
    if header["version"] > VERSION:
        raise ExportError(
            f"it has format version {header['version']}, and this release reads up to version {VERSION}. "
            "Upgrade lightning-rec"
        )
    manifest = ExportManifest.from_json(header["model"], header["version"])
    constants = {
        name: _read_tensor(archive, f"constants/{name}", DTYPES[spec["dtype"]], spec["shape"])
        for name, spec in header["constants"].items()
    }

    def read_table(index: int) -> Tensor:
        table = manifest.tables[index]
        return _read_tensor(archive, f"tables/{index}", torch.uint8, [table.rows, row_bytes(table.dim, table.dtype)])

    graphs = [json.loads(archive.read(_graph_member(branch))) for branch in range(len(manifest.branches))]
    return ExportContents(manifest, graphs, constants, read_table, header["version"])


def _read_tensor(archive: zipfile.ZipFile, name: str, dtype: torch.dtype, shape: list[int]) -> Tensor:
    size, found = math.prod(shape) * dtype.itemsize, archive.getinfo(name).file_size
    if found != size:
        raise ValueError(f"{name} has {found} bytes instead of {size}")
    tensor = torch.empty(shape, dtype=dtype)
    buffer = tensor.view(-1).view(torch.uint8).numpy().data
    # In pieces, as zipfile copies each read. It compares the checksum when it reaches the end.
    with archive.open(name) as member:
        for start in range(0, size, _READ_BYTES):
            buffer[start : start + _READ_BYTES] = member.read(_READ_BYTES)
    return tensor
