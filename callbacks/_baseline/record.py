"""A run's record: each step's loss and a sketch of each weight's change, the same under any plan."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.fabric.utilities.cloud_io import get_filesystem
from torch import Tensor

from lightning_rec._common.files import replacing
from lightning_rec.callbacks._baseline.checks import Check, Tolerances, output_error

KIND, FORMAT = "lightning_rec baseline record", 1

_BUCKETS = 32
_MASK = 2**32 - 1


class Change(NamedTuple):
    sketch: list[float]
    slack: float
    """The norm of the part of the change that rounding may decide."""


class Entry(NamedTuple):
    loss: float
    changes: dict[str, Change]


def sketch(change: Tensor, rows: Tensor | None = None) -> list[float]:
    """A count sketch: two are about as far apart as their tensors. The hash is part of the format.

    ``rows`` says which rows of a table ``change`` holds.
    """
    index = torch.arange(change.numel(), device=change.device)
    if rows is not None:
        index = (rows[:, None] * change.shape[1] + index[: change.shape[1]]).flatten() if len(rows) else index
    hashed = (index ^ (index >> 32)) & _MASK
    for _ in range(2):
        hashed = ((hashed ^ (hashed >> 16)) * 0x45D9F3B) & _MASK
    hashed ^= hashed >> 16
    signed = change.flatten().double() * (1 - 2 * (hashed & 1))
    return signed.new_zeros(_BUCKETS).index_add_(0, (hashed >> 1) % _BUCKETS, signed).tolist()


def check_against(recorded: Entry, entry: Entry, tolerances: Tolerances) -> Iterator[Check]:
    # Unlike the reference model, an earlier run does not start each step from this run's weights, so their losses drift
    # apart.
    losses = torch.tensor([entry.loss, recorded.loss], dtype=torch.float64)
    yield Check("loss against the record", output_error(*losses), 10 * tolerances.output)
    for name in {**recorded.changes, **entry.changes}:
        old, new = recorded.changes.get(name), entry.changes.get(name)
        error = math.inf if old is None or new is None else _distance(old, new)
        yield Check(f"'{name}' against the record", error, tolerances.update)


def _distance(old: Change, new: Change) -> float:
    broken = [not all(map(math.isfinite, change.sketch)) for change in (old, new)]
    if any(broken):
        return 0.0 if all(broken) else math.inf
    excess = math.dist(old.sketch, new.sketch) - old.slack - new.slack
    return excess / max(math.hypot(*old.sketch), math.hypot(*new.sketch)) if excess > 0 else 0.0


def save(path: str, entries: Mapping[int, Entry]) -> None:
    steps = [
        {"step": step, "loss": entry.loss, "changes": {name: c._asdict() for name, c in entry.changes.items()}}
        for step, entry in entries.items()
    ]
    write_json(path, {"kind": KIND, "format": FORMAT, "steps": steps})


def load(path: str) -> dict[int, Entry]:
    remedy = "Give `compare_with` a file that BaselineComparison(save_record=...) wrote."
    try:
        content = json.loads(get_filesystem(path).cat_file(path))
        kind, version = content["kind"], content["format"]
        if (kind, version) == (KIND, FORMAT):
            return {int(step["step"]): _entry(step) for step in content["steps"]}
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no record at {path}. {remedy}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a baseline record, or is damaged ({error!r}). {remedy}") from error
    if kind != KIND:
        raise ValueError(f"{path} is a {kind}, not a baseline record. {remedy}")
    raise ValueError(
        f"{path} has format {version}, and this release of lightning_rec reads format {FORMAT}. Upgrade "
        "lightning_rec, or record the run again."
    )


def _entry(step: dict[str, Any]) -> Entry:
    changes = {
        name: Change([_float(value) for value in change["sketch"]], _float(change["slack"]))
        for name, change in step["changes"].items()
    }
    if any(len(change.sketch) != _BUCKETS for change in changes.values()):
        raise ValueError(f"a sketch does not have {_BUCKETS} numbers")
    return Entry(_float(step["loss"]), changes)


def _float(value: Any) -> float:
    return math.nan if value is None else float(value)


def write_json(path: str, content: Any) -> None:
    """Replace the file in one move. JSON has no NaN or infinity, so they become null."""
    text = json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None))
    files = get_filesystem(path)
    if not isinstance(files, LocalFileSystem):
        # An object store shows an object whole or not at all.
        files.pipe_file(path, f"{text}\n".encode())
        return
    with replacing(Path(files._strip_protocol(path))) as partial:
        partial.write_text(f"{text}\n")
