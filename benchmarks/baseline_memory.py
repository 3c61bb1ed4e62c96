"""Peak memory of a fit on a 2 GiB table, with and without BaselineComparison. Each fit has its own process.

python benchmarks/baseline_memory.py
"""

import argparse
import logging
import multiprocessing
import resource
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor

import lightning as L
import torch
from tabulate import tabulate
from torch import nn

from lightning_rec.callbacks import BaselineComparison

WIDTH, BATCH, BAG, STEPS = 64, 2048, 10, 10


class Model(L.LightningModule):
    def __init__(self, rows: int, device: str) -> None:
        super().__init__()
        # Sparse, since under Lightning's own strategies the gradient would be as big as the table.
        self.table = nn.EmbeddingBag(rows, WIDTH, sparse=True, device=device)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        ids, labels = batch
        return nn.functional.mse_loss(self.mlp(self.table(ids)).squeeze(1), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def peak_mebibytes(strategy: str, compared: bool, gibibytes: float) -> float:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    rows = int(gibibytes * 2**30) // (4 * WIDTH)
    batches = [(torch.randint(rows, (BATCH, BAG)), torch.randn(BATCH)) for _ in range(STEPS)]
    with tempfile.TemporaryDirectory() as directory:
        trainer = L.Trainer(
            strategy=strategy,
            accelerator="cpu",
            max_epochs=1,
            callbacks=[BaselineComparison(STEPS)] if compared else [],
            default_root_dir=directory,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        # On meta, because moving a table to its shard would set a peak that hides the callback's.
        model = Model(rows, "meta" if strategy == "rec_sharded" else "cpu")
        trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gibibytes", type=float, default=2.0)
    parser.add_argument("--strategies", nargs="+", default=["rec_sharded", "auto"])
    args = parser.parse_args()
    rows = []
    for strategy in args.strategies:
        peaks = []
        for compared in (False, True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                peaks.append(pool.submit(peak_mebibytes, strategy, compared, args.gibibytes).result())
        rows.append([strategy, *peaks, peaks[1] - peaks[0]])
    print(f"{args.gibibytes} GiB table of width {WIDTH}, {BATCH} bags of {BAG} ids, {STEPS} steps compared")
    print(tabulate(rows, ["strategy", "peak MiB without", "with", "added"], floatfmt=".0f"))


if __name__ == "__main__":
    main()
