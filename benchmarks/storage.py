"""Tables on disk beside tables in memory: with a warm page cache, with a cold one, and under a cap on memory.

python benchmarks/storage.py [--folder /fast/disk] [--parts warm cold capped]

Every batch is new, with Zipf ids. The folder needs 25 GiB, and the machine 24 GiB of memory.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from tabulate import tabulate
from turns import Clock, in_turn, quiet, steps_for
from workloads import Repeated, Trained, Workload, fit

from lightning_rec.inference import export
from lightning_rec.strategies import RecShardedStrategy
from lightning_rec.tbe import host, read_ahead

WORKLOADS = {
    "one-hot": Workload(8, 500_000, 32, 2048, 1),
    "multi-hot": Workload(4, 500_000, 64, 2048, 20),
    "large": Workload(4, 4_000_000, 64, 2048, 1),
}
ADAM = partial(torch.optim.Adam, lr=1e-3)
CAP = 2 << 30
COLD_STEPS, LATER_STEPS = 20, 200


def tables_of(trainer: L.Trainer) -> list[torch.Tensor]:
    state = [t for entry in trainer.optimizers[0].state.values() for t in entry.values()]
    return [t.detach() for t in (*trainer.lightning_module.parameters(), *state) if t.nbytes > 1 << 20]


class Warm(Clock):
    """Brings every page of the tables into the cache first."""

    def on_train_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        for tensor in tables_of(trainer):
            tensor.add_(0)


def train(name: str, steps: int, clock: Any = None, optimizer: Any = None, **strategy: Any) -> None:
    module, batches = Trained(WORKLOADS[name].model("meta"), optimizer), Repeated(WORKLOADS[name].batches(steps), steps)
    fit(module, batches, RecShardedStrategy(**strategy), clock or Warm("cpu"))


def warm(disk: dict[str, Any], turns: int) -> None:
    rows, steps = [], steps_for(turns, "cpu")
    adam = [
        ("one-hot", "Adam", {"optimizer": ADAM}),
        ("one-hot", "Adam, lazy", {"optimizer": ADAM, "lazy_updates": True}),
    ]
    for name, optimizer, options in [*adam, *((name, "Adagrad", {}) for name in ("one-hot", "multi-hot"))]:
        run = partial(train, name, steps, **options)
        times, _ = in_turn({"memory": run, "disk": partial(run, **disk)}, "cpu")
        in_memory, on_disk = times["memory"]["step"], times["disk"]["step"]
        rows.append([name, optimizer, in_memory, on_disk, on_disk / in_memory])
    print(tabulate(rows, ["Warm", "Optimizer", "Memory, ms", "Disk, ms", "Ratio"], "github", floatfmt=".2f"), "\n")


class Cold(Clock):
    """Has the system write out and drop every page of the tables, and times the steps that follow."""

    def on_train_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        for tensor in tables_of(trainer):
            host.page_out(tensor.data_ptr(), tensor.nbytes)
        self.marks, self.blocks = [time.perf_counter()], resource.getrusage(resource.RUSAGE_SELF).ru_inblock

    def tick(self) -> None:
        self.marks.append(time.perf_counter())


def cold_run(place: str, asks: bool, disk: dict[str, Any]) -> list[float]:
    quiet()
    if not asks:
        read_ahead.ReadAhead._is_cold = lambda self: False
    train("large", COLD_STEPS + LATER_STEPS, clock := Cold("cpu"), **(disk if place == "disk" else {}))
    read = (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - clock.blocks) / 2**11
    start, warmer, end = (1e3 * clock.marks[step] for step in (0, COLD_STEPS, -1))
    return [(warmer - start) / COLD_STEPS, (end - warmer) / LATER_STEPS, read]


class OneTable(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.items = torch.nn.Embedding(4 * CAP // (2 * 128 * 4), 128, device="meta")

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.items(ids).sum(1)

    def training_step(self, ids: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self(ids).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters())


def capped(disk: dict[str, Any]) -> list[list[Any]]:
    """Weights and state are four times all the private memory that the process may have."""
    quiet()
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    ids, marks = torch.randint(OneTable().items.num_embeddings, (20, 4096)), [time.perf_counter()]
    plain = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    saved = Path(disk["storage_dir"], "saved.ckpt")
    for epochs in (1, 2):
        trainer = L.Trainer(accelerator="cpu", strategy=RecShardedStrategy(**disk), max_epochs=epochs, **plain)
        trainer.fit(model := OneTable(), Repeated(list(ids), len(ids)), ckpt_path=saved if epochs == 2 else None)
        marks.append(time.perf_counter())
        trainer.save_checkpoint(saved) if epochs == 1 else export(model, (ids[0],), saved.with_suffix(".lrec"))
        marks.append(time.perf_counter())
    parts = "Create and train", "Save", "Resume and train", "Export"
    return [[part, end - start] for part, start, end in zip(parts, marks, marks[1:], strict=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", default=".")
    parser.add_argument("--parts", nargs="+", choices=["warm", "cold", "capped"], default=["warm", "cold", "capped"])
    parser.add_argument("--turns", type=int, default=20)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        disk = {"storage": {"*": "disk"}, "storage_dir": folder}
        if "warm" in options.parts:
            warm(disk, options.turns)
        if "cold" in options.parts:
            cases = [("memory", False), ("disk", True), ("disk", False)]
            rows = [[*case, *pool.submit(cold_run, *case, disk).result()] for case in cases]
            headers = "Cold", "Reads ahead", f"First {COLD_STEPS} steps, ms", f"Next {LATER_STEPS}, ms", "MiB read"
            print(tabulate(rows, headers, "github", floatfmt=".0f"), "\n")
        if "capped" in options.parts:
            print(tabulate(pool.submit(capped, disk).result(), ["8 GiB under 2", "s"], "github", floatfmt=".0f"))


if __name__ == "__main__":
    main()
