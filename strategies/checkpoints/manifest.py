"""The format's version, and the list of files that makes a directory a checkpoint."""

import json
import re
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

FORMAT = 1
KEY = "lightning_rec"
"""The entry that we add to Lightning's checkpoint."""
MANIFEST = "manifest.json"
DATA_FOLDER = re.compile(r"data-[0-9a-f]+")
BUFFER_BYTES = 16 * 2**20


def damaged(checkpoint: Path, why: str) -> ValueError:
    return ValueError(
        f"The checkpoint {checkpoint} is damaged or incomplete: {why}. Copy it again, or use an earlier one."
    )


def require_known_format(checkpoint: Path | str, version: object) -> None:
    if version != FORMAT:
        raise ValueError(
            f"The checkpoint {checkpoint} has format {version!r}, but this release reads format {FORMAT}. "
            "Upgrade lightning-rec."
        )


@dataclass(frozen=True)
class Digest:
    size: int
    crc32: int

    @classmethod
    def of(cls, path: Path) -> "Digest":
        size = crc32 = 0
        with path.open("rb") as file:
            while block := file.read(2**20):
                size, crc32 = size + len(block), zlib.crc32(block, crc32)
        return cls(size, crc32)


@dataclass(frozen=True)
class Manifest:
    folder: str
    """Every save has a folder of its own, so that replacing the manifest switches all files at once."""
    files: dict[str, Digest]

    def text(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def read(cls, checkpoint: Path) -> "Manifest":
        try:
            entries = json.loads((checkpoint / MANIFEST).read_bytes())
            version = entries["format"]
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise damaged(checkpoint, f"{MANIFEST} is missing or unreadable") from error
        require_known_format(checkpoint, version)
        try:
            folder, files = entries["folder"], {name: Digest(**d) for name, d in entries["files"].items()}
            inside = DATA_FOLDER.fullmatch(folder) and not any("/" in name for name in files)
        except (AttributeError, KeyError, TypeError) as error:
            raise damaged(checkpoint, f"{MANIFEST} is unreadable") from error
        if not inside:
            raise damaged(checkpoint, f"{MANIFEST} names files outside of it")
        return cls(folder, files)

    def verify(self, checkpoint: Path, share: slice) -> None:
        """Read a share of the files through, and compare them with what was written."""
        for name, expected in list(self.files.items())[share]:
            path, shown = checkpoint / self.folder / name, f"{self.folder}/{name}"
            if not path.is_file():
                raise damaged(checkpoint, f"{shown} is missing")
            if path.stat().st_size != expected.size:
                raise damaged(checkpoint, f"{shown} has {path.stat().st_size} bytes, not {expected.size}")
            if Digest.of(path) != expected:
                raise damaged(checkpoint, f"{shown} fails its checksum")
