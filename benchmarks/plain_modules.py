"""A model of 26 separate ``nn.Embedding`` modules under Adam: rec_sharded, beside "auto" and a TorchRec collection.

python benchmarks/plain_modules.py [--device cuda]
"""

import argparse
import gc
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from workloads import WARM_UP, Repeated, Trained, Workload, fit, in_turn, quiet

from lightning_rec.strategies import RecShardedStrategy

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

WORKLOAD = Workload(tables=26, rows=1_000_000, width=16, batch=2048, bag=1)


class Model(nn.Module):
    def __init__(self, collection: bool) -> None:
        super().__init__()
        count, rows, width = WORKLOAD.tables, WORKLOAD.rows, WORKLOAD.width
        gc.collect()
        torch.manual_seed(0)
        self.top = nn.Sequential(
            nn.Linear(count * width, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 1)
        )
        if collection:
            configs = [EmbeddingBagConfig(rows, width, f"f{index}") for index in range(count)]
            self.tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        else:
            self.tables = nn.ModuleList(nn.Embedding(rows, width, device="meta") for _ in range(count))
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    quiet()
    jagged = WORKLOAD.batches(pinned=options.device == "cuda")
    plain = [(b.sparse_features.values().view(WORKLOAD.tables, -1).T.contiguous(), b.labels) for b in jagged]
    if options.device == "cuda":
        plain = [(ids.pin_memory(), labels) for ids, labels in plain]

    def train(
        collection: bool, sharded: bool, steps: int, optimizer: Any = torch.optim.Adam
    ) -> tuple[list[float], Tensor]:
        model = Model(collection)
        strategy = RecShardedStrategy(use_experimental_tbe=True) if sharded else "auto"
        times = fit(
            Trained(model, optimizer), Repeated(jagged if collection else plain, steps), strategy, options.device
        )
        return times, next(model.tables.parameters()).detach()

    contenders = {
        "plain, rec_sharded": (False, True),
        "collection, rec_sharded": (True, True),
        "plain, auto": (False, False),
    }
    # Under Adam the looked-up-rows rule sets "auto" apart, so the three are compared under SGD.
    tables = [train(*which, 3, partial(torch.optim.SGD, lr=1.0))[1] for which in contenders.values()]
    for table in tables[1:]:
        torch.testing.assert_close(table, tables[0], rtol=0, atol=1e-6)

    def timed(collection: bool, sharded: bool) -> list[float]:
        return train(collection, sharded, WARM_UP + (60 if sharded or options.device == "cuda" else 2))[0]

    times = in_turn({name: partial(timed, *which) for name, which in contenders.items()}, options.rounds)
    ours, collection, auto = times.values()
    for name, milliseconds in times.items():
        print(f"{name:25}{milliseconds:9.1f} ms a step")
    print(f"{auto / ours:.1f}x as fast as auto; {ours / collection - 1:+.0%} time beside the collection")


if __name__ == "__main__":
    main()
