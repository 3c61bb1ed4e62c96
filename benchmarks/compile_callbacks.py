"""Step time with and without each compile callback, under rec_sharded on one device.

python benchmarks/compile_callbacks.py [--workloads cross wide] [--accelerator cuda]
"""

import argparse
import logging
import statistics
import time
import warnings
from itertools import pairwise

import lightning as L
import torch
from tabulate import tabulate
from torch import nn

from lightning_rec.callbacks import CompileModel, CompileOptimizerStep

TABLES, ROWS, WIDTH = 26, 20_000, 16
WARM_UP = 8
VARIANTS = {
    "eager": (),
    "CompileModel": (CompileModel,),
    "CompileOptimizerStep": (CompileOptimizerStep,),
    "both": (CompileModel, CompileOptimizerStep),
}
WORKLOADS = {
    # Much elementwise work on a big batch, and few weights.
    "cross": {"batch": 2048, "hidden": 64, "crosses": 3},
    # Many weights for each sample, so the optimizer's update counts.
    "wide": {"batch": 64, "hidden": 1536, "crosses": 0},
}


class Model(L.LightningModule):
    """Plain tables, a cross network with a factorization machine, and an MLP."""

    def __init__(self, hidden: int, crosses: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        inputs = TABLES * WIDTH
        self.tables = nn.ModuleList(nn.Embedding(ROWS, WIDTH) for _ in range(TABLES))
        self.crosses = nn.ModuleList(nn.Linear(inputs, 1) for _ in range(crosses))
        layers = [nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()]
        self.mlp = nn.Sequential(*layers, nn.Linear(hidden, 1))

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        ids, labels = batch
        fields = 0.1 * torch.stack([table(ids[:, index]) for index, table in enumerate(self.tables)], dim=1)
        pairs = (fields.sum(1).square() - fields.square().sum(1)).mean(1)
        inputs = crossed = fields.flatten(1)
        for layer in self.crosses:
            crossed = crossed + inputs * layer(crossed)
        loss = nn.functional.binary_cross_entropy_with_logits(self.mlp(crossed).squeeze(1) + pairs, labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


class Clock(L.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, *args: object) -> None:
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def measure(workload: str, variant: str, steps: int, accelerator: str) -> tuple[float, float]:
    """The median step in milliseconds, and the seconds that the warm-up took."""
    batch, hidden, crosses = WORKLOADS[workload].values()
    model, clock = Model(hidden, crosses), Clock()
    batches = [(torch.randint(ROWS, (batch, TABLES)), torch.rand(batch).round()) for _ in range(WARM_UP + steps)]
    trainer = L.Trainer(
        strategy="rec_sharded",
        accelerator=accelerator,
        devices=1,
        max_epochs=1,
        callbacks=[clock, *(callback() for callback in VARIANTS[variant])],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    start = time.perf_counter()
    trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
    times = clock.times[WARM_UP - 1 :]
    return 1000 * statistics.median(b - a for a, b in pairwise(times)), times[0] - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=2, help="The variants take turns, to even out drift.")
    parser.add_argument("--accelerator", default="cpu")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    rows = []
    for workload in args.workloads:
        torch.compiler.reset()
        rounds = [
            {variant: measure(workload, variant, args.steps, args.accelerator) for variant in VARIANTS}
            for _ in range(args.rounds)
        ]
        medians = {variant: statistics.median(r[variant][0] for r in rounds) for variant in VARIANTS}
        for variant, milliseconds in medians.items():
            rows.append([workload, variant, milliseconds, medians["eager"] / milliseconds, rounds[0][variant][1]])
    print(f"torch {torch.__version__}, {args.accelerator}, {torch.get_num_threads()} threads")
    print(tabulate(rows, ["workload", "callbacks", "step ms", "speed-up", "first warm-up s"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
