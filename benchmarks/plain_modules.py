"""A model of 26 separate ``nn.Embedding`` modules: rec_sharded, beside "auto" and a TorchRec collection.

All three do the same work: sparse gradients and Adagrad, which leaves the other rows alone.

python benchmarks/plain_modules.py [--device cuda]
"""

import argparse
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from turns import Clock, in_turn, steps_for
from workloads import Repeated, Trained, Workload, fit

from lightning_rec.strategies import RecShardedStrategy

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

WORKLOAD = Workload(tables=26, rows=1_000_000, width=16, batch=2048, bag=1)


class Model(nn.Module):
    def __init__(self, collection: bool) -> None:
        super().__init__()
        count, rows, width = WORKLOAD.tables, WORKLOAD.rows, WORKLOAD.width
        torch.manual_seed(0)
        self.top = nn.Sequential(
            nn.Linear(count * width, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 1)
        )
        if collection:
            configs = [EmbeddingBagConfig(rows, width, f"f{index}") for index in range(count)]
            self.tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        else:
            self.tables = nn.ModuleList(nn.Embedding(rows, width, sparse=True, device="meta") for _ in range(count))
        values = torch.randn(rows, width) / 100
        for table in self.tables.to_empty(device="cpu").parameters():
            table.detach().copy_(values)

    def forward(self, batch: Any) -> tuple[Tensor]:
        if isinstance(self.tables, nn.ModuleList):
            ids, labels = batch
            embeddings = torch.cat([table(ids[:, index]) for index, table in enumerate(self.tables)], dim=1)
        else:
            embeddings, labels = self.tables(batch.sparse_features).values(), batch.labels
        return (nn.functional.binary_cross_entropy_with_logits(self.top(embeddings).squeeze(1), labels.float()),)


def train(collection: bool, sharded: bool, device: str, steps: int) -> Model:
    batches = WORKLOAD.batches(pinned=device == "cuda")
    if not collection:
        batches = [(b.sparse_features.values().view(WORKLOAD.tables, -1).T.contiguous(), b.labels) for b in batches]
        batches = [(ids.pin_memory() if device == "cuda" else ids, labels) for ids, labels in batches]
    model, strategy = Model(collection), RecShardedStrategy(use_experimental_tbe=True) if sharded else "auto"
    fit(Trained(model), Repeated(batches, steps), strategy, Clock(device))
    return model


def first_table(collection: bool, sharded: bool, device: str) -> np.ndarray:
    model = train(collection, sharded, device, 3)
    return next(model.tables.parameters()).numpy(force=True)


def timed(collection: bool, sharded: bool, device: str, turns: int) -> None:
    train(collection, sharded, device, steps_for(turns, device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    device, turns = options.device, options.turns
    contenders = {
        "plain, rec_sharded": (False, True),
        "collection, rec_sharded": (True, True),
        "plain, auto": (False, False),
    }
    _, tables = in_turn({name: partial(first_table, *which, device) for name, which in contenders.items()}, device)
    first, *others = tables.values()
    for table in others:
        torch.testing.assert_close(table, first, rtol=0, atol=1e-6)

    times, _ = in_turn({name: partial(timed, *which, device, turns) for name, which in contenders.items()}, device)
    ours, collection, auto = (parts["step"] for parts in times.values())
    for name, parts in times.items():
        print(f"{name:25}{parts['step']:9.1f} ms a step")
    print(f"{auto / ours:.1f}x as fast as auto; {ours / collection - 1:+.0%} time beside the collection")


if __name__ == "__main__":
    main()
