"""The data module behind ``--data``."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from typing_extensions import override

from lightning_rec.data.encoded.cache import Cache, default_folder
from lightning_rec.data.encoded.fitting import infer_encoding
from lightning_rec.data.encoded.records import EncodedRows
from lightning_rec.data.encoding import Encoding
from lightning_rec.data.errors import DataError
from lightning_rec.data.files import synthetic
from lightning_rec.data.files.listing import Listing
from lightning_rec.data.hooks import DataHooks
from lightning_rec.data.loader import Loader
from lightning_rec.data.options import Dialect, Roles, column_name

_Names = list[str] | str | None


def _names(names: _Names) -> tuple[str, ...]:
    return tuple(map(column_name, names.split(",") if isinstance(names, str) and names else names or ()))


class TabularData(LightningDataModule):
    """Streams a CSV, TSV or Parquet file, gzipped or not, as ``(dense, sparse, labels)`` batches.

    Args:
        path: The file. Without one, the data is a generated click log.
        label: The column to predict, which has two values.
        numeric: Columns of numbers, as a list or separated by commas. Other columns are categorical.
        multi_valued: Columns with several values in a cell. Parquet's list columns need no mention.
        ignored: Columns to leave out.
        positive: The label's value that counts as 1. By default the larger number, true, yes, or else the
            rarer value.
        batch_size: Rows in a step, on all ranks together, so that the number of ranks changes no result.
        val_fraction: The share of the rows, at the end of the file, that validates.
        val_path: A file that validates instead. All of ``path`` then trains.
        shuffle: Whether each epoch takes the training rows in a new order, which follows ``seed_everything``.
        max_table_rows: The most rows that a column's table may have.
        columns: The names of the columns, for a text file without a header.
        delimiter: What separates cells. By default DuckDB finds it among comma, semicolon, tab and bar.
        quote: What encloses a cell. Empty if quotes are plain text.
        value_separator: What separates the values in a multi-valued cell.
        decimal: The decimal mark. By default the numbers at the start of the file decide.
        charset: The encoding of a text file.
        cache_dir: Where encoded files are kept. By default ``lightning_rec/data`` in the user's cache folder.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        label: str | None = None,
        numeric: list[str] | str | None = None,
        multi_valued: list[str] | str | None = None,
        ignored: list[str] | str | None = None,
        positive: str | int | bool | None = None,
        batch_size: int = 256,
        val_fraction: float = 0.2,
        val_path: str | Path | None = None,
        shuffle: bool = True,
        max_table_rows: int = 1_000_000,
        columns: list[str] | str | None = None,
        delimiter: str | None = None,
        quote: str = '"',
        value_separator: str = "|",
        decimal: Literal[".", ","] | None = None,
        charset: Literal["utf-8", "utf-16", "latin-1"] = "utf-8",
        cache_dir: str | Path | None = None,
    ) -> None:
        super().__init__()
        # A checkpoint that held a Path would not load with weights_only.
        path, val_path, cache_dir = (name and os.fspath(name) for name in (path, val_path, cache_dir))
        self.save_hyperparameters(logger=False)
        if not 0 <= val_fraction <= 1:
            raise DataError(f"--data.val_fraction is {val_fraction}. It must be from 0 to 1.")
        for name, value in (("batch_size", batch_size), ("max_table_rows", max_table_rows)):
            if not 0 < value < 2**32:
                raise DataError(f"--data.{name} is {value}. It must be from 1 to {2**32 - 1}.")
        if path is None and any((label, numeric, multi_valued, ignored, columns, val_path)):
            raise DataError("Columns or a validation file were named, but no file to train on. Add --data.path.")
        self._path = None if path is None else Path(path).expanduser()
        self._val_path = None if val_path is None else Path(val_path).expanduser()
        self._cache = Cache(Path(cache_dir).expanduser() if cache_dir else default_folder(), 20e9)
        # A shell passes "\t" as two characters.
        delimiter = "\t" if delimiter == r"\t" else delimiter or None
        self._dialect = Dialect(_names(columns), delimiter, quote, charset, decimal)
        self._roles = Roles(
            column_name(label) if label else None,
            _names(numeric),
            _names(multi_valued),
            ignored=_names(ignored),
            value_separator=value_separator,
        )
        if path is None:
            self._roles = synthetic.ROLES
        self._encoding: Encoding | None = None
        self._described: set[str] = set()

    @property
    def encoding(self) -> Encoding:
        """How columns become inputs: as the Trainer's model has it, or else as fits the file."""
        trained = getattr(self.trainer and self.trainer.lightning_module, "encoding", None)
        if isinstance(trained, Encoding):
            return trained
        if self._encoding is None:
            if self._roles.label is None:
                raise DataError(f"Name the column of {self._path} to predict, with --data.label.")
            store, rows = self._training_rows(self._roles)
            positive = self.hparams["positive"]
            self._encoding = infer_encoding(
                store,
                self._roles,
                len(rows),
                None if positive is None else str(positive),
                self.hparams["max_table_rows"],
            )
        return self._encoding

    @encoding.setter
    def encoding(self, encoding: Encoding) -> None:
        self._encoding = encoding

    @override
    def setup(self, stage: str) -> None:
        """Encode what this stage reads, and say what that is. Ranks on one machine share the work."""
        callbacks = getattr(self.trainer, "callbacks", None)
        if callbacks is not None and not any(isinstance(callback, DataHooks) for callback in callbacks):
            callbacks.append(DataHooks())
        loaders: dict[str, dict[str, Callable[[], object]]] = {
            "fit": {"train": self.train_dataloader, "validate": self.val_dataloader},
            "validate": {"validate": self.val_dataloader},
            "test": {"test": self.test_dataloader},
            "predict": {"predict": self.predict_dataloader},
        }
        made = {verb: loader for verb, make in loaders[stage].items() if isinstance(loader := make(), Loader)}
        if not made:
            raise DataError("No rows validate. Raise --data.val_fraction, or give --data.val_path.")
        summary = self._summary(made)
        if summary not in self._described:
            self._described.add(summary)
            rank_zero_info(summary)

    @override
    def train_dataloader(self) -> Loader:
        store, rows = self._training_rows(self._labelled_roles())
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.hparams["shuffle"] else None
        return replace(self._loader(store, rows), seed=seed, training=True)

    @override
    def val_dataloader(self) -> Loader | list[Loader]:
        store = self._open(self._val_path, self._labelled_roles())
        rows = range(0 if self._val_path else self._split(store), store.contents.rows)
        return self._loader(store, rows) if rows else []

    @override
    def test_dataloader(self) -> Loader:
        """Every row of the file."""
        store = self._open(None, self._labelled_roles())
        return self._loader(store, range(store.contents.rows))

    @override
    def predict_dataloader(self) -> Loader:
        """Every row of the file, in order. It needs no label column."""
        store = self._open(None, self.encoding.roles(labelled=False))
        return self._loader(store, range(store.contents.rows), labelled=False)

    def _labelled_roles(self) -> Roles:
        roles = self.encoding.roles(labelled=True)
        return replace(roles, label=self._roles.label or roles.label)

    def _open(self, path: Path | None, roles: Roles) -> EncodedRows:
        path = path or self._path or synthetic.click_log(self._cache.home())
        if path.is_dir():
            raise DataError(f"{path} is not a regular file. Give the path of a CSV, TSV or Parquet file.")
        return self._cache.open(Listing.of(path), self._dialect, roles)

    def _split(self, store: EncodedRows) -> int:
        rows = store.contents.rows
        return rows if self._val_path else rows - round(rows * float(self.hparams["val_fraction"]))

    def _training_rows(self, roles: Roles) -> tuple[EncodedRows, range]:
        store = self._open(None, roles)
        if not (rows := range(self._split(store))):
            raise DataError(f"None of the {store.contents.rows} rows is left to train on. Lower --data.val_fraction.")
        return store, rows

    def _loader(self, store: EncodedRows, rows: range, labelled: bool = True) -> Loader:
        trainer = self.trainer
        rank, world_size = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        on_gpu = trainer is not None and trainer.strategy.root_device.type == "cuda"
        return Loader(store, self.encoding, rows, self.hparams["batch_size"], None, rank, world_size, labelled, on_gpu)

    def _summary(self, loaders: dict[str, Loader]) -> str:
        encoding = self.encoding
        source = self._path or "a synthetic click log with a planted signal (give your own with --data.path)"
        split = ", ".join(f"{len(loader.rows):,} rows {verb}" for verb, loader in loaders.items())
        negative, positive = encoding.classes
        lines = [f"Data: {source}", f"  {split}", f"  label: {encoding.label} ({positive!r} is 1, {negative!r} is 0)"]
        for role in ("numeric", "categorical", "multi_valued"):
            if names := getattr(encoding, role):
                lines.append(f"  {role}: {', '.join(names)}")
        return "\n".join(lines)
