"""``lightning-rec fit``, ``validate``, ``test`` and ``predict``: a LightningCLI for the reference ranker."""

import math
import os
import warnings
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from typing_extensions import override

from lightning_rec.data import DataError, TabularData
from lightning_rec.ranker import Ranker
from lightning_rec.strategies.checkpoints.manifest import MANIFEST, Manifest

# One pass is the rule for click logs, since rare ids overfit. A small file needs more to learn at all.
_DEFAULT_STEPS, _MAX_DEFAULT_EPOCHS = 400, 20
_LOG_EVERY_N_STEPS = 50
_TRAINER_DEFAULTS = {"strategy": {"class_path": "lightning_rec.strategies.RecShardedStrategy"}}


def saved_settings(checkpoint: Path) -> dict[str, dict[str, Any]]:
    """The ``model`` and ``data`` options of the run that wrote a checkpoint. No weights are read."""
    # The strategy verifies every byte later, with the work shared among the ranks.
    file = checkpoint
    if (checkpoint / MANIFEST).is_file():
        file = checkpoint / Manifest.read(checkpoint).folder / "unsharded.pt"
    if not file.is_file():
        raise DataError(f"There is no checkpoint at {checkpoint}. fit prints the path of the one that it saves.")
    saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True) if is_zipfile(file) else {}
    if "encoding" not in saved.get(Ranker.CHECKPOINT_HYPER_PARAMS_KEY, {}):
        raise DataError(f"{checkpoint} is not a checkpoint of the reference ranker. Give one that fit saved.")
    keys = {"model": Ranker.CHECKPOINT_HYPER_PARAMS_KEY, "data": TabularData.CHECKPOINT_HYPER_PARAMS_KEY}
    return {
        group: {name: value for name, value in saved.get(key, {}).items() if not name.startswith("_")}
        for group, key in keys.items()
    }


class RankerCLI(LightningCLI):
    model: Ranker
    datamodule: TabularData

    def __init__(self) -> None:
        super().__init__(
            Ranker,
            TabularData,
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_kwargs={"prog": "lightning-rec"},
            save_config_kwargs={"overwrite": True},
            # The tables do not exist until the Trainer builds them, so the model makes the optimizer.
            auto_configure_optimizers=False,
        )

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Parse, with a checkpoint's settings as the defaults."""
        super().parse_arguments(parser, args)
        subcommand = self.config["subcommand"]
        options = self.config[subcommand]
        if options["ckpt_path"] is None:
            if subcommand != "fit":
                raise DataError(f"{subcommand} needs a trained model. Add --ckpt_path, as fit printed it.")
            return
        settings = saved_settings(Path(options["ckpt_path"]))
        if options["data.path"] not in (None, settings["data"].get("path")):
            # These described the other file.
            for name in ("val_path", "delimiter", "quote", "decimal", "charset"):
                settings["data"].pop(name, None)
        self.config = parser.parse_args(namespace=parser.parse_object({subcommand: settings}, defaults=False))

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        subcommand = self.config["subcommand"]
        options = self.config_init[subcommand]["trainer"]
        if self.model.encoding is not None:
            self.datamodule.encoding = self.model.encoding
        # Before any other rank starts, so that a bad file is reported once, and no rank waits on a large one.
        self.datamodule.setup(subcommand)
        if subcommand == "fit":
            batches = len(self.datamodule.train_dataloader())
            if (options["max_epochs"], options["max_steps"], options["max_time"]) == (None, -1, None):
                kwargs["max_epochs"] = min(math.ceil(_DEFAULT_STEPS / batches), _MAX_DEFAULT_EPOCHS)
            if not self.datamodule.val_dataloader():
                kwargs["limit_val_batches"] = 0
            if options["log_every_n_steps"] is None:
                kwargs["log_every_n_steps"] = min(batches, _LOG_EVERY_N_STEPS)
        if options["callbacks"] is None:
            # Each run has a new folder, and the default checkpointing has no best score to lose by that.
            warnings.filterwarnings("ignore", message="The dirpath has changed")
        if options["logger"] is None:
            kwargs["logger"] = CSVLogger(options["default_root_dir"] or os.getcwd())
        if not kwargs.get("logger", options["logger"]):
            # With no logger the run has no folder, and its settings would overwrite a config.yaml of the user's.
            self.save_config_callback = None
        return super().instantiate_trainer(**kwargs)

    def after_fit(self) -> None:
        trainer = self.trainer
        if trainer.is_global_zero:
            for name, value in trainer.callback_metrics.items():
                print(f"{name}: {value.item():.4f}")
            if path := getattr(trainer.checkpoint_callback, "best_model_path", None):
                print(f"checkpoint: {path}")


def main() -> None:
    RankerCLI()
