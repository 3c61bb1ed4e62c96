"""Finds the checkpoint that a subcommand starts from, and reads the settings of the run that wrote it."""

import pickle
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities import rank_zero_info

from lightning_rec.data import DataError
from lightning_rec.strategies.checkpoints import loading
from lightning_rec.strategies.checkpoints.location import Location

_KEYS = {"model": LightningModule.CHECKPOINT_HYPER_PARAMS_KEY, "data": LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY}
_SHAPES = ("embedding_dim", "cross_layers", "cross_rank", "hidden")


def saved_settings(checkpoint: str | Path) -> dict[str, dict[str, Any]]:
    """The ``model`` and ``data`` options of the run that wrote a checkpoint. No weights are read."""
    # The strategy verifies every byte later, with the work shared among the ranks.
    try:
        saved = loading.find(Location.of(checkpoint)).open(weights_only=True)
    except FileNotFoundError:
        raise DataError(f"There is no checkpoint at {checkpoint}. fit prints the path of the one it saves.") from None
    except (ValueError, RuntimeError, OSError, LookupError, EOFError, pickle.UnpicklingError) as error:
        cause = str(error).partition("\n")[0]
        raise DataError(f"{checkpoint} is not a checkpoint that fit saved, or it is damaged: {cause}") from None
    if not isinstance(saved, dict) or "encoding" not in saved.get(_KEYS["model"], {}):
        raise DataError(f"{checkpoint} is not a checkpoint of the reference ranker. Give one that fit saved.")
    return {
        group: {name: value for name, value in saved.get(key, {}).items() if not name.startswith("_")}
        for group, key in _KEYS.items()
    }


def last_checkpoint(callbacks: Any) -> str | None:
    """What ``--ckpt_path last`` means to these configured callbacks, where they name their folder."""
    configured = callbacks if isinstance(callbacks, list) else [callbacks] if callbacks else []
    folders = [Location.of(path) for callback in configured if (path := callback.get("init_args.dirpath"))]
    found = [path for folder in folders if folder.is_local for path in Path(folder).glob("last*.ckpt") if path.exists()]
    return str(max(found, key=lambda path: path.stat().st_mtime_ns)) if found else None


def require_usable(now: dict[str, dict[str, Any]], saved: dict[str, dict[str, Any]], training: bool) -> None:
    """Refuse an option that differs from the checkpoint's, where a trained model cannot follow it."""
    fixed = [("model", name) for name in saved["model"] if name not in ("learning_rate", "encoding", "capacity_factor")]
    for group, name in (*fixed, ("data", "max_table_rows"), ("data", "table_budget")):
        before = saved[group].get(name, now[group].get(name))
        if now[group].get(name) == (list(before) if isinstance(before, tuple) else before):
            continue
        problem = f"--{group}.{name} is {now[group].get(name)}, but the checkpoint was trained with {before}"
        if training or name in _SHAPES:
            raise DataError(f"{problem}. Leave that option out, or train a new model.")
        rank_zero_info(f"{problem}. It has no bearing on the scores.")
