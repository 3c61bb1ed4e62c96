"""Tables on disk beside tables in memory: with a warm page cache, with a cold one, and under a cap on memory.

python benchmarks/storage.py [--folder /fast/disk] [--parts warm cold capped]

Every batch is new, with Zipf ids. The folder needs 25 GiB.
"""

import argparse
import ctypes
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

WORKLOADS = {"one-hot": Workload(8, 1_000_000, 32, 2048, 1), "multi-hot": Workload(4, 1_000_000, 64, 2048, 20)}
ADAM = partial(torch.optim.Adam, lr=1e-3)
CAP = 2 << 30
COLD_STEPS = 20
_MADV_PAGEOUT, _MS_SYNC = 21, 4


def train(name: str, steps: int, clock: Any = None, optimizer: Any = None, **strategy: Any) -> None:
    batches = Repeated(WORKLOADS[name].batches(steps), steps)
    fit(
        Trained(WORKLOADS[name].model("meta"), optimizer),
        batches,
        RecShardedStrategy(**strategy),
        clock or Clock("cpu"),
    )


def warm(disk: dict[str, Any], turns: int) -> None:
    rows, steps = [], steps_for(turns, "cpu")
    adam = {"optimizer": ADAM}
    cases = [*((name, "Adagrad", {}) for name in WORKLOADS), ("one-hot", "Adam", adam)]
    for name, optimizer, options in [*cases, ("one-hot", "Adam, lazy", {**adam, "lazy_updates": True})]:
        run = partial(train, name, steps, **options)
        times, _ = in_turn({"memory": run, "disk": partial(run, **disk)}, "cpu")
        in_memory, on_disk = times["memory"]["step"], times["disk"]["step"]
        rows.append([name, optimizer, in_memory, on_disk, on_disk / in_memory])
    print(tabulate(rows, ["Warm", "Optimizer", "Memory, ms", "Disk, ms", "Ratio"], "github", floatfmt=".2f"), "\n")


class Cold(Clock):
    """Has the system write out and drop every page of the tables, and times the steps that follow."""

    def on_train_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        state = [t for entry in trainer.optimizers[0].state.values() for t in entry.values()]
        for tensor in (t for t in (*model.parameters(), *state) if t.nbytes > 1 << 20):
            ctypes.CDLL(None).msync(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), _MS_SYNC)
            host.madvise(tensor.data_ptr(), tensor.nbytes, _MADV_PAGEOUT)
        self.marks, self.blocks = [time.perf_counter()], resource.getrusage(resource.RUSAGE_SELF).ru_inblock

    def tick(self) -> None:
        self.marks.append(time.perf_counter())


def cold_run(name: str, asks: bool, disk: dict[str, Any]) -> list[float]:
    quiet()
    if not asks:
        read_ahead.ReadAhead._is_cold = lambda self: False
    train(name, COLD_STEPS, clock := Cold("cpu"), **disk)
    read = (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - clock.blocks) / 2**11
    start, first, *_, last = clock.marks
    return [1e3 * (first - start), 1e3 * (last - first) / (COLD_STEPS - 1), read]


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
            cases = [(name, asks) for name in WORKLOADS for asks in (True, False)]
            rows = [[*case, *pool.submit(cold_run, *case, disk).result()] for case in cases]
            headers = "Cold", "Reads ahead", "First step, ms", f"Next {COLD_STEPS - 1}, ms each", "MiB read"
            print(tabulate(rows, headers, "github", floatfmt=".0f"), "\n")
        if "capped" in options.parts:
            print(tabulate(pool.submit(capped, disk).result(), ["8 GiB under 2", "s"], "github", floatfmt=".0f"))


if __name__ == "__main__":
    main()
