"""Lookup and update of a table of raw ids, beside a fixed table and TorchRec's managed collision.

python benchmarks/raw_ids.py [--device cuda] [--ids 10000000]

The model is the table alone, under row-wise Adagrad, and every batch is new. The fixed table is given its rows
ready-made. "Filling" starts from an empty map, when the largest share of ids is new.
"""

import argparse
from functools import partial

import torch
from tabulate import tabulate
from torch import Tensor, nn
from turns import Clock, in_turn, steps_for
from workloads import Repeated, Trained, fit, zipf_ids

from lightning_rec.nn import DynamicEmbeddingBag
from lightning_rec.optim import RowWiseAdagrad

# isort: split
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule
from torchrec.optim import RowWiseAdagrad as TorchRecRowWiseAdagrad

BATCH, BAG, WIDTH = 8192, 20, 64


def raw(rows: Tensor) -> Tensor:
    """Distinct for distinct rows, and spread over 62 bits, since TorchRec takes no negative ids."""
    return rows * 0x1E3779B97F4A7C15 & (2**62 - 1)


def batches(ids: int, steps: int) -> list[Tensor]:
    return list(zipf_ids(ids, steps * BATCH * BAG, torch.Generator().manual_seed(0)).view(steps, BATCH, BAG))


class Summed(nn.Module):
    def __init__(self, table: nn.Module) -> None:
        super().__init__()
        self.table = table

    def forward(self, ids: Tensor) -> tuple[Tensor]:
        return (self.table(ids).square().mean(),)


def train(table: nn.Module, steps: list[Tensor], device: str) -> None:
    fit(Trained(Summed(table), RowWiseAdagrad), Repeated(steps, len(steps)), "rec_sharded", Clock(device))


def fixed(ids: int, steps: int, device: str) -> None:
    train(nn.EmbeddingBag(ids, WIDTH, mode="sum", device="meta"), batches(ids, steps), device)


def dynamic(ids: int, steps: int, device: str, known: bool) -> float:
    """Returns the bytes of the map for each row."""
    table = DynamicEmbeddingBag(ids, WIDTH, mode="sum")
    for part in torch.arange(ids * known).split(2**18):
        table.rows_for(raw(part))
    train(table, list(map(raw, batches(ids, steps))), device)
    return (table.id_map.ids.nbytes + table.id_map.index.buckets.nbytes) / ids


def managed_collision(ids: int, steps: int, device: str) -> None:
    """Its map is full, and no eviction falls within the run."""
    configs, place = [EmbeddingBagConfig(ids, WIDTH, "t", feature_names=["f"])], torch.device(device)
    # DistributedModelParallel finds no plan for these on a CPU, so they are put together by hand.
    tables = FusedEmbeddingBagCollection(configs, TorchRecRowWiseAdagrad, {"lr": 0.01}, device=place)
    mapper = MCHManagedCollisionModule(ids, place, LFU_EvictionPolicy(), eviction_interval=steps + 1)
    mapper.state_dict()["_mch_sorted_raw_ids"][:-1] = raw(torch.arange(ids - 1)).sort().values
    remap = ManagedCollisionCollection({"t": mapper}, configs)
    clock, lengths = Clock(device), torch.full((BATCH,), BAG, device=place)
    for batch in list(map(raw, batches(ids, steps))):
        pooled = tables(remap(KeyedJaggedTensor(["f"], batch.flatten().to(place), lengths=lengths)))
        pooled.values().square().mean().backward()
        clock.tick()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ids", type=int, default=10_000_000)
    parser.add_argument("--turns", type=int, default=10)
    options = parser.parse_args()
    arguments = options.ids, steps_for(options.turns, options.device), options.device
    contenders = {
        "Fixed table": partial(fixed, *arguments),
        "Raw ids, all known": partial(dynamic, *arguments, known=True),
        "Raw ids, filling": partial(dynamic, *arguments, known=False),
        "TorchRec's managed collision": partial(managed_collision, *arguments),
    }
    times, results = in_turn(contenders, options.device)
    rows = [[n, f"{t['step']:.1f}", f"{t['step'] / times['Fixed table']['step']:.2f}x"] for n, t in times.items()]
    print(tabulate(rows, ["", "ms a step", "Time against fixed"], "github", disable_numparse=True))
    print(f"The map takes {results['Raw ids, all known']:.1f} bytes a row.")


if __name__ == "__main__":
    main()
