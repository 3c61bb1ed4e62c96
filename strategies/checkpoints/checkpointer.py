"""What the strategy's checkpoint hooks do."""

import shlex
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.optim import Optimizer

from lightning_rec._common import progress
from lightning_rec._compat import lightning as _lightning
from lightning_rec.optim.split import parts_of
from lightning_rec.optim.wrappers import is_wrapper
from lightning_rec.strategies.checkpoints import loading, optimizers, saving
from lightning_rec.strategies.checkpoints.location import Location
from lightning_rec.strategies.checkpoints.manifest import (
    FORMAT,
    KEY,
    UNSHARDED,
    folder_in_use,
    format_for,
    is_sharded,
    require_known_format,
)
from lightning_rec.strategies.checkpoints.torchrec import keyed
from lightning_rec.strategies.checkpoints.torchrec.folder import is_foreign
from lightning_rec.strategies.checkpoints.torchrec.importing import Import
from lightning_rec.strategies.failures.watchdog import Watchdog
from lightning_rec.strategies.fused_optim.updates import steps_taken, uses
from lightning_rec.strategies.planner.sharded_model import ShardedModel
from lightning_rec.tbe.storage import DEVICE, in_order

_SAVER = "RecShardedStrategy on several ranks"


class Checkpointer:
    """Saves and restores sharded tables and their optimizer state.

    Lightning restores a model before ``setup``, when the tables have no place yet. Its hooks keep that order,
    and only the copying of the weights waits for the end of ``setup``.
    """

    def __init__(self, strategy: DDPStrategy, watchdog: Watchdog, torchrec_names: Mapping[str, str]) -> None:
        self._strategy, self._watchdog, self._torchrec_names = strategy, watchdog, torchrec_names
        self._import: Import | None = None
        self.sharded: ShardedModel | None = None
        self._before_setup = False
        self._waiting_weights: tuple[Mapping[str, Any], bool] | None = None
        self._opened = ""
        self._has_saved = False
        self._declined = ExitStack()

    @property
    def _module(self) -> LightningModule:
        assert self._strategy.lightning_module is not None
        return self._strategy.lightning_module

    @property
    def _plain_io(self) -> bool:
        # By name, since `pytorch_lightning` has a copy of the class.
        return type(self._strategy.checkpoint_io).__name__ == "TorchCheckpointIO"

    def before_setup(self) -> None:
        # Still open if an `on_exception` hook raised.
        self._declined.close()
        self._before_setup, self._waiting_weights = True, None

    def after_setup(self) -> None:
        waiting, self._waiting_weights, self._before_setup = self._waiting_weights, None, False
        if waiting is not None:
            self.load_weights(*waiting)
        if self._watchdog.ranks.size > 1 and self._module.trainer.state.fn == "fit":
            assert self.sharded is not None
            for optimizer in {*self._strategy.optimizers, *parts_of(self._strategy.optimizers)}:
                (keyed if is_wrapper(optimizer) else optimizers).shard_state_dict(optimizer, self.sharded.tables)
            # Better now than after the first epoch.
            for folder in self._callback_folders():
                self._require_shared(folder)

    def _callback_folders(self) -> list[Location]:
        return [Location.of(getattr(c, "dirpath", None) or ".") for c in self._module.trainer.checkpoint_callbacks]

    def _require_shared(self, path: Location) -> None:
        if not self._plain_io:
            raise ValueError(
                f"{_SAVER} cannot save through {type(self._strategy.checkpoint_io).__name__}, because every rank "
                "writes its own shards. Remove that plugin."
            )
        if path.protocol == "memory" or path.is_http:
            raise ValueError(
                f"{_SAVER} cannot use {path}, because every rank writes its own shards. Give a file system or an "
                "object store that all of them can write to."
            )

    def describe_state(self, state: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
        tables = self.sharded.tables if self.sharded else []
        return state if is_wrapper(optimizer) else optimizers.describe_state(state, optimizer, tables)

    def save(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any | None) -> None:
        ours: dict[str, Any] = {
            "format": format_for(self._module),
            **(self.sharded.record() if self.sharded else {"seeds": {}}),
        }
        if "optimizer_states" in checkpoint:
            ours["parameter_names"] = [optimizers.parameter_names(o, self._module) for o in self._strategy.optimizers]
            if any(kept := [keyed.record(optimizer, self._module) for optimizer in self._strategy.optimizers]):
                ours["wrappers"] = kept
        checkpoint = {**checkpoint, KEY: ours}
        path, is_first, self._has_saved = Location.of(filepath), not self._has_saved, True
        if self._watchdog.ranks.size == 1:
            if self._strategy.is_global_zero:
                self._save_file(checkpoint, filepath, storage_options)
            return
        if storage_options is not None:
            raise TypeError(f"{_SAVER} takes no `storage_options`. Leave them out.")
        self._require_shared(path)
        if obstacle := self._obstacle_to_saving():
            self._decline(f"The checkpoint {path} was not saved, because {obstacle}. Resume from an earlier one.")
            return
        loaders = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader")
        everyones = self._watchdog.ranks.gather(loaders)
        if all(everyones):
            ours["loaders"] = everyones
        as_file = self._is_uploaded(path)
        saving.save_sharded(checkpoint, path, self._watchdog.ranks, as_file)
        if is_first and not as_file:
            # `load_from_checkpoint` has no hook, and says only that this is a directory.
            rank_zero_info(
                f"{path} is a directory of shards, for ckpt_path. To make one file of it for load_from_checkpoint, "
                f"run: lightning-rec consolidate {shlex.quote(path.url)} OUTPUT"
            )

    def _save_file(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any | None) -> None:
        path = Location.of(filepath)
        # Lightning would put a remote checkpoint together in memory.
        spills = self.sharded is not None and any(t.local.storage is not DEVICE for t in self.sharded.tables)
        if self._plain_io and storage_options is None and (path.is_local or spills or is_sharded(path)):
            saving.save_file(checkpoint, path)
        else:
            self._strategy.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)

    def _is_uploaded(self, path: Location) -> bool:
        """Loggers look for a checkpoint callback's local files, and pass directories by without a word."""
        return (
            path.is_local
            and any(map(_lightning.uploads_checkpoints, self._module.trainer.loggers))
            and any(Path(path).is_relative_to(folder) for folder in self._callback_folders())
        )

    def _obstacle_to_saving(self) -> str | None:
        if not self._watchdog.all_ranks_are_here():
            return "it needs every rank's shards, and not all ranks are there to give them"
        fused = uses(self._strategy.optimizers, self.sharded.fused if self.sharded else [])
        steps = [steps_taken(optimizer.state.get(table.parameter, {})) for optimizer, _, table in fused]
        reached = self._module.trainer.global_step, steps
        if any(other != reached for other in self._watchdog.ranks.gather(reached)):
            return "the ranks stopped at different points of a step"
        return None

    def _decline(self, message: str) -> None:
        if not self._watchdog.in_exception_hooks:
            raise RuntimeError(message)
        # To raise would bury the exception that is being handled.
        warnings.warn(message, stacklevel=1)
        for callback in self._module.trainer.checkpoint_callbacks:
            self._declined.enter_context(_lightning.forget_saves(callback))

    def after_exception_hooks(self) -> None:
        self._declined.close()

    def remove(self, filepath: str | Path) -> None:
        path = Location.of(filepath)
        if not self._strategy.is_global_zero:
            return
        if self._plain_io or is_sharded(path):
            saving.remove(path)
        else:
            self._strategy.checkpoint_io.remove_checkpoint(filepath)

    def load(self, checkpoint_path: str | Path, weights_only: bool | None) -> dict[str, Any]:
        self._opened, path = str(checkpoint_path), Location.of(checkpoint_path)
        self._import = None
        if self._plain_io and is_foreign(path):
            self._import = Import(path, self._module, self._watchdog.ranks, self._torchrec_names)
            return self._import.checkpoint()
        if self._plain_io or is_sharded(loading.whole_of(path)):
            checkpoint = loading.load(path, self._watchdog.ranks, weights_only)
        else:
            if weights_only is None and self._opened.startswith("http"):
                # Lightning would take None for False there.
                weights_only = True
            checkpoint = self._strategy.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=weights_only)
        self._check_hyperparameters(checkpoint, path)
        ours = checkpoint.get(KEY, {"format": FORMAT})
        require_known_format(checkpoint_path, ours["format"])
        if len(ours.get("loaders", ())) == self._strategy.world_size and "loops" in checkpoint:
            checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = ours["loaders"][
                self._strategy.global_rank
            ]
        return checkpoint

    def _check_hyperparameters(self, checkpoint: Mapping[str, Any], path: Location) -> None:
        """LightningCLI builds the model with a checkpoint's hyperparameters, but only if that is a file."""
        module = self._module
        if self._has_saved or not path.is_local or not _lightning.built_by_cli(module):
            return
        saved, own = checkpoint.get(module.CHECKPOINT_HYPER_PARAMS_KEY, {}), module.hparams
        differences = [
            f"{name} is {own[name]!r} and was {value!r}"
            for name, value in saved.items()
            if name in own and name != "_instantiator" and _as_yaml_has_it(own[name]) != _as_yaml_has_it(value)
        ]
        if not differences or not (folder := folder_in_use(path)):
            return
        message = (
            f"The model's hyperparameters differ from those in {path}: {', '.join(differences)}. LightningCLI reads "
            f"them only from a file. To use the checkpoint's, pass --ckpt_path {path / folder / UNSHARDED}, which "
            "stands for the whole directory."
        )
        if module.trainer.state.fn != "fit":
            raise ValueError(message)
        # To go on training with other settings is a thing that people mean to do.
        rank_zero_warn(message)

    def load_weights(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        if self._before_setup:
            self._waiting_weights = checkpoint, strict
            return
        tables = self.sharded.tables if self.sharded else []
        for table in tables:
            saved = checkpoint["state_dict"].get(table.path)
            if saved is not None and tuple(saved.shape) != (table.rows_in(saved), table.width):
                raise ValueError(
                    f"Table '{table.name}' is {table.rows} x {table.width}, but in the checkpoint "
                    f"{self._opened} it is {' x '.join(map(str, saved.shape))}. Build the model with the "
                    "sizes that it was saved with."
                )
        with progress.showing("Loading the weights"), in_order():
            self._module.load_state_dict(checkpoint["state_dict"], strict=strict)
        if self.sharded:
            self.sharded.restore(checkpoint.get(KEY))

    def load_optimizers(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.sharded is not None
        try:
            with progress.showing("Loading the optimizer"), in_order():
                if self._import is not None:
                    self._import.load_optimizers(self._strategy.optimizers, self.sharded)
                for index, pair in enumerate(
                    zip(self._strategy.optimizers, checkpoint["optimizer_states"], strict=False)
                ):
                    self._load_optimizer(*pair, index, checkpoint.get(KEY, {}))
        except ValueError as error:
            raise ValueError(f"The optimizer in the checkpoint {self._opened} does not fit: {error}.") from error
        _lightning.move_state_to_device(self._strategy.optimizers, self._strategy.root_device)

    def _load_optimizer(
        self, optimizer: Optimizer, saved: Mapping[str, Any], index: int, ours: Mapping[str, Any]
    ) -> None:
        assert self.sharded is not None
        kept, saved_names = (dict(enumerate(ours.get(key, []))).get(index) for key in ("wrappers", "parameter_names"))
        if is_wrapper(optimizer):
            keyed.load(optimizer, saved, kept or {}, self.sharded)
            return
        names = optimizers.parameter_names(optimizer, self._module)
        optimizers.load_state(optimizer, saved, saved_names, names, self.sharded)
        keyed.load_warmups(optimizer, (kept or {}).get("warmups", []))


def _as_yaml_has_it(value: Any) -> Any:
    """Tuples as lists, and no objects, which two runs cannot compare."""
    if isinstance(value, Mapping):
        return {key: _as_yaml_has_it(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_yaml_has_it(item) for item in value]
    return value if isinstance(value, str | int | float) and value == value else None
