"""What the strategy's checkpoint hooks do."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch.optim import Optimizer

from lightning_rec._compat import lightning as _lightning
from lightning_rec.strategies.checkpoints import atomic, optimizers, storage
from lightning_rec.strategies.checkpoints.manifest import FORMAT, KEY, require_known_format
from lightning_rec.strategies.failures.watchdog import Watchdog
from lightning_rec.strategies.fused_optim.updates import steps_taken, uses
from lightning_rec.strategies.planner.sharded_model import ShardedModel

_SAVER = "RecShardedStrategy on several ranks"


class Checkpointer:
    """Saves and restores sharded tables and their optimizer state.

    Lightning restores a model before ``setup``, when the tables have no place yet. Its hooks keep that order,
    and only the copying of the weights waits for the end of ``setup``.
    """

    def __init__(self, strategy: DDPStrategy, watchdog: Watchdog) -> None:
        self._strategy, self._watchdog = strategy, watchdog
        self.sharded: ShardedModel | None = None
        self._before_setup = False
        self._waiting_weights: tuple[Mapping[str, Any], bool] | None = None
        self._opened = ""

    @property
    def _module(self) -> LightningModule:
        assert self._strategy.lightning_module is not None
        return self._strategy.lightning_module

    @property
    def _plain_io(self) -> bool:
        return type(self._strategy.checkpoint_io) is TorchCheckpointIO

    def before_setup(self) -> None:
        self._before_setup, self._waiting_weights = True, None

    def after_setup(self) -> None:
        waiting, self._waiting_weights, self._before_setup = self._waiting_weights, None, False
        if waiting is not None:
            self.load_weights(*waiting)
        if self._strategy.world_size > 1 and self._strategy.optimizers:
            # Better now than after the first epoch.
            for callback in self._module.trainer.checkpoint_callbacks:
                self._shared_path(getattr(callback, "dirpath", None) or ".")

    def _shared_path(self, path: str | Path) -> Path:
        if not self._plain_io:
            raise ValueError(
                f"{_SAVER} cannot save through {type(self._strategy.checkpoint_io).__name__}, because every rank "
                "writes its own shards. Remove that plugin."
            )
        return storage.local_path(path, _SAVER)

    def describe_state(self, state: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
        tables = self.sharded.tables if self.sharded else []
        return optimizers.describe_state(state, optimizer, tables)

    def save(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any | None) -> None:
        ours: dict[str, Any] = {"format": FORMAT, **(self.sharded.record() if self.sharded else {"seeds": {}})}
        if "optimizer_states" in checkpoint:
            ours["parameter_names"] = [optimizers.parameter_names(o, self._module) for o in self._strategy.optimizers]
        checkpoint = {**checkpoint, KEY: ours}
        if self._watchdog.ranks.size == 1:
            if self._plain_io and storage_options is None and storage.is_local(filepath):
                storage.save_file(lambda _: checkpoint, storage.local_path(filepath, _SAVER))
            elif self._strategy.is_global_zero:
                self._strategy.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)
            return
        if storage_options is not None:
            raise TypeError(f"{_SAVER} takes no `storage_options`. Leave them out.")
        path = self._shared_path(filepath)
        if obstacle := self._obstacle_to_saving():
            self._decline(f"The checkpoint {path} was not saved, because {obstacle}. Resume from an earlier one.")
            return
        loaders = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader")
        everyones = self._watchdog.ranks.gather(loaders)
        if all(everyones):
            ours["loaders"] = everyones
        storage.save_directory(checkpoint, path, self._watchdog.ranks)

    def _obstacle_to_saving(self) -> str | None:
        if not self._watchdog.all_ranks_are_here():
            return "it needs every rank's shards, and not all ranks are there to give them"
        fused = uses(self._strategy.optimizers, self.sharded.fused if self.sharded else [])
        steps = [steps_taken(optimizer.state.get(table.parameter, {})) for optimizer, _, table in fused]
        progress = self._module.trainer.global_step, steps
        if any(other != progress for other in self._watchdog.ranks.gather(progress)):
            return "the ranks stopped at different points of a step"
        return None

    def _decline(self, message: str) -> None:
        if not self._watchdog.in_exception_hooks:
            raise RuntimeError(message)
        # To raise would bury the exception that is being handled.
        warnings.warn(message, stacklevel=1)
        for callback in self._module.trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                # It would go on to replace the last good checkpoint with a link to this one.
                callback.save_last = False

    def remove(self, filepath: str | Path) -> None:
        if not self._strategy.is_global_zero:
            return
        if not (self._plain_io and storage.is_local(filepath)):
            self._strategy.checkpoint_io.remove_checkpoint(filepath)
        else:
            atomic.remove(storage.local_path(filepath, _SAVER))

    def load(self, checkpoint_path: str | Path, weights_only: bool | None) -> dict[str, Any]:
        self._opened = str(checkpoint_path)
        path = storage.local_path(checkpoint_path, _SAVER) if storage.is_local(checkpoint_path) else None
        if path is not None and (self._plain_io or path.is_dir()):
            checkpoint = storage.load(path, self._watchdog.ranks, weights_only)
        else:
            checkpoint = self._strategy.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=weights_only)
        ours = checkpoint.get(KEY, {"format": FORMAT})
        require_known_format(checkpoint_path, ours["format"])
        if len(ours.get("loaders", ())) == self._strategy.world_size and "loops" in checkpoint:
            checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = ours["loaders"][
                self._strategy.global_rank
            ]
        return checkpoint

    def load_weights(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        if self._before_setup:
            self._waiting_weights = checkpoint, strict
            return
        tables = self.sharded.tables if self.sharded else []
        for table in tables:
            saved = checkpoint["state_dict"].get(table.path)
            if saved is not None and tuple(saved.shape) != (table.rows, table.width):
                raise ValueError(
                    f"Table '{table.name}' is {table.rows} x {table.width}, but in the checkpoint "
                    f"{self._opened} it is {' x '.join(map(str, saved.shape))}. Build the model with the "
                    "sizes that it was saved with."
                )
        self._module.load_state_dict(checkpoint["state_dict"], strict=strict)
        if self.sharded:
            self.sharded.restore(checkpoint.get(KEY))

    def load_optimizers(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.sharded is not None
        saved_names = dict(enumerate(checkpoint.get(KEY, {}).get("parameter_names", [])))
        for index, (optimizer, saved) in enumerate(
            zip(self._strategy.optimizers, checkpoint["optimizer_states"], strict=False)
        ):
            names = optimizers.parameter_names(optimizer, self._module)
            try:
                optimizers.load_state(optimizer, saved, saved_names.get(index), names, self.sharded)
            except ValueError as error:
                raise ValueError(f"The optimizer in the checkpoint {self._opened} does not fit: {error}.") from error
        _lightning.move_state_to_device(self._strategy.optimizers, self._strategy.root_device)
