"""The format's version, and the list of files that makes a directory a checkpoint and proves what in it is ours."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from torch import nn

from lightning_rec.nn.dynamic import DynamicTable
from lightning_rec.strategies.checkpoints.location import AnyPath, Location

FORMAT, WITH_RAW_IDS = 1, 2
"""The second adds the maps of raw ids. Every other checkpoint, and the manifest, stay in the first."""
KEY = "lightning_rec"
"""The entry that we add to Lightning's checkpoint."""
REFERENCE = "lightning_rec.sharded_tensor"
"""In the unsharded part, ``{REFERENCE: key}`` stands where a sharded tensor was."""
MANIFEST, UNSHARDED, METADATA = "manifest.json", "unsharded.pt", ".metadata"
DATA_FOLDER = re.compile(r"data-[0-9a-f]{12}")
CLAIM = re.compile(r"\.saving-[0-9a-f]{12}")
_DATA_FILE = re.compile(r"unsharded\.pt|\.metadata|__\d+_\d+\.distcp")
BUFFER_BYTES = 16 * 2**20
ABANDONED_AFTER = 24 * 3600
"""Seconds after which a save is taken for dead, where no lock can tell."""


def damaged(checkpoint: AnyPath, why: str) -> ValueError:
    return ValueError(
        f"The checkpoint {checkpoint} is damaged or incomplete: {why}. Copy it again, or use an earlier one."
    )


def format_for(model: nn.Module) -> int:
    return WITH_RAW_IDS if any(isinstance(module, DynamicTable) for module in model.modules()) else FORMAT


def require_known_format(checkpoint: AnyPath, version: object) -> None:
    if version not in (FORMAT, WITH_RAW_IDS):
        raise ValueError(
            f"The checkpoint {checkpoint} has format {version!r}, but this release reads up to {WITH_RAW_IDS}. "
            "Upgrade lightning-rec."
        )


@dataclass(frozen=True)
class Digest:
    size: int
    crc32: int


@dataclass(frozen=True)
class Manifest:
    folder: str
    """Every save has a folder of its own, so that replacing the manifest switches all files at once."""
    files: dict[str, Digest]

    def text(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def read(cls, path: AnyPath) -> "Manifest":
        """Raises ``ValueError``, which says what else the folder is, unless it is a checkpoint."""
        checkpoint = Location.of(path)
        try:
            entries = json.loads((checkpoint / MANIFEST).call("cat_file"))
            version = int(entries["format"])
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, KeyError, TypeError) as error:
            raise _not_a_checkpoint(checkpoint) from error
        require_known_format(checkpoint, version)
        try:
            folder, files = entries["folder"], {name: Digest(**d) for name, d in entries["files"].items()}
            inside = DATA_FOLDER.fullmatch(folder) and all(map(_DATA_FILE.fullmatch, files))
        except (AttributeError, KeyError, TypeError) as error:
            raise _not_a_checkpoint(checkpoint) from error
        if not inside:
            raise damaged(checkpoint, f"{MANIFEST} names files that are no part of one")
        return cls(folder, files)


def _not_a_checkpoint(folder: Location) -> ValueError:
    names = folder.names()
    if any(map(DATA_FOLDER.fullmatch, names)):
        return damaged(folder, f"{MANIFEST} is missing or unreadable")
    if DATA_FOLDER.fullmatch(folder.name) and UNSHARDED in names:
        what = f"is one part of a checkpoint. Give {folder.parent}"
    elif METADATA not in names and any(name.endswith(".distcp") for name in names):
        return damaged(folder, f"it has the files of torch.distributed.checkpoint, but not their index, {METADATA}")
    elif METADATA in names:
        what = (
            "was saved by torch.distributed.checkpoint, as TorchRec's and FSDP's checkpoints are, and not by "
            "rec_sharded. Only a Trainer with that strategy reads it, as ckpt_path"
        )
    elif ".snapshot_metadata" in names:
        what = "was saved by TorchSnapshot, and not by rec_sharded. Read it into the model with Snapshot.restore"
    elif inside := [name for name in names if name.endswith(".ckpt")]:
        what = f"is a folder of checkpoints. Give one of them, such as {folder / inside[-1]}"
    else:
        what = f"is a folder with no {MANIFEST} of rec_sharded's. Give the path that a checkpoint was saved to"
    return ValueError(f"{folder} {what}.")


def folder_in_use(checkpoint: Location) -> str | None:
    """The data folder that the manifest names, or None if there is no manifest. One that is not ours raises."""
    try:
        return Manifest.read(checkpoint).folder
    except ValueError:
        if MANIFEST not in checkpoint.names():
            return None
    # Another run may have committed just now.
    return Manifest.read(checkpoint).folder


def is_sharded(path: Location) -> bool:
    try:
        return not path.is_http and folder_in_use(path) is not None
    except (ValueError, OSError, ImportError):
        # It may be an address that only the user's CheckpointIO can open.
        return False


def data_files(folder: Location) -> list[Location]:
    """What a save wrote in a data folder. Files that were put there later, or that a link leads to, are not ours."""
    if folder.is_local and Path(folder).is_symlink():
        return []
    return [folder / name for name in folder.names() if _DATA_FILE.fullmatch(name)]


def require_room(target: Location, for_file: bool) -> None:
    """Refuse a folder that is no checkpoint, and one that would take someone's files with it if it became a file."""
    try:
        folder = folder_in_use(target)
    except ValueError:
        others, folder = [MANIFEST], None
    else:
        names = [name for name in target.names() if name != MANIFEST and not CLAIM.fullmatch(name)]
        others = [name for name in names if not DATA_FOLDER.fullmatch(name)]
        if for_file and target.is_local:
            ours = data_files(target / folder) if folder else []
            others += [
                f"{name}/{inner}"
                for name in filter(DATA_FOLDER.fullmatch, names)
                for inner in (target / name).names()
                if target / name / inner not in ours
            ]
    if others and folder is None:
        raise IsADirectoryError(
            f"{target} is a directory that holds something other than a checkpoint ({others[0]}). Give the "
            f"checkpoint a name of its own, such as {target / 'model.ckpt'}"
        )
    if others and for_file and target.is_local:
        raise IsADirectoryError(
            f"one file would replace the directory {target}, and with it {others[0]}, which is no part of the "
            "checkpoint. Move that out, or save under another name"
        )
