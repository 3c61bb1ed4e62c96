"""Merged against one-by-one inference, merging against ``KeyedJaggedTensor.concat``, and latency under load.

Run with ``python benchmarks/inference.py``. The model is TorchRec's DLRM, and every request is one sample.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from lightning_rec.inference import Predictor, export, load

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

KEYS = [f"feature{index}" for index in range(26)]
ROWS, WIDTH, DENSE, LONGEST_BAG = 100_000, 32, 13, 4
REQUESTS, CALLERS, LOAD_SECONDS = 256, 32, 3.0

Request = tuple[torch.Tensor, KeyedJaggedTensor]


def make_model() -> torch.nn.Module:
    tables = [EmbeddingBagConfig(ROWS, WIDTH, key) for key in KEYS]
    model: torch.nn.Module = DLRM(EmbeddingBagCollection(tables), DENSE, [64, WIDTH], [256, 64, 1])
    return model.eval()


def make_request(samples: int = 1) -> Request:
    lengths = torch.randint(LONGEST_BAG + 1, (len(KEYS) * samples,), dtype=torch.int32)
    ids = torch.randint(ROWS, (int(lengths.sum()),))
    return torch.randn(samples, DENSE), KeyedJaggedTensor(list(KEYS), ids, lengths=lengths)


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


def merging(predictor: Predictor, requests: list[Request]) -> None:
    """``concat`` joins along the keys, so it takes a ``permute`` as well to arrive at one batch."""
    order = [request * len(KEYS) + key for key in range(len(KEYS)) for request in range(len(requests))]
    order_tensor = torch.tensor(order, dtype=torch.int32)
    merge = predictor._program.merger

    def concat(some: list[Request]) -> KeyedJaggedTensor:
        return KeyedJaggedTensor.concat([sparse for _, sparse in some])

    def concat_and_permute(some: list[Request]) -> tuple[torch.Tensor, KeyedJaggedTensor]:
        joined = concat(some).permute(order, order_tensor)
        return torch.cat([dense for dense, _ in some]), KeyedJaggedTensor(
            KEYS, joined.values(), lengths=joined.lengths()
        )

    dense, sparse = concat_and_permute(requests)
    ours = [tensor.flatten() for tensor in merge(requests).tensors.values()]
    torch.testing.assert_close(ours, [dense.flatten(), sparse.lengths(), sparse.values()])
    ways: dict[str, Callable[[list[Request]], Any]] = {
        "concat and permute": concat_and_permute,
        "ours, with every request checked": merge,
        "concat alone (not yet a batch)": concat,
    }
    report(f"Merging {REQUESTS} requests", median_seconds(ways, requests, rounds=101))


def latency(call: Callable[..., Any], requests: list[Request]) -> tuple[float, float, float]:
    """p50 and p99 in ms, and requests a second. A caller sends its next request as soon as it is answered."""

    def caller(number: int) -> list[float]:
        waits: list[float] = []
        while time.perf_counter() < began + LOAD_SECONDS:
            request = anew(requests[(number + CALLERS * len(waits)) % len(requests)])
            start = time.perf_counter()
            call(*request)
            waits.append(time.perf_counter() - start)
        return waits

    began = time.perf_counter()
    with ThreadPoolExecutor(CALLERS) as pool:
        waits = [wait for found in pool.map(caller, range(CALLERS)) for wait in found]
    percentiles = statistics.quantiles(waits, n=100)
    return percentiles[49] * 1e3, percentiles[98] * 1e3, len(waits) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    torch.set_num_threads(parser.parse_args().threads)
    torch.manual_seed(0)
    model, requests, predictors = make_model(), [make_request() for _ in range(REQUESTS)], {}
    with tempfile.TemporaryDirectory() as folder:
        for name, dtype, shards in [("fp32", "fp32", 1), ("int8", "int8", 1), ("int8, 4 shards", "int8", 4)]:
            export(model, make_request(4), Path(folder, "model.lrec"), dtype, shards)
            predictors[name] = load(Path(folder, "model.lrec"))

    print(f"DLRM, {len(KEYS)} tables of {ROWS:,} x {WIDTH}, 0 to {LONGEST_BAG} ids a bag")
    print(f"Threads: {torch.get_num_threads()}")
    serving(model, predictors, requests)
    merging(predictors["fp32"], requests)
    rows = [
        ("eager model", *latency(torch.inference_mode()(model.forward), requests)),
        ("submit, fp32", *latency(lambda *request: predictors["fp32"].submit(*request).result(), requests)),
    ]
    headers = [f"{CALLERS} concurrent callers", "p50 ms", "p99 ms", "Requests/s"]
    print(f"\n{tabulate(rows, headers, floatfmt='.1f')}")


if __name__ == "__main__":
    main()
