"""The exact softmax and top-k over a catalogue, beside plain torch and FAISS.

python benchmarks/retrieval.py [--device cuda] [--items 100000] [--memory-items 1000000]
"""

import argparse
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

from lightning_rec.retrieval import softmax_loss, top_k

QUERIES, WIDTH, K = 2048, 64, 10


def inputs(items: int, device: str) -> tuple[Tensor, nn.Embedding, Tensor]:
    torch.manual_seed(0)
    with torch.device(device):
        queries = (torch.randn(QUERIES, WIDTH) * WIDTH**-0.5).requires_grad_()
        return queries, nn.Embedding(items, WIDTH), torch.randint(items, (QUERIES,))


def with_logits(queries: Tensor, table: nn.Embedding, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(queries @ table.weight.T, targets)


def in_chunks(queries: Tensor, table: nn.Embedding, targets: Tensor) -> Tensor:
    return nn.functional.linear_cross_entropy(queries, table.weight, targets, options=nn.LinearCrossEntropyOptions())


LOSSES = {"softmax_loss": softmax_loss, "F.cross_entropy": with_logits}
if hasattr(nn, "LinearCrossEntropyOptions"):
    LOSSES["F.linear_cross_entropy"] = in_chunks


def gradients(loss: Callable[..., Tensor], queries: Tensor, table: nn.Embedding, targets: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(loss(queries, table, targets), [queries, table.weight])


def compare(contenders: dict[str, Callable[[], Any]], device: str, turns: int) -> None:
    """In turns, after one call that shows that they agree."""
    ours, *others = (run() for run in contenders.values())
    for other in others:
        torch.testing.assert_close(other, ours, rtol=1e-3, atol=1e-6)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for name, run in list(contenders.items()) * turns:
        torch.get_device_module(device).synchronize()
        start, _ = time.perf_counter(), run()
        torch.get_device_module(device).synchronize()
        times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    rows = [[name, f"{1000 * s:.0f}", f"{s / next(iter(medians.values())):.2f}x"] for name, s in medians.items()]
    print(tabulate(rows, ["", "ms", "Time against ours"], "github", disable_numparse=True), end="\n\n")


def added_bytes(items: int, device: str) -> int:
    """What forward and backward add to the peak, the table's gradient included."""

    def on_host(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    arguments = inputs(items, device)
    before = torch.cuda.memory_allocated() if device == "cuda" else on_host("VmRSS")
    gradients(softmax_loss, *arguments)
    return (torch.cuda.max_memory_allocated() if device == "cuda" else on_host("VmHWM")) - before


def searches(queries: Tensor, table: nn.Embedding) -> dict[str, Callable[[], Tensor]]:
    weight = table.weight.detach()
    found = {"top_k": lambda: top_k(queries, table, K)[0], "torch.topk": lambda: (queries @ weight.T).topk(K).values}
    if queries.is_cpu:
        import faiss

        index = faiss.IndexFlatIP(WIDTH)
        index.add(weight.numpy())
        found["FAISS IndexFlatIP"] = lambda: torch.from_numpy(index.search(queries.numpy(), K)[0])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--items", type=int, default=100_000, help="for the times")
    parser.add_argument("--memory-items", type=int, default=1_000_000)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        added = fresh.apply(added_bytes, (options.memory_items, options.device))
    print(
        f"softmax_loss adds {added / 2**20:.0f} MiB: {added / (4 * QUERIES * options.memory_items):.1%} of the logits"
    )
    queries, table, targets = inputs(options.items, options.device)
    losses = {name: partial(gradients, loss, queries, table, targets) for name, loss in LOSSES.items()}
    compare(losses, options.device, options.turns)
    compare(searches(queries.detach(), table), options.device, 3 * options.turns)


if __name__ == "__main__":
    main()
