"""Our host kernels beside a stock FBGEMM module: the forward call, and the forward call plus the update.

Both get the same batches in turn, after their outputs and updated tables have been found equal. FBGEMM 1.9's
row-wise Adagrad is far slower than that of 1.8, so our row-wise Adagrad is held against its SGD.
FBGEMM checks ids and allocates as it does by default. Our tables are on huge pages, as in training.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor

from lightning_rec.tbe import host
from lightning_rec.tbe.backends.native import NativeKernel
from lightning_rec.tbe.spec import Coefficients, Feature, Gradient, Layout, Lookup, Rule, Step, Table

# isort: split
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

TABLES = 4
BATCH_FOR_BAG = {1: 8192, 20: 2048, 100: 512}
RULES = {
    Rule.SGD: fbgemm.OptimType.EXACT_SGD,
    Rule.ADAGRAD: fbgemm.OptimType.EXACT_ADAGRAD,
    Rule.ROW_WISE_ADAGRAD: fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
}
COLUMNS = ["forward", *(rule.name.lower() for rule in RULES)]
LR, EPS, FIRST_SUM = 0.1, 1e-8, 0.1


class Batch(NamedTuple):
    ids: Tensor
    offsets: Tensor


class Shape(NamedTuple):
    width: int
    bag: int
    ids: str


def make_batches(rows: int, bag: int, kind: str, count: int) -> list[Batch]:
    bags = TABLES * BATCH_FOR_BAG[bag]
    odds = torch.arange(1, rows + 1, dtype=torch.float64) ** (-1.05 if kind == "zipf" else 0)
    # Hashed ids put the popular rows anywhere in a table.
    ids = torch.randperm(rows)[torch.multinomial(odds, count * bags * bag, replacement=True)]
    return [Batch(part, torch.arange(bags + 1) * bag) for part in ids.chunk(count)]


class Stock:
    def __init__(self, start: Tensor, rule: Rule) -> None:
        spec = (*start.shape, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
        self.module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [spec] * TABLES, optimizer=RULES[rule], learning_rate=LR, eps=EPS
        )
        self.weights = [weight.copy_(start) for weight in self.module.split_embedding_weights()]
        for states in self.module.split_optimizer_states():
            for state in states:
                state.fill_(FIRST_SUM)

    def forward(self, batch: Batch) -> Tensor:
        output: Tensor = self.module(*batch)
        self.output = output
        return output

    def update(self, grad: Tensor) -> None:
        self.output.backward(grad)
        del self.output


class Ours:
    def __init__(self, start: Tensor, rule: Rule) -> None:
        self.weights = [host.empty(start.shape, start.dtype).copy_(start) for _ in range(TABLES)]
        self.layout = Layout([Feature(str(i), Table(str(i), weight)) for i, weight in enumerate(self.weights)])
        self.kernel = NativeKernel(torch.device("cpu"))
        shapes = {Rule.SGD: [], Rule.ADAGRAD: [start.shape], Rule.ROW_WISE_ADAGRAD: [start.shape[:1]]}[rule]
        self.steps = [
            Step(rule, Coefficients(LR, EPS), tuple(host.empty(s, start.dtype).fill_(FIRST_SUM) for s in shapes))
            for _ in range(TABLES)
        ]

    def forward(self, batch: Batch) -> Tensor:
        self.lookup = Lookup(self.layout, *batch)
        return self.kernel.forward(self.lookup, training=True)

    def update(self, grad: Tensor) -> None:
        self.lookup.grad = grad
        gradients = [Gradient(table, [self.lookup]) for table in self.layout.tables]
        self.kernel.update(list(zip(gradients, self.steps, strict=True)))


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def copy_speed(megabytes: int) -> float:
    """GB/s, counting the bytes read and the bytes written."""
    source, target = (host.empty([megabytes << 18], torch.float32).fill_(1) for _ in range(2))
    return 2 * source.nbytes / statistics.median(seconds(lambda: target.copy_(source)) for _ in range(7)) / 1e9


def check_equal(stock: Stock, ours: Ours, steps: Sequence[tuple[Batch, Tensor]]) -> None:
    for batch, grad in steps:
        torch.testing.assert_close(ours.forward(batch), stock.forward(batch).detach(), rtol=1e-4, atol=1e-3)
        ours.update(grad)
        stock.update(grad)
    for weight, expected in zip(ours.weights, stock.weights, strict=True):
        difference = float(torch.dist(weight, expected, float("inf")))
        if not difference < 2e-5:
            raise AssertionError(f"The updated tables differ by {difference}.")


# Seconds for each thread count, shape, column and contender.
Times = dict[tuple[int, Shape, str, type], list[float]]


def measure(times: Times, start: Tensor, inputs: dict[tuple[int, str], list[Batch]], threads: Sequence[int]) -> None:
    width = start.shape[1]
    grads = {bag: torch.randn(batch, TABLES * width) / 100 for bag, batch in BATCH_FOR_BAG.items()}
    contenders: list[tuple[Rule, Stock | Ours]] = []
    torch.set_num_threads(max(threads))
    for rule in reversed(RULES):
        stock, ours = Stock(start, rule), Ours(start, rule)
        check_equal(stock, ours, [(batches[0], grads[bag]) for (bag, _), batches in inputs.items()])
        contenders += [(rule, ours)] if rule == Rule.ROW_WISE_ADAGRAD else [(rule, stock), (rule, ours)]
    # A shape's repeats lie far apart, so that no slow spell of the machine falls on all of them.
    repeats = range(1, len(next(iter(inputs.values()))))
    for repeat, count, ((bag, kind), batches) in product(repeats, threads, inputs.items()):
        torch.set_num_threads(count)
        shape = Shape(width, bag, kind)
        for rule, contender in contenders:
            forward = seconds(partial(contender.forward, batches[repeat]))
            update = seconds(partial(contender.update, grads[bag]))
            times[count, shape, "forward", type(contender)].append(forward)
            times[count, shape, rule.name.lower(), type(contender)].append(forward + update)
        times[count, shape, "row_wise_adagrad", Stock] = times[count, shape, "sgd", Stock]


def report(times: Times, threads: int, copy: float) -> None:
    table: list[list[object]] = []
    ratios = defaultdict(list)
    for shape in dict.fromkeys(shape for _, shape, _, _ in times):
        row: list[object] = [*shape]
        for column in COLUMNS:
            ours, stock = (statistics.median(times[threads, shape, column, who]) for who in (Ours, Stock))
            ratios[column].append(stock / ours)
            row += [ours * 1e3, stock / ours]
            if column == "forward":
                moved = TABLES * BATCH_FOR_BAG[shape.bag] * (shape.bag + 1) * shape.width * 4
                row.append(moved / ours / 1e9)
        table.append(row)
    for name, summary in (("geometric mean", statistics.geometric_mean), ("lowest", min)):
        forward, *steps = (summary(ratios[column]) for column in COLUMNS)
        table.append([None, None, name, None, forward, None, *(x for ratio in steps for x in (None, ratio))])
    headers = [*Shape._fields, "forward ms", "x", "GB/s", *(h for name in COLUMNS[1:] for h in (f"{name} ms", "x"))]
    print(f"\nThreads: {threads}. A memory copy moves {copy:.1f} GB/s, read plus written.")
    print(tabulate(table, headers, tablefmt="github", floatfmt=".2f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one width, thread and repeat, and small tables")
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 32, 48, 64, 100, 128, 256])
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 1])
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if args.quick:
        args.widths, args.threads, args.rows, args.repeats = [16], [1], 20_000, 1
    torch.manual_seed(0)
    kinds = product(BATCH_FOR_BAG, ("uniform", "zipf"))
    inputs = {kind: make_batches(args.rows, *kind, args.repeats + 1) for kind in kinds}
    times: Times = defaultdict(list)
    for width in args.widths:
        measure(times, torch.rand(args.rows, width) - 0.5, inputs, args.threads)
    print(f"{TABLES} tables of {args.rows:,} fp32 rows; batch for each bag length {BATCH_FOR_BAG}.")
    print(f"Times are ours ({host.instruction_set()}), with forward in each rule's. x is FBGEMM's over ours.")
    for threads in args.threads:
        torch.set_num_threads(threads)
        report(times, threads, copy_speed(256))


if __name__ == "__main__":
    main()
