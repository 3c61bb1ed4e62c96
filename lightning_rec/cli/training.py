"""``lightning-rec fit``, ``validate``, ``test`` and ``predict``: a LightningCLI for the reference ranker."""

import math
import os
import warnings
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from typing_extensions import override

from lightning_rec.cli.settings import last_checkpoint
from lightning_rec.cli.settings import saved_settings as saved_settings
from lightning_rec.data import DataError, TabularData
from lightning_rec.ranker import Ranker

# One pass is the rule for click logs, since rare ids overfit. A small file needs more to learn at all.
_DEFAULT_STEPS, _MAX_DEFAULT_EPOCHS = 400, 20
_LOG_EVERY_N_STEPS = 50
_TRAINER_DEFAULTS = {"strategy": {"class_path": "lightning_rec.strategies.RecShardedStrategy"}}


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
        checkpoint = options["ckpt_path"]
        if checkpoint == "last" and not (checkpoint := last_checkpoint(options["trainer.callbacks"])):
            return
        settings = saved_settings(checkpoint)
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
