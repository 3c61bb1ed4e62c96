"""Adam and AdamW with torch's numbers: rec_sharded beside stock Lightning with ``fused=True``, and the lazy rule.

python benchmarks/exact_updates.py [--device cuda] [--default-malloc]

Every batch is new, and the clock starts after step 200, when as many rows are swept as ever will be. Like the other
benchmarks, this makes glibc keep freed memory, which spares stock Lightning the page faults of its dense gradients.
With --default-malloc all contenders run as they would in a user's process.
"""

import argparse
import resource
from functools import partial
from typing import Any

import numpy as np
import torch
import turns as turn_taking
from tabulate import tabulate
from torch import Tensor, nn
from turns import WARM_UP, Clock, in_turn, steps_for
from workloads import Repeated, Trained, Workload, fit

from lightning_rec.strategies import RecShardedStrategy

WORKLOAD = Workload(tables=8, rows=400_000, width=16, batch=1024, bag=1)
UNTIMED = 200
OPTIMIZERS = {"Adam": torch.optim.Adam, "AdamW": torch.optim.AdamW}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tables = nn.ModuleList(nn.Embedding(WORKLOAD.rows, WORKLOAD.width) for _ in range(WORKLOAD.tables))
        # Smooth, so that a difference in rounding stays one, and the weights can be compared at the end.
        self.top = nn.Sequential(nn.Linear(WORKLOAD.tables * WORKLOAD.width, 64), nn.SiLU(), nn.Linear(64, 1))

    def forward(self, batch: Any) -> tuple[Tensor]:
        ids, labels = batch
        embeddings = torch.cat([table(ids[:, index]) for index, table in enumerate(self.tables)], dim=1)
        return (nn.functional.binary_cross_entropy_with_logits(self.top(embeddings).squeeze(1), labels),)


class LateClock(Clock):
    _skipped = WARM_UP

    def tick(self) -> None:
        if self._skipped < UNTIMED:
            self._skipped += 1
        else:
            super().tick()


def peak_bytes(device: str) -> int:
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return torch.cuda.max_memory_allocated() if device == "cuda" else on_host


def train(optimizer: str, rule: str, device: str, turns: int) -> tuple[np.ndarray, float]:
    """The first table, and the growth of the peak memory, in units of the tables' size."""
    steps, generator = UNTIMED - WARM_UP + steps_for(turns, device), torch.Generator().manual_seed(0)
    ids = WORKLOAD.ids(steps * WORKLOAD.batch * WORKLOAD.tables, generator).view(steps, WORKLOAD.batch, -1)
    labels = torch.randint(2, ids.shape[:2], generator=generator).float()
    before, model = peak_bytes(device), Model()
    module = Trained(model, partial(OPTIMIZERS[optimizer], fused=True))
    strategy = "auto" if rule == "stock" else RecShardedStrategy(lazy_updates=rule == "lazy")
    fit(module, Repeated(list(zip(ids, labels, strict=True)), steps), strategy, LateClock(device))
    size = sum(table.nbytes for table in model.tables.parameters())
    return model.tables[0].weight.numpy(force=True), (peak_bytes(device) - before) / size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--default-malloc", action="store_true")
    options = parser.parse_args()
    if options.default_malloc:
        turn_taking._KEEP_FREED_MEMORY.clear()
    rows = []
    for optimizer in options.optimizers:
        run = partial(train, optimizer, device=options.device, turns=options.turns)
        times, results = in_turn({rule: partial(run, rule) for rule in ("stock", "exact", "lazy")}, options.device)
        errors = {rule: np.abs(table - results["stock"][0]).max() for rule, (table, _) in results.items()}
        assert errors["exact"] < 1e-4 < errors["lazy"], errors
        for rule, parts in times.items():
            speed, memory = times["stock"]["step"] / parts["step"], results[rule][1]
            rows.append(
                [optimizer, rule, f"{parts['step']:.1f}", f"{speed:.1f}x", f"{memory:.2f}", f"{errors[rule]:.0e}"]
            )
    headers = ["Optimizer", "Rule", "ms a step", "Speed", "Peak memory / tables", "Largest difference"]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
