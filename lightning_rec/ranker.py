"""The reference model: a small DCN-v2 for any binary label."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.optim import Adagrad, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from typing_extensions import override

from lightning_rec.data.batches import Batch
from lightning_rec.data.encoding import Encoding
from lightning_rec.data.errors import DataError
from lightning_rec.metrics import LogLoss, StreamingAUROC
from lightning_rec.optim import SplitOptimizer
from lightning_rec.strategies import RecShardedStrategy

_INITIAL_RANGE = 0.01


class Ranker(LightningModule):
    """Embeds each sparse column, and scores a row with a cross network and an MLP side by side (DCN-v2).

    Args:
        embedding_dim: The width of every table.
        cross_layers: The number of cross layers.
        cross_rank: The rank of each cross layer's matrix.
        hidden: The widths of the MLP's layers.
        learning_rate: The rate of the default optimizer, Adagrad.
        optimizer: Replaces the default optimizer.
        table_optimizer: Gives the tables an optimizer of their own.
        lr_scheduler: A scheduler, which is stepped after each optimizer step.
        encoding: The model's columns, as a checkpoint keeps them. By default the data module supplies them.
    """

    def __init__(
        self,
        embedding_dim: int = 16,
        cross_layers: int = 2,
        cross_rank: int = 32,
        hidden: tuple[int, ...] = (64, 32),
        learning_rate: float = 0.03,
        optimizer: Callable[[Iterable[Any]], Optimizer] | None = None,
        table_optimizer: Callable[[Iterable[Any]], Optimizer] | None = None,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        encoding: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        if min(embedding_dim, cross_rank, *hidden) < 1 or cross_layers < 0:
            raise ValueError(
                f"Widths must be positive and cross_layers not negative. Got embedding_dim={embedding_dim}, "
                f"cross_rank={cross_rank}, hidden={hidden} and cross_layers={cross_layers}."
            )
        self.encoding = None if encoding is None else Encoding.from_dict(encoding)
        self._optimizer, self._table_optimizer, self._lr_scheduler = optimizer, table_optimizer, lr_scheduler
        self.eval_loss = LogLoss()
        self.eval_auc = StreamingAUROC()

    @override
    def setup(self, stage: str) -> None:
        if self.encoding is None:
            self.encoding = getattr(getattr(self.trainer, "datamodule", None), "encoding", None)

    @override
    def configure_model(self) -> None:
        if hasattr(self, "embeddings"):
            return
        if self.encoding is None:
            raise DataError("The Ranker does not know its columns. Give the Trainer a TabularData as datamodule.")
        encoding, width = self.encoding, self.hparams["embedding_dim"]
        self.hparams["encoding"] = encoding.to_dict()
        tables = [
            EmbeddingBagConfig(
                name=key,
                num_embeddings=rows,
                embedding_dim=width,
                weight_init_min=-_INITIAL_RANGE,
                weight_init_max=_INITIAL_RANGE,
            )
            for key, rows in zip(encoding.sparse_keys, encoding.table_rows.values(), strict=True)
        ]
        # On the meta device, no rank ever holds a whole table.
        sharded = self._trainer is not None and isinstance(self.trainer.strategy, RecShardedStrategy)
        self.embeddings = EmbeddingBagCollection(tables, device=torch.device("meta" if sharded else "cpu"))

        inputs, rank = len(encoding.numeric) + width * len(tables), self.hparams["cross_rank"]
        self.cross = nn.ModuleList(
            nn.Sequential(nn.Linear(inputs, rank, bias=False), nn.Linear(rank, inputs))
            for _ in range(self.hparams["cross_layers"])
        )
        widths = [inputs, *self.hparams["hidden"]]
        self.deep = nn.Sequential(*(part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())))
        self.head = nn.Linear(inputs + widths[-1], 1)

    @override
    def forward(self, dense: Tensor, sparse: KeyedJaggedTensor) -> Tensor:
        """The logit of each row."""
        inputs = crossed = torch.cat([dense, self.embeddings(sparse).values()], dim=1)
        for layer in self.cross:
            crossed = crossed + inputs * layer(crossed)
        logits: Tensor = self.head(torch.cat([crossed, self.deep(inputs)], dim=1))
        return logits.squeeze(1)

    @override
    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        dense, sparse, labels = batch
        assert labels is not None
        loss = binary_cross_entropy_with_logits(self(dense, sparse), labels)
        self.log("train_loss", loss, prog_bar=True, batch_size=len(labels))
        return loss

    @override
    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate(batch)

    @override
    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate(batch)

    @override
    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """The probability that each row's label is the positive class."""
        return torch.sigmoid(self(batch.dense, batch.sparse).float())

    def _evaluate(self, batch: Batch) -> None:
        dense, sparse, labels = batch
        assert labels is not None
        logits = self(dense, sparse).float()
        self.eval_loss.update(logits, labels)
        self.eval_auc.update(logits, labels)

    @override
    def on_validation_epoch_end(self) -> None:
        self._report("val")

    @override
    def on_test_epoch_end(self) -> None:
        self._report("test")

    def _report(self, stage: str) -> None:
        self.log(f"{stage}_loss", self.eval_loss.compute()["loss"], sync_dist=True)
        self.log(f"{stage}_auc", self.eval_auc.compute(), prog_bar=True, sync_dist=True)
        self.eval_loss.reset()
        self.eval_auc.reset()

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        make = self._optimizer or self._adagrad
        if self._table_optimizer is None:
            optimizer = make(self.parameters())
        else:
            optimizer = SplitOptimizer(self, tables=self._table_optimizer, dense=make)
        if self._lr_scheduler is None:
            return optimizer
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": self._lr_scheduler(optimizer), "interval": "step"},
        }

    def _adagrad(self, parameters: Iterable[Any]) -> Optimizer:
        # With the usual tiny eps, an id seen once takes a full step, and the model learns its row by heart.
        return Adagrad(parameters, lr=self.hparams["learning_rate"], eps=1e-3)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}).get("encoding")
        if saved is not None and self.encoding != Encoding.from_dict(saved):
            raise DataError(
                "The checkpoint encodes its columns differently from this Ranker, so its weights would be "
                "misread. Build the model with Ranker.load_from_checkpoint(), which restores the encoding."
            )
