"""The reference model: a logistic regression, with a small DCN-v2 beside it."""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.optim import Adagrad, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor
from typing_extensions import override

from lightning_rec._compat.lightning import built_by_cli
from lightning_rec._piecewise import PiecewiseLinear
from lightning_rec.data.batches import Batch, WeightedBatch
from lightning_rec.data.encoding import Encoding, SavedEncoding
from lightning_rec.data.errors import DataError
from lightning_rec.metrics import RankerMetrics
from lightning_rec.nn import DynamicEmbeddingBag
from lightning_rec.optim import SplitOptimizer
from lightning_rec.strategies import RecShardedStrategy

DEFAULT_LEARNING_RATE = 0.03
_INITIAL_RANGE = 0.005
# With few rows, or few for each id, the deep part would learn them by heart before the linear part is done. So below
# these numbers it starts smaller and takes shorter steps, by the square of the shortfall.
_ROWS_FOR_DEEP, _ROWS_PER_ID_FOR_DEEP, _LEAST_DEPTH = 50_000, 60, 0.03
_DEEP_EPS, _NUMBERS_EPS = 0.01, 0.1
# Terms for each value of a count would add noise to its curve. Scaled down, they take many more rows to learn.
_COUNT_TERM_SCALE = 0.1
_STEPS_BETWEEN_READS = 50


def _table_rate(tables: int, rows: int) -> float:
    """The tables' learning rate, as a multiple of the dense layers'. benchmarks/default_fit.py checks the constants."""
    # The terms of all tables add up, so each takes shorter steps where there are many.
    share = 1 / (tables + 3)
    # More rows even out the noise of longer steps, which spare epochs. Many tables would overfit within the first.
    speedup = max(min(math.sqrt(rows / 8_000), 3, 32 * share), 1)
    return 60 * speedup * share


class _RawIdTables(nn.ModuleDict):
    """Stands where the collection does, for an encoding with raw ids."""

    def __init__(self, capacities: dict[str, int], width: int, device: torch.device) -> None:
        options: dict[str, Any] = {"init_std": _INITIAL_RANGE / math.sqrt(3), "include_last_offset": True}
        super().__init__(
            {
                key: DynamicEmbeddingBag(rows, width, mode="sum", device=device, **options)
                for key, rows in capacities.items()
            }
        )

    def forward(self, sparse: KeyedJaggedTensor) -> KeyedTensor:
        bags = sparse.to_dict()
        pooled = [table(bags[key].values(), bags[key].offsets()) for key, table in self.items()]
        return KeyedTensor(list(self), [part.shape[1] for part in pooled], torch.cat(pooled, dim=1))


