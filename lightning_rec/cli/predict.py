"""``lightning-rec predict``: one score for each row of a file, in the file's order."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from torch import Tensor
from typing_extensions import override

from lightning_rec._common.files import replacing
from lightning_rec.cli.training import RankerCLI
from lightning_rec.data import DataError
from lightning_rec.data.files.listing import would_list
from lightning_rec.data.loader import Loader

_WRITERS = {".csv": pyarrow.csv.CSVWriter, ".parquet": pyarrow.parquet.ParquetWriter}
_BATCHES_PER_WRITE = 256


class ScoreWriter(Callback):
    """Streams the scores to rank 0's file. Each rank must have a consecutive share of every batch."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in _WRITERS or path.is_dir():
            raise DataError(f"--output is {path}, but it must name a file that ends in .csv or .parquet.")
        self.path = path
        self.rows = 0
        self._held: list[Tensor] = []
        self._open = ExitStack()

    @override
    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader = trainer.predict_dataloaders
        assert isinstance(loader, Loader)
        labels = loader.encoding.labels
        names = [f"score_{label}" for label in labels] if len(labels) > 1 else ["score"]
        self._schema = pa.schema([(name, pa.float32()) for name in names])
        # With fewer rows than ranks, each rank scores them all.
        self._shares = trainer.world_size if len(loader.rows) >= trainer.world_size else 1
        if trainer.is_global_zero:
            try:
                file = self._open.enter_context(self._open.enter_context(replacing(self.path)).open("xb"))
            except OSError as error:
                raise DataError(f"Cannot write {self.path}: {error.strerror}. Give another --output.") from error
            self._writer = self._open.enter_context(_WRITERS[self.path.suffix.lower()](file, self._schema))

    @override
    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._held.append(outputs.cpu())
        if len(self._held) == _BATCHES_PER_WRITE:
            self._write(trainer)

    @override
    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write(trainer)
        self._open.close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._open.__exit__(type(exception), exception, None)

    def _write(self, trainer: Trainer) -> None:
        ranks = [self._held] * trainer.world_size
        if trainer.world_size > 1:
            dist.gather_object(self._held, ranks if trainer.is_global_zero else None)
        if trainer.is_global_zero and self._held:
            scores = torch.cat([share for batch in zip(*ranks, strict=True) for share in batch[: self._shares]])
            self._writer.write_table(pa.table(list(scores.reshape(len(scores), -1).numpy().T), schema=self._schema))
            self.rows += len(scores)
        self._held = []


class PredictCLI(RankerCLI):
    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument(
            "--output", type=Path, default=Path("scores.csv"), help="The file of scores, a .csv or a .parquet."
        )

    @override
    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        options = self.config["predict"]
        self._scores = ScoreWriter(options["output"].expanduser())
        source = options["data.path"]
        if source is not None and would_list(Path(source).expanduser(), self._scores.path):
            raise DataError(
                f"--output is {self._scores.path}, which would overwrite the rows to score or lie among them, as part "
                f"of {source}. Give another path."
            )

    def predict(self, **options: Any) -> None:
        self.trainer.callbacks.append(self._scores)  # type: ignore[attr-defined]
        options["return_predictions"] = False
        self.trainer.predict(**options)
        if self.trainer.is_global_zero:
            print(f"scores: {self._scores.path} ({self._scores.rows:,} rows)")


def main() -> None:
    PredictCLI()
