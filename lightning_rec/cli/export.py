"""``lightning-rec export``: from a checkpoint of the reference ranker to a file for serving."""

import sys
from pathlib import Path
from typing import Literal

import torch
from jsonargparse import auto_cli
from torch import Tensor
from torchrec import KeyedJaggedTensor

from lightning_rec._common import progress
from lightning_rec._common.ranks import Ranks
from lightning_rec.cli.settings import saved_settings
from lightning_rec.data import DataError
from lightning_rec.data.encoding import Encoding
from lightning_rec.inference import ExportError, export
from lightning_rec.ranker import Ranker
from lightning_rec.strategies.checkpoints import loading
from lightning_rec.strategies.checkpoints.location import Location
from lightning_rec.tbe.storage import Disk

_EXAMPLE_ROWS = 64


def export_checkpoint(
    *,
    ckpt_path: Path,
    output: Path = Path("model.lrec"),
    table_dtype: Literal["fp32", "fp16", "int8", "int4"] = "fp32",
    shards: int = 1,
) -> None:
    """Write a checkpoint's model as one file for serving. It scores raw rows, or takes (dense, sparse).

    Args:
        ckpt_path: The checkpoint that fit printed, a file or a folder.
        output: The file to write.
        table_dtype: How the tables are stored.
        shards: Into how many blocks of rows each table is split.
    """
    ckpt_path, output = ckpt_path.expanduser(), output.expanduser()
    settings = saved_settings(ckpt_path)["model"]
    if output.resolve().is_relative_to(ckpt_path.resolve()):
        raise DataError(f"--output is {output}, which would overwrite the checkpoint. Give another path.")
    encoding = Encoding.from_dict(settings["encoding"])
    # A checkpoint holds the optimizers' options as text, and an export has no use for them.
    settings.update(optimizer=None, table_optimizer=None, lr_scheduler=None)
    model = Ranker(**settings)
    with torch.device("meta"):
        model.configure_model()

    # Beside the output, as the system's temporary folder is often too small for the tables.
    disk = Disk(output.parent)
    output.parent.mkdir(parents=True, exist_ok=True)
    saved = loading.load(Location.of(ckpt_path), Ranks(torch.device("cpu")), weights_only=True)["state_dict"]
    with progress.showing("Loading the weights"):
        for name, tensor in saved.items():
            is_table = tensor.is_floating_point() and tensor.nbytes > progress.PIECE_BYTES
            saved[name] = disk.allocate(tensor.shape, torch.float32).copy_(tensor) if is_table else tensor.clone()
    model.load_state_dict(saved, assign=True)
    print(export(model.float(), _example(encoding), output, table_dtype, shards))
    print(f"\nexport: {output}")


def _example(encoding: Encoding) -> tuple[Tensor, KeyedJaggedTensor]:
    """Random rows, so that exporting needs no data file."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.ones(len(encoding.table_rows), _EXAMPLE_ROWS, dtype=torch.int32)
    lengths[len(encoding.categorical) :].random_(4, generator=generator)
    ids = [
        torch.randint(rows, (count,), generator=generator)
        for rows, count in zip(encoding.table_rows.values(), lengths.sum(dim=1).tolist(), strict=True)
    ]
    dense = torch.randn(_EXAMPLE_ROWS, len(encoding.numeric), generator=generator)
    return dense, KeyedJaggedTensor(encoding.sparse_keys, torch.cat(ids), lengths=lengths.flatten())


def main() -> None:
    try:
        auto_cli(export_checkpoint, args=sys.argv[2:], as_positional=False, prog="lightning-rec export")
    except (ExportError, OSError, ValueError) as error:
        sys.exit(f"lightning-rec: {error}")
