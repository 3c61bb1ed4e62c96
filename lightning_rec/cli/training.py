"""``lightning-rec fit``, ``validate``, ``test`` and ``predict``: a LightningCLI for the reference ranker."""

import os
import warnings
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from typing_extensions import override

from lightning_rec.cli.settings import last_checkpoint, require_usable, saved_settings
from lightning_rec.cli.stopping import default_stopping
from lightning_rec.data import DataError, TabularData
from lightning_rec.data.hooks import DataHooks
from lightning_rec.ranker import DEFAULT_LEARNING_RATE, Ranker

_LOG_EVERY_N_STEPS = 50
_TABLE_BUDGET = 2**20
_TRAINER_DEFAULTS = {"strategy": {"class_path": "lightning_rec.strategies.RecShardedStrategy"}}
# Each run has a new folder and the callbacks that it needs, and its options were compared with the checkpoint's.
_NEEDLESS_WARNINGS = "The dirpath has changed|Be aware that when using `ckpt_path`|The model's hyperparameters differ"


class RankerCLI(LightningCLI):
    model: Ranker
    datamodule: TabularData

    def __init__(self) -> None:
        self._saved: dict[str, dict[str, Any]] | None = None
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
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"data.table_budget": _TABLE_BUDGET})

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Parse, with a checkpoint's settings as the defaults."""
        super().parse_arguments(parser, args)
        subcommand = self.config["subcommand"]
        options = self.config[subcommand]
        checkpoint = options["ckpt_path"]
        if checkpoint == "last":
            # Where this finds none, fit leaves it to Lightning to look in the logger's folder, or to start afresh.
            checkpoint = last_checkpoint(options["trainer.callbacks"])
        if checkpoint is None:
            if subcommand != "fit":
                raise DataError(f"{subcommand} needs a trained model. Add --ckpt_path, as fit printed it.")
            return
        self._saved = saved_settings(checkpoint)
        if options["data.path"] not in (None, self._saved["data"].get("path")):
            self._saved["data"].pop("val_path", None)  # it went with the other files
        self.config = parser.parse_args(namespace=parser.parse_object({subcommand: self._saved}, defaults=False))
        self.config[subcommand]["ckpt_path"] = checkpoint
        self.config[subcommand]["model.encoding"] = self._saved["model"]["encoding"]

    @override
    def _parse_ckpt_path(self) -> None:
        """Lightning's own would put the checkpoint's settings in place of those that were given."""

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        subcommand = self.config["subcommand"]
        options = self.config_init[subcommand]["trainer"]
        if self._saved is not None:
            require_usable(self.config_dump, self._saved, training=subcommand == "fit")
            warnings.filterwarnings("ignore", message=_NEEDLESS_WARNINGS)
        elif self.model.hparams["optimizer"] and self.model.hparams["learning_rate"] != DEFAULT_LEARNING_RATE:
            raise DataError(
                "--model.learning_rate is that of the default optimizer. Give --model.optimizer.lr instead."
            )
        if self.model.encoding is not None:
            self.datamodule.encoding = self.model.encoding
        # Before any other rank starts, so that a bad file is reported once, and no rank waits on a large one.
        self.datamodule.setup(subcommand)
        if subcommand == "fit":
            kwargs |= self._fit_defaults(options)
        if options["logger"] is None:
            kwargs["logger"] = CSVLogger(options["default_root_dir"] or os.getcwd())
        if not kwargs.get("logger", options["logger"]):
            # With no logger the run has no folder, and its settings would overwrite a config.yaml of the user's.
            self.save_config_callback = None
        return super().instantiate_trainer(**kwargs)

    def _fit_defaults(self, options: Any) -> dict[str, Any]:
        batches, defaults = len(self.datamodule.train_dataloader()), dict[str, Any]()
        self._validates = bool(self.datamodule.val_dataloader()) and options["limit_val_batches"] != 0
        if not self._validates:
            defaults["limit_val_batches"] = 0
        if options["log_every_n_steps"] is None:
            defaults["log_every_n_steps"] = min(batches, _LOG_EVERY_N_STEPS)
        if (options["max_epochs"], options["max_steps"], options["max_time"]) == (None, -1, None):
            own = [options["callbacks"]] if isinstance(options["callbacks"], Callback) else options["callbacks"] or []
            saves = options["enable_checkpointing"] is not False and not options["barebones"]
            epochs, added = default_stopping(batches, self._validates, own, saves)
            # The Trainer takes its first checkpoint callback for the one that names the result.
            defaults["callbacks"] = [DataHooks(count_anew=True), *added, *own]
            defaults["max_epochs"] = max(epochs, options["min_epochs"] or 0)
        return defaults

    def after_fit(self) -> None:
        trainer = self.trainer
        metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
        path = getattr(trainer.checkpoint_callback, "best_model_path", None)
        if "train_loss" not in metrics:
            path = trainer.ckpt_path
            trainer.print("No step was left to train on these rows. Raise --trainer.max_epochs, or give new files.")
        if path and self._validates:
            # The checkpoint may be of any earlier step, and its figures are the ones that a job must judge it by.
            warnings.filterwarnings("ignore", message=_NEEDLESS_WARNINGS)
            [measured] = trainer.validate(self.model, datamodule=self.datamodule, ckpt_path=path, verbose=False)
            metrics |= measured
        if trainer.is_global_zero:
            for name, value in metrics.items():
                print(f"{name}: {value:.4f}")
            if path:
                print(f"checkpoint: {path}")


def main() -> None:
    RankerCLI()