class Ranker(LightningModule):
    """Scores a row with a linear term for each column, plus a cross network and an MLP side by side (DCN-v2).

    An embedding's first element is its id's linear term, or its first few for several labels. The others feed the
    deep part, which so cannot lean on what a rare id's term has memorised.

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
        table_eps: Adagrad's ``eps`` for the tables, which holds an id back until it has been seen often. Divide it by
            the factor by which the batch exceeds 256 rows.
        capacity_factor: With ``--data.raw_ids``: multiplies each table's ``max_rows``. A later fit may raise it.
    """

    embeddings: nn.Module
    term_scales: Tensor

    def __init__(
        self,
        embedding_dim: int = 16,
        cross_layers: int = 2,
        cross_rank: int = 32,
        hidden: tuple[int, ...] = (64, 32),
        learning_rate: float = DEFAULT_LEARNING_RATE,
        optimizer: Callable[[Iterable[Any]], Optimizer] | None = None,
        table_optimizer: Callable[[Iterable[Any]], Optimizer] | None = None,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        encoding: SavedEncoding | None = None,
        table_eps: float = 0.015,
        capacity_factor: float = 1.0,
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
        if width < len(encoding.labels):
            raise DataError(
                f"--model.embedding_dim is {width}. Raise it to at least the {len(encoding.labels)} labels."
            )
        # On the meta device, no rank ever holds a whole table.
        sharded = self._trainer is not None and isinstance(self.trainer.strategy, RecShardedStrategy)
        device = torch.device("meta" if sharded else "cpu")
        sizes = dict(zip(encoding.sparse_keys, encoding.table_rows.values(), strict=True))
        if encoding.raw_ids:
            capacities = {key: math.ceil(rows * self.hparams["capacity_factor"]) for key, rows in sizes.items()}
            self.embeddings = _RawIdTables(capacities, width, device)
        else:
            limits = {"weight_init_min": -_INITIAL_RANGE, "weight_init_max": _INITIAL_RANGE}
            configs = [EmbeddingBagConfig(rows, width, key, **limits) for key, rows in sizes.items()]
            self.embeddings = EmbeddingBagCollection(configs, device=device)
        self._build_dense(encoding)

    def _build_dense(self, encoding: Encoding) -> None:
        self.encoding, self.hparams["encoding"] = encoding, encoding.to_dict()
        labels, rank = len(encoding.labels), self.hparams["cross_rank"]
        # A model of the first release has no linear terms, and its encoding nothing for them to start from.
        self._terms = labels if encoding.positive_rates else 0
        self._tables, self._mean_weight = len(encoding.table_rows), encoding.mean_weight
        rows_per_id = encoding.training_rows * self._tables / max(encoding.distinct_values, 1)
        depth = min(encoding.training_rows / _ROWS_FOR_DEEP, rows_per_id / _ROWS_PER_ID_FOR_DEEP, 1)
        self._depth = max(depth**2, _LEAST_DEPTH)
        self._table_rate = _table_rate(self._tables, encoding.training_rows)
        inputs = len(encoding.numeric) + (self.hparams["embedding_dim"] - self._terms) * self._tables
        crosses = [
            (nn.Linear(inputs, rank, bias=False), nn.Linear(rank, inputs)) for _ in range(self.hparams["cross_layers"])
        ]
        self.cross = nn.ModuleList(nn.Sequential(*pair) for pair in crosses)
        widths = [inputs, *self.hparams["hidden"]]
        self.deep = nn.Sequential(*(part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())))
        self.head = nn.Linear(inputs + widths[-1], labels)
        knots = [encoding.knots[name] for name in encoding.numeric if name in encoding.knots]
        self.numbers = PiecewiseLinear(knots, labels) if knots else None
        scales = [[_COUNT_TERM_SCALE if name in encoding.counts else 1.0] for name in encoding.table_rows]
        self.register_buffer("term_scales", torch.tensor(scales) if self._terms else None)
        self.metrics = RankerMetrics(list(encoding.labels))
        if self._terms:
            with torch.no_grad():
                self.head.weight.mul_(self._depth)
                self.head.bias.copy_(torch.tensor(encoding.positive_rates).logit())
                for _, outer in crosses:
                    outer.weight.zero_()
                    outer.bias.zero_()

    @override
    def forward(self, dense: Tensor, sparse: KeyedJaggedTensor) -> Tensor:
        """The logit of each row: [rows], or [rows, labels] if there are several."""
        embedded = self.embeddings(sparse).values().unflatten(1, (self._tables, -1))
        inputs = crossed = torch.cat([dense, embedded[:, :, self._terms :].flatten(1)], dim=1)
        for layer in self.cross:
            crossed = crossed + inputs * layer(crossed)
        logits: Tensor = self.head(torch.cat([crossed, self.deep(inputs)], dim=1))
        if self._terms:
            logits = logits + (embedded[:, :, : self._terms] * self.term_scales).sum(dim=1)
        if self.numbers is not None:
            logits = logits + self.numbers(dense)
        return logits.squeeze(1)

    @override
    def training_step(self, batch: Batch | WeightedBatch, batch_idx: int) -> Tensor:
        dense, sparse, labels, *_ = batch
        assert labels is not None
        weights = self._weights(batch)
        if weights is not None and labels.dim() > 1:
            weights = weights.unsqueeze(1)
        # A plain mean, even with weights, since only that is the same on any number of ranks.
        loss = binary_cross_entropy_with_logits(self(dense, sparse), labels, weights)
        # For the progress bar, Lightning would wait for a GPU at every step.
        self.log("train_loss", loss, prog_bar=not loss.is_cuda, batch_size=len(labels))
        # With the sum over the labels, each learns as fast as it would alone.
        return loss if labels.dim() == 1 else loss * labels.shape[1]

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        is_due = self.device.type == "cuda" and batch_idx % _STEPS_BETWEEN_READS == 0
        if is_due and (loss := self.trainer.callback_metrics.get("train_loss")) is not None:
            self.trainer.progress_bar_metrics["train_loss"] = float(loss)

    @override
    def validation_step(self, batch: Batch | WeightedBatch, batch_idx: int) -> None:
        dense, sparse, labels, *_ = batch
        assert labels is not None
        self.metrics.update(self(dense, sparse), labels, self._weights(batch), getattr(batch, "groups", None))

    @override
    def test_step(self, batch: Batch | WeightedBatch, batch_idx: int) -> None:
        Ranker.validation_step(self, batch, batch_idx)

    @override
    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """The probability that each row's label is the positive class."""
        return torch.sigmoid(self(batch.dense, batch.sparse).float())

    def _weights(self, batch: Batch | WeightedBatch) -> Tensor | None:
        weights: Tensor | None = getattr(batch, "weights", None)
        return None if weights is None else weights / self._mean_weight

    @override
    def on_validation_start(self) -> None:
        self.metrics.reset()

    @override
    def on_test_start(self) -> None:
        self.metrics.reset()

    @override
    def on_validation_epoch_end(self) -> None:
        self._report("val")

    @override
    def on_test_epoch_end(self) -> None:
        self._report("test")

    def _report(self, stage: str) -> None:
        for name, value in self.metrics.compute().items():
            self.log(f"{stage}_{name}", value, prog_bar=name == "auc", sync_dist=True)

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        if self._table_optimizer is not None:
            optimizer: Optimizer = SplitOptimizer(self, self._table_optimizer, self._optimizer or self._adagrad)
        elif self._optimizer is None and self._terms:
            # Until an id's gradients add up to eps, its steps are in proportion to them, and not of full size. With
            # early stopping, that shrinks a rare id's term as an L2 penalty would, and touches no idle row.
            rate = self.hparams["learning_rate"] * self._table_rate
            tables = {"params": list(self.embeddings.parameters()), "lr": rate, "eps": self.hparams["table_eps"]}
            deep = [part for name, part in self.named_parameters() if not name.startswith(("embeddings.", "numbers."))]
            numbers = [{"params": list(self.numbers.parameters()), "eps": _NUMBERS_EPS}] if self.numbers else []
            optimizer = self._adagrad([{"params": deep}, tables, *numbers])
        else:
            optimizer = (self._optimizer or self._adagrad)(self.parameters())
        if self._lr_scheduler is None:
            return optimizer
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": self._lr_scheduler(optimizer), "interval": "step"},
        }

    def _adagrad(self, parameters: Iterable[Any]) -> Optimizer:
        return Adagrad(parameters, lr=self.hparams["learning_rate"], eps=_DEEP_EPS / self._depth)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        if saved.get("encoding") is not None and self.encoding != (encoding := Encoding.from_dict(saved["encoding"])):
            if self.encoding is None or self.encoding.table_rows != encoding.table_rows:
                raise DataError(
                    "The checkpoint encodes its columns differently from this Ranker, so its weights would be "
                    "misread. Build the model with Ranker.load_from_checkpoint(), which restores the encoding."
                )
            self._build_dense(encoding)
        if self._trainer is not None and self.trainer.state.fn == "fit":
            self._change_rate(checkpoint, saved.get("learning_rate"))

    def _change_rate(self, checkpoint: dict[str, Any], before: float | None) -> None:
        """An optimizer's state would bring back its old rate in place of one that was asked for."""
        rate = self.hparams["learning_rate"]
        if before in (None, rate) or (rate == DEFAULT_LEARNING_RATE and not built_by_cli(self)):
            return
        if self._optimizer or self._table_optimizer or not before:
            raise DataError(
                f"--model.learning_rate is {rate}, but it can replace the checkpoint's {before} only where the default "
                "optimizer trains all weights. Leave it out."
            )
        for group in (group for state in checkpoint.get("optimizer_states", ()) for group in state["param_groups"]):
            group.update({key: rate * (group[key] / before) for key in ("lr", "initial_lr") if key in group})
        for state in checkpoint.get("lr_schedulers", ()):
            for key in {"base_lrs", "_last_lr"} & set(state):
                state[key] = [rate * (old / before) for old in state[key]]
        rank_zero_info(f"The learning rate goes from the checkpoint's {before} to {rate}.")
