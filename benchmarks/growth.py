"""How a step's time grows with rows and with ids, what checking a batch costs, and the peak memory of a run.

python benchmarks/growth.py [--device cuda]
"""

import argparse
import multiprocessing
import re
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate
from turns import Clock, in_turn, quiet, steps_for
from workloads import WORKLOADS, Repeated, Trained, Workload, fit

from lightning_rec.strategies import RecShardedStrategy
from lightning_rec.strategies.tables.discovery import Selection, find_tables
from lightning_rec.strategies.tables.jagged_ids import FeatureSpec, JaggedIds


def train(workload: Workload, device: str, turns: int, built_on: str = "meta") -> None:
    batches = Repeated(workload.batches(pinned=device == "cuda"), steps_for(turns, device))
    fit(Trained(workload.model(built_on)), batches, RecShardedStrategy(use_experimental_tbe=True), Clock(device))


def check_milliseconds(workload: Workload) -> float:
    """The check that runs before an exchange, on tables that all differ in size, which is its slowest case."""
    tables = find_tables(workload.model("meta"), Selection(), {}).tables
    tables[0].rows = 2
    sources = [FeatureSpec(table.name, table) for table in tables]
    times = []
    for batch in 4 * workload.batches():
        features = batch.sparse_features
        features.values()[: workload.batch * workload.bag] = 0
        bags, start = JaggedIds(features.values(), workload.tables, features.offsets()), time.perf_counter()
        bags.check_lengths(features.keys())
        bags.check_ids(sources)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def peak_over_tables(workload: Workload, device: str, built_on: str) -> float:
    """Peak memory above a process that has trained a tiny model, over the size of the tables and their state."""
    quiet()

    def peak() -> int:
        if device == "cuda":
            return torch.cuda.max_memory_allocated()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    train(Workload(1, 10, 4, 2, 1), device, 1)
    bare = peak()
    train(workload, device, 4, built_on)
    return (peak() - bare) / (2 * 4 * workload.tables * workload.rows * workload.width)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--turns", type=int, default=20)
    options = parser.parse_args()
    quiet()
    device, rows = options.device, []
    for name, workload in WORKLOADS.items():
        variants = {
            "base": workload,
            "fewer rows": replace(workload, rows=workload.rows // 10),
            "more ids": replace(workload, bag=workload.bag * 10),
        }
        times, _ = in_turn({key: partial(train, v, device, options.turns) for key, v in variants.items()}, device)
        base, fewer_rows, more_ids = (parts["step"] for parts in times.values())
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            peaks = [pool.apply(peak_over_tables, (workload, device, on)) for on in ("meta", "cpu")]
        ratios = base / fewer_rows, more_ids / base, *peaks
        rows.append([name, *(f"{ratio:.2f}x" for ratio in ratios), f"{check_milliseconds(workload) / base:.1%}"])
    headers = ["Workload", "10x the rows", "10x the ids", "Peak memory, meta tables", "CPU tables", "Host check"]
    print(tabulate(rows, headers, "github"))


if __name__ == "__main__":
    main()
