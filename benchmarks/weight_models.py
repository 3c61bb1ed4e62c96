"""Three models that train through ``table.weight``, under Adam: rec_sharded beside "auto", on one rank.

python benchmarks/weight_models.py [--device cuda]
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate
from turns import Clock, in_turn, steps_for
from workloads import Repeated, fit

sys.path.append(str(Path(__file__).parents[1]))
from examples.whole_tables import MODELS, Model

ROWS, WIDTH, BATCH = 50_000, 32, 256


def train(make: type[Model], strategy: str, device: str, turns: int) -> list[float]:
    torch.manual_seed(0)
    model = make(ROWS, WIDTH)
    batches = [model.make_batch(BATCH) for _ in range(8)]
    fit(model, Repeated(batches, steps_for(turns, device)), strategy, Clock(device))
    weights: list[float] = next(model.parameters())[:1000].flatten().tolist()
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--turns", type=int, default=12)
    options, rows = parser.parse_args(), []
    for make in MODELS:
        runs = {name: partial(train, make, name, options.device, options.turns) for name in ("rec_sharded", "auto")}
        times, weights = in_turn(runs, options.device)
        torch.testing.assert_close(*map(torch.tensor, weights.values()), rtol=0, atol=1e-4)
        ours, auto = (parts["step"] for parts in times.values())
        rows.append([make.__name__, f"{ours:.1f}", f"{auto:.1f}", f"{auto / ours:.2f}x"])
    print(tabulate(rows, ["Model", "rec_sharded, ms", "auto, ms", "Speed"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
