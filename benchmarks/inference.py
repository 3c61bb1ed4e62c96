"""Merged against one-by-one inference, and the latency of ready tensors and of raw rows under load.

Run with ``python benchmarks/inference.py``. The model is the reference ranker, and every request is one row.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from lightning_rec.data.encoding import Encoding
from lightning_rec.data.rows import encode_rows
from lightning_rec.inference import Predictor, export, load
from lightning_rec.ranker import Ranker

# isort: split
from torchrec import KeyedJaggedTensor

ROWS, WIDTH, LONGEST_BAG = 100_000, 32, 4
REQUESTS, CALLERS, LOAD_SECONDS = 256, 32, 3.0
ENCODING = Encoding(
    "clicked",
    ["0", "1"],
    numeric={f"number{index:02}": [0.0, 1.0] for index in range(13)},
    categorical={f"category{index:02}": ROWS for index in range(20)},
    multi_valued={f"list{index}": ROWS for index in range(6)},
    value_separator="|",
)

Request = tuple[torch.Tensor, KeyedJaggedTensor]


def make_model() -> torch.nn.Module:
    model = Ranker(embedding_dim=WIDTH, encoding=ENCODING.to_dict())
    model.configure_model()
    return model.eval()


def make_row() -> dict[str, Any]:
    def value() -> str:
        return f"v{random.randrange(ROWS)}"

    return {
        **{name: random.expovariate(1) for name in ENCODING.numeric},
        **{name: value() for name in ENCODING.categorical},
        **{name: [value() for _ in range(random.randint(0, LONGEST_BAG))] for name in ENCODING.multi_valued},
    }


def make_request(rows: list[dict[str, Any]]) -> Request:
    dense, sparse, _ = encode_rows(ENCODING, rows)
    return dense, sparse


def anew(request: Request) -> Request:
    """A request as a server meets it. A used ``KeyedJaggedTensor`` has cached some of the eager work."""
    dense, sparse = request
    return dense, KeyedJaggedTensor(sparse.keys(), sparse.values(), lengths=sparse.lengths())


def median_seconds(
    ways: dict[str, Callable[[list[Request]], Any]], requests: list[Request], rounds: int
) -> dict[str, float]:
    """The ways take turns, so that all meet the same noise. The first round warms up."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds + 1):
        for name, way in ways.items():
            fresh = list(map(anew, requests))
            start = time.perf_counter()
            way(fresh)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def report(title: str, seconds: dict[str, float]) -> None:
    baseline = next(iter(seconds.values()))
    rows = [(name, value * 1e3, baseline / value) for name, value in seconds.items()]
    print(f"\n{tabulate(rows, [title, 'ms', 'Speed-up'], floatfmt='.2f')}")


def serving(model: torch.nn.Module, predictors: dict[str, Predictor], requests: list[Request]) -> None:
    def eager(some: list[Request]) -> list[torch.Tensor]:
        with torch.inference_mode():
            return [model(*request) for request in some]

    torch.testing.assert_close(predictors["fp32"].predict_many(requests), eager(requests))
    ways: dict[str, Callable[[list[Request]], Any]] = {
        "eager model, one by one": eager,
        "export, one by one": lambda some: [predictors["fp32"](*request) for request in some],
        **{f"export, merged, {name}": predictor.predict_many for name, predictor in predictors.items()},
    }
    report(f"Serving {REQUESTS} requests", median_seconds(ways, requests, rounds=11))


def latency(call: Callable[[int], Any], callers: int) -> tuple[float, float, float]:
    """p50 and p99 in ms, and requests a second. A caller sends its next request as soon as it is answered."""

    def caller(number: int) -> list[float]:
        waits: list[float] = []
        while time.perf_counter() < began + LOAD_SECONDS:
            start = time.perf_counter()
            call((number + callers * len(waits)) % REQUESTS)
            waits.append(time.perf_counter() - start)
        return waits

    began = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        waits = [wait for found in pool.map(caller, range(callers)) for wait in found]
    percentiles = statistics.quantiles(waits, n=100)
    return percentiles[49] * 1e3, percentiles[98] * 1e3, len(waits) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    torch.set_num_threads(parser.parse_args().threads)
    torch.manual_seed(0)
    random.seed(0)
    model, rows, predictors = make_model(), [make_row() for _ in range(REQUESTS)], {}
    requests = [make_request([row]) for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        for name, dtype, shards in [("fp32", "fp32", 1), ("int8", "int8", 1), ("int8, 4 shards", "int8", 4)]:
            export(model, make_request(rows[:4]), Path(folder, "model.lrec"), dtype, shards)
            predictors[name] = load(Path(folder, "model.lrec"))

    print(f"The reference ranker, {len(ENCODING.table_rows)} tables of {ROWS:,} x {WIDTH}")
    print(f"Threads: {torch.get_num_threads()}")
    serving(model, predictors, requests)
    predictor, eager = predictors["fp32"], torch.inference_mode()(model.forward)
    torch.testing.assert_close(predictor.predict_rows(rows), torch.cat(predictor.predict_many(requests)).sigmoid())
    ways: dict[str, Callable[[int], Any]] = {
        "eager model, ready tensors": lambda index: eager(*anew(requests[index])),
        "submit, ready tensors": lambda index: predictor.submit(*anew(requests[index])).result(),
        "predict_rows, raw rows": lambda index: predictor.predict_rows([rows[index]]),
    }
    found = [(name, callers, *latency(way, callers)) for callers in (1, CALLERS) for name, way in ways.items()]
    print(f"\n{tabulate(found, ['Latency, fp32', 'Callers', 'p50 ms', 'p99 ms', 'Requests/s'], floatfmt='.1f')}")


if __name__ == "__main__":
    main()
