"""The models and batches that the whole-step benchmarks share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle, islice
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from torch import Tensor, nn
from turns import Clock

from lightning_rec.strategies import RecShardedStrategy

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.modules.mlp import Perceptron

DENSE_FEATURES = 13
ADAGRAD = {"lr": 0.01, "eps": 1e-4}


@lru_cache(maxsize=1)
def _starting_values(rows: int, width: int) -> Tensor:
    return torch.empty(rows, width).uniform_(-0.01, 0.01, generator=torch.Generator().manual_seed(0))


def zipf_ids(rows: int, count: int, generator: torch.Generator) -> Tensor:
    """Zipf(1.05), with the popular rows scattered over the table as hashing leaves them."""
    odds = (torch.arange(1, rows + 1, dtype=torch.float64) ** -1.05).cumsum(0)
    draws = torch.rand(count, dtype=torch.float64, generator=generator) * odds[-1]
    return torch.searchsorted(odds, draws) * 2_147_483_647 % rows


@dataclass(frozen=True)
class Workload:
    tables: int
    rows: int
    width: int
    batch: int
    """For each rank."""
    bag: int
    smooth: bool = False
    """SiLU in the place of ReLU."""

    def ids(self, count: int, generator: torch.Generator) -> Tensor:
        return zipf_ids(self.rows, count, generator)

    def batches(self, count: int = 8, seed: int = 0, pinned: bool = False) -> list[Batch]:
        generator, keys = torch.Generator().manual_seed(seed), [f"f{index}" for index in range(self.tables)]
        lengths = torch.full((self.tables * self.batch,), self.bag)
        batches = [
            Batch(
                torch.randn(self.batch, DENSE_FEATURES, generator=generator),
                KeyedJaggedTensor(keys, ids.clone(), lengths=lengths),
                torch.randint(2, (self.batch,), generator=generator),
            )
            for ids in self.ids(count * len(lengths) * self.bag, generator).chunk(count)
        ]
        return [batch.pin_memory() for batch in batches] if pinned else batches

    def model(self, device: str = "cpu") -> DLRMTrain:
        """The same weights at every call."""
        torch.manual_seed(0)
        configs = [
            EmbeddingBagConfig(self.rows, self.width, f"t{index}", feature_names=[f"f{index}"])
            for index in range(self.tables)
        ]
        # Built on meta and then filled, which skips torch's own, slower, first filling.
        tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        model = DLRMTrain(DLRM(tables, DENSE_FEATURES, [64, self.width], [256, 64, 1]))
        for layer in model.modules():
            if self.smooth and isinstance(layer, Perceptron):
                layer._activation_fn = nn.functional.silu
        if device != "meta":
            tables.to_empty(device=device)
            for parameter in tables.parameters():
                parameter.detach().copy_(_starting_values(self.rows, self.width))
        return model


WORKLOADS = {
    "one-hot": Workload(26, 200_000, 16, 2048, 1),
    "multi-hot": Workload(26, 100_000, 64, 1024, 10),
    "history": Workload(8, 500_000, 64, 2048, 20),
}


class Repeated:
    """Some batches, over and over. Each is handed out as a loader would: with nothing cached on it."""

    def __init__(self, batches: Sequence[Any], steps: int) -> None:
        self._batches, self._steps = batches, steps

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        for batch in islice(cycle(self._batches), self._steps):
            if isinstance(batch, Batch):
                old = batch.sparse_features
                batch = Batch(
                    batch.dense_features,
                    KeyedJaggedTensor(old.keys(), old.values(), lengths=old.lengths()),
                    batch.labels,
                )
            yield batch


class Trained(L.LightningModule):
    def __init__(self, model: nn.Module, optimizer: Callable[..., torch.optim.Optimizer] | None = None) -> None:
        super().__init__()
        self.model, self._optimizer = model, optimizer

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss: Tensor = self.model(batch)[0]
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return (
            self._optimizer(self.parameters()) if self._optimizer else torch.optim.Adagrad(self.parameters(), **ADAGRAD)
        )


def fit(module: L.LightningModule, batches: Repeated, strategy: str | RecShardedStrategy, clock: Clock) -> None:
    trainer = L.Trainer(
        accelerator=clock.device,
        devices=dist.get_world_size() if dist.is_initialized() else 1,
        strategy=strategy,
        callbacks=[clock],
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, batches)
