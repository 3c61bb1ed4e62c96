"""The data module behind ``--data``."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from typing_extensions import override

from lightning_rec.data.encoded.cache import Cache, default_folder
from lightning_rec.data.encoded.fitting import TableSizes, fit_encoding
from lightning_rec.data.encoded.records import EncodedRows
from lightning_rec.data.encoded.report import describe, doubts
from lightning_rec.data.encoded.split import Selection, split
from lightning_rec.data.encoding import Encoding
from lightning_rec.data.errors import DataError
from lightning_rec.data.files import synthetic
from lightning_rec.data.files.listing import Listing
from lightning_rec.data.hooks import DataHooks
from lightning_rec.data.loader import Loader
from lightning_rec.data.options import Dialect, Roles, column_name

# A model of the user's own has no place for its encoding, and must keep it when it meets the next file.
_TRAINED_WITH: WeakKeyDictionary[LightningModule, Encoding] = WeakKeyDictionary()


def _names(names: list[str] | str | None) -> tuple[str, ...]:
    return tuple(map(column_name, names.split(",") if isinstance(names, str) and names else names or ()))


class TabularData(LightningDataModule):
    """Streams CSV, TSV or Parquet files, compressed or not, as ``(dense, sparse, labels)`` batches.

    Args:
        path: A file, a folder or a pattern such as ``logs/*.csv``. Without one, the data is a generated click log.
        label: The column to predict, which has two values, or a list of such columns.
        numeric: Columns of numbers, as a list or separated by commas. By default the cells decide.
        multi_valued: Columns with several values in a cell. Parquet's list columns need no mention.
        ignored: Columns to leave out.
        positive: The label's value that counts as 1. By default the larger number, true, yes, or else the
            rarer value.
        batch_size: Rows in a step, on all ranks together, so that the number of ranks changes no result.
        val_fraction: The share of the rows that validates: the last ones, or the latest by ``time``.
        val_path: Files that validate instead. All of ``path`` then trains.
        shuffle: Whether each epoch takes the training rows in a new order, which follows ``seed_everything``.
        max_table_rows: The most rows that a column's table may have.
        columns: The names of the columns, for a text file without a header.
        delimiter: What separates cells. By default the header decides among comma, semicolon, tab and bar.
        quote: What encloses a cell, by default a double quote. Empty if quotes are plain text.
        value_separator: What separates the values in a multi-valued cell, by default a bar.
        decimal: The decimal mark. By default the first numbers that have one decide.
        charset: The encoding of a text file, by default utf-8.
        cache_dir: Where encoded files are kept. By default ``lightning_rec/data`` in the user's cache folder.
        categorical: Columns of ids, whatever they look like. Columns that are not named are categorical too.
        weight: A column that says how much each row counts.
        time: A column of numbers or of dates, by which the latest rows validate.
        group: A column, such as the user, within whose values the grouped AUC is taken.
        escape: What precedes a quote within quotes. By default that quote is doubled.
        table_budget: Tables have 16 rows for each value, and up to 64 while they total no more rows than this.
        cache_gb: The size past which the least recently used files leave the cache.
        raw_ids: Give each value a 64-bit id, for tables of raw ids, so that no two values share a row.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        label: list[str] | str | None = None,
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
        quote: str | None = None,
        value_separator: str | None = None,
        decimal: Literal[".", ","] | None = None,
        charset: str | None = None,
        cache_dir: str | Path | None = None,
        categorical: list[str] | str | None = None,
        weight: str | None = None,
        time: str | None = None,
        group: str | None = None,
        escape: str | None = None,
        table_budget: int = 0,
        cache_gb: float = 20.0,
        raw_ids: bool = False,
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
        if value_separator == "":
            raise DataError("--data.value_separator is empty. Give what separates the values in a cell.")
        if time and (val_path or not val_fraction):
            raise DataError("--data.time picks the rows that validate. It needs --data.val_fraction, and no val_path.")
        self._path = None if path is None else Path(path).expanduser()
        self._val_path = None if val_path is None else Path(val_path).expanduser()
        self._cache = Cache(Path(cache_dir).expanduser() if cache_dir else default_folder(), cache_gb * 1e9)
        # A shell passes "\t" as two characters.
        delimiter = "\t" if delimiter == r"\t" else delimiter or None
        self._dialect = Dialect(_names(columns) or None, delimiter, quote, escape or None, charset or None, decimal)
        weight, time, group = (column_name(name) if name else None for name in (weight, time, group))
        # One label is one name, even with a comma in it.
        labels = _names([label] if label and isinstance(label, str) else label)
        roles = (labels, _names(numeric), _names(multi_valued), _names(categorical), _names(ignored))
        self._roles = Roles(*roles, value_separator or "|", weight, time, group, find_numeric=numeric is None)
        self._roles.require_distinct()
        if path is None:
            if any((*roles, columns, val_path, weight, time)):
                raise DataError("Columns or a validation file were named, but no file to train on. Add --data.path.")
            self._roles = replace(synthetic.ROLES, group=group)
        self._roles = replace(self._roles, wide=raw_ids)
        self._given: Encoding | None = None
        self._fitted: Encoding | None = None
        self._trained_on: str | None = None
        self._pinned: dict[Path, Listing] | None = None
        self._opened: list[tuple[Listing, Dialect, Roles, EncodedRows]] = []
        self._said: set[str] = set()

    @property
    def encoding(self) -> Encoding:
        """How columns become inputs: as the Trainer's model or checkpoint has it, or else as fits the files."""
        if known := self._known_encoding():
            return known
        if self._fitted is None:
            if not self._roles.labels:
                raise DataError(
                    f"Name the column of {self._path} to predict, with --data.label. A trained model needs its "
                    "encoding instead: give its checkpoint as ckpt_path."
                )
            rows = self._training_rows(self._open(self._path, self._dialect, self._roles))
            positive = None if self.hparams["positive"] is None else str(self.hparams["positive"])
            sizes = TableSizes(self.hparams["max_table_rows"], self.hparams["table_budget"])
            self._fitted = fit_encoding(rows, self._roles, self._dialect, positive, sizes)
        return self._fitted

    @encoding.setter
    def encoding(self, encoding: Encoding) -> None:
        self._given = encoding

    def _known_encoding(self) -> Encoding | None:
        model = None if self.trainer is None else self.trainer.lightning_module
        if isinstance(own := getattr(model, "encoding", None), Encoding):
            return own
        return self._given or (None if model is None else _TRAINED_WITH.get(model))

    @override
    def state_dict(self) -> dict[str, Any]:
        encoding = self._known_encoding() or self._fitted
        return {"encoding": encoding.to_dict(), "trained_on": self._trained_on} if encoding else {}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:
            self._given, self._trained_on = Encoding.from_dict(state_dict["encoding"]), state_dict["trained_on"]

    def has_new_rows(self, checkpoint: dict[str, Any]) -> bool:
        """Whether the files to train on hold other bytes than those that this checkpoint was trained on."""
        before = checkpoint.get(type(self).__qualname__, {}).get("trained_on")
        rows = self._training_rows(self._labelled(self._path))
        if before is not None:
            return bool(before != rows.encoded.contents.fingerprint)
        # The first release recorded only the path, and the number of rows.
        path = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}).get("path")
        positions = checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])
        moved = path and self._path and Path(path).expanduser().resolve() != self._path.resolve()
        return bool(moved) or any(position.get("rows", len(rows)) != len(rows) for position in positions)

    @override
    def setup(self, stage: str) -> None:
        """From here to ``teardown``, a file that changes is still read as it was. Ranks on a machine share the work."""
        self._pinned = self._pinned or {}
        if self.trainer is not None:
            # A checkpoint that brings an encoding is loaded after this, so the files wait for their loaders.
            callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
            if not any(isinstance(callback, DataHooks) for callback in callbacks):
                callbacks.append(DataHooks())
        elif stage == "fit":
            self.train_dataloader()
            self.val_dataloader()
        else:
            {"validate": self._required_validation, "test": self.test_dataloader}.get(stage, self.predict_dataloader)()

    @override
    def teardown(self, stage: str) -> None:
        self._pinned = None

    @override
    def train_dataloader(self) -> Loader:
        loader = self._loader("train", self._path, self._training_rows(self._labelled(self._path)))
        self._trained_on = loader.rows.encoded.contents.fingerprint
        if self.trainer is not None and self.trainer.lightning_module is not None:
            _TRAINED_WITH[self.trainer.lightning_module] = loader.encoding
        loader.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.hparams["shuffle"] else None
        loader.training = True
        return loader

    @override
    def val_dataloader(self) -> Loader | list[Loader]:
        if self.trainer is not None and self.trainer.state.fn == "validate":
            return self._required_validation()
        return self._validation() or []

    def _validation(self) -> Loader | None:
        path = self._val_path or self._path
        encoded = self._labelled(path)
        rows = Selection.of(encoded) if self._val_path else self._split(encoded)[1]
        return self._loader("validate", path, rows) if len(rows) else None

    def _required_validation(self) -> Loader:
        if (loader := self._validation()) is None:
            raise DataError("No rows validate. Raise --data.val_fraction, or give --data.val_path.")
        return loader

    @override
    def test_dataloader(self) -> Loader:
        """Every row of the files."""
        roles = replace(self._model_roles(), time=None)
        return self._loader("test", self._path, Selection.of(self._open(self._path, self._model_dialect(), roles)))

    @override
    def predict_dataloader(self) -> Loader:
        """Every row of the files, in order. They need no label column."""
        full = self._model_roles()
        absent = (*full.labels, *filter(None, [full.weight]))
        roles = replace(full, labels=(), weight=None, time=None, group=None, absent=absent)
        rows = Selection.of(self._open(self._path, self._model_dialect(), roles))
        return self._loader("predict", self._path, rows, roles)

    def _model_dialect(self) -> Dialect:
        return self._dialect.over(self.encoding.reading)

    def _model_roles(self) -> Roles:
        encoding, given = self.encoding, self._roles
        encoding.require_agreement(given, self.hparams["positive"])
        return replace(
            encoding.roles(),
            labels=given.labels or tuple(encoding.labels),
            value_separator=self.hparams["value_separator"] or encoding.value_separator,
            weight=given.weight,
            time=given.time,
            group=given.group,
        )

    def _labelled(self, path: Path | None) -> EncodedRows:
        return self._open(path, self._model_dialect(), self._model_roles())

    def _open(self, path: Path | None, dialect: Dialect, roles: Roles) -> EncodedRows:
        path = path or synthetic.click_log(self._cache.home())
        pinned = {} if self._pinned is None else self._pinned
        listing = pinned[path] = pinned.get(path) or Listing.of(path, without=self._cache.folder)
        self._opened = [held for held in self._opened if held[0].name != listing.name or held[0] == listing]
        for *request, encoded in self._opened:
            if request == [listing, dialect, roles]:
                return encoded
        self._opened.append((listing, dialect, roles, self._cache.open(listing, dialect, roles)))
        return self._opened[-1][-1]

    def _split(self, encoded: EncodedRows) -> tuple[Selection, Selection]:
        return split(encoded, 0 if self._val_path else self.hparams["val_fraction"], by_time=bool(self._roles.time))

    def _training_rows(self, encoded: EncodedRows) -> Selection:
        if not len(rows := self._split(encoded)[0]):
            raise DataError(f"None of the {encoded.contents.rows} rows is left to train on. Lower --data.val_fraction.")
        return rows

    def _loader(self, verb: str, path: Path | None, rows: Selection, roles: Roles | None = None) -> Loader:
        trainer, encoding, contents = self.trainer, self.encoding, rows.encoded.contents
        source = path or "a synthetic click log with a planted signal (give your own with --data.path)"
        columns = "\n".join(f"  {line}" for line in describe(encoding, contents, self._model_dialect(), self._roles))
        warnings = doubts(encoding, contents, self._roles, training=verb == "train")
        if verb in ("test", "predict") and trainer is not None and self._known_encoding() is None:
            warnings.append(
                f"The encoding of the columns was fitted to {source}. If the model was trained on other files, it "
                "gets other ids and scales than it learned: give its checkpoint as ckpt_path, or set data.encoding."
            )
        for say, texts in (
            (rank_zero_info, [f"Data: {source}\n{columns}", f"  {len(rows):,} rows {verb}"]),
            (rank_zero_warn, warnings),
        ):
            for text in texts:
                if text not in self._said:
                    self._said.add(text)
                    say(text)
        rank, world_size = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        on_gpu = trainer is not None and trainer.strategy.root_device.type == "cuda"
        batch_size = self.hparams["batch_size"]
        return Loader(rows, encoding, roles or self._model_roles(), batch_size, None, rank, world_size, on_gpu)
