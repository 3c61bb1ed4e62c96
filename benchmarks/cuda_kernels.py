"""Times the CUDA kernels against a device copy and against the fastest installed peer, and prints Markdown.

    python benchmarks/cuda_kernels.py

Bandwidth counts only the bytes that a perfect kernel would move through device memory. Forward: the ids,
the offsets, each distinct row once, and the output. Update: the ids, the offsets, the gradient once, and a
read and a write of each distinct row and its state. The update's time includes its sort. Sweep: the
stamps, and a read and a write of all that it changes.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from tabulate import tabulate
from torch import Tensor

from lightning_rec._compat.fbgemm import missing_cuda_kernels
from lightning_rec.tbe.backends.native import NativeKernel
from lightning_rec.tbe.spec import NO_HORIZON, Coefficients, Feature, Gradient, Idle, Layout, Lookup, Rule, Step, Table

DEVICE = torch.device("cuda", 0)
TABLES, ROWS = 8, 4_000_000
BATCH_FOR_BAG = {1: 262_144, 20: 16_384, 100: 4096}
ZIPF_EXPONENT = 1.05
LR = 0.01
SGD = Step(Rule.SGD, Coefficients(LR))
Work = Callable[[Lookup], object]


def device_ms(work: Work, lookups: list[Lookup], repeats: int = 9) -> float:
    """The median time on the device, with the host far enough ahead that launching does not count."""
    work(lookups[-1])
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    torch.cuda._sleep(repeats * 2_000_000)
    events[0].record()
    for event, lookup in zip(events[1:], itertools.cycle(lookups)):
        work(lookup)
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))


def wall_ms(work: Work, lookups: list[Lookup], rounds: int = 3) -> float:
    """The median time by the clock, host included."""
    times = []
    for _ in range(rounds + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for lookup in lookups:
            work(lookup)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3 / len(lookups))
    return statistics.median(times[1:])


def copy_bandwidth() -> float:
    """Bytes read and written per millisecond."""
    source = torch.randn(2**29, device=DEVICE)
    target = torch.empty_like(source)
    nothing = Lookup(Layout([]), source, source)
    return 2 * source.nbytes / device_ms(lambda _: target.copy_(source), [nothing])


def make_layout(count: int, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Layout:
    tables = [Table(f"t{i}", torch.randn(rows, width, device=DEVICE, dtype=dtype)) for i in range(count)]
    return Layout([Feature(table.name, table) for table in tables])


def make_lookups(layout: Layout, batch: int, bag: int, zipf: bool, count: int = 3) -> list[Lookup]:
    """Several batches, so that none is timed on the rows that it left in the cache."""
    features, rows = len(layout.features), len(layout.tables[0].weight)
    shares = torch.arange(1, rows + 1, device=DEVICE, dtype=torch.float64) ** (-ZIPF_EXPONENT if zipf else 0)
    cumulative, row_of_rank = shares.cumsum(0) / shares.sum(), torch.randperm(rows, device=DEVICE)
    offsets = torch.arange(features * batch + 1, device=DEVICE) * bag
    lookups = []
    for _ in range(count):
        draws = torch.rand(features * batch * bag, device=DEVICE, dtype=torch.float64)
        ids = row_of_rank[torch.searchsorted(cumulative[:-1], draws)]
        lookups.append(Lookup(layout, ids, offsets, grad=torch.randn(batch, sum(layout.widths), device=DEVICE)))
    return lookups


def least_bytes(lookup: Lookup, state_per_row: int = 0) -> tuple[int, int]:
    """Of the forward and of the update."""
    assert lookup.grad is not None
    distinct = sum(len(ids.unique()) for ids in lookup.ids.chunk(len(lookup.layout.features)))
    row = lookup.layout.tables[0].weight[0].nbytes
    common = lookup.ids.nbytes + lookup.offsets.nbytes + lookup.grad.nbytes
    return common + distinct * row, common + 2 * distinct * (row + state_per_row)


def our_update(kernel: NativeKernel, steps: list[Step]) -> Work:
    def update(lookup: Lookup) -> None:
        tables = lookup.layout.tables
        kernel.update([(Gradient(table, [lookup]), step) for table, step in zip(tables, steps, strict=True)])

    return update


def our_step(kernel: NativeKernel, layout: Layout) -> Work:
    update = our_update(kernel, [SGD] * len(layout.tables))

    def step(lookup: Lookup) -> None:
        lookup = replace(lookup)
        kernel.forward(lookup, training=True)
        update(lookup)

    return step


def peers(layout: Layout, bag: int) -> Iterator[tuple[str, Callable[[], Work]]]:
    """Builders of a forward and an SGD update, for each other implementation that is installed."""
    yield "nn.EmbeddingBag", lambda: embedding_bag_step(layout, bag)
    if not missing_cuda_kernels(DEVICE):
        yield "FBGEMM v1", lambda: fbgemm_step(layout, experimental=False)
        yield "FBGEMM v2", lambda: fbgemm_step(layout, experimental=True)


def embedding_bag_step(layout: Layout, bag: int) -> Work:
    modules = [
        torch.nn.EmbeddingBag.from_pretrained(table.weight, freeze=False, mode="sum", sparse=True)
        for table in layout.tables
    ]
    optimizer = torch.optim.SGD([module.weight for module in modules], lr=LR)

    def step(lookup: Lookup) -> None:
        assert lookup.grad is not None
        per_table = lookup.ids.view(len(modules), -1)
        offsets = lookup.offsets[: per_table.shape[1] // bag]
        # Joining the outputs is left out, in the peer's favour.
        outputs = [module(ids, offsets) for module, ids in zip(modules, per_table, strict=True)]
        torch.autograd.backward(outputs, lookup.grad.chunk(len(modules), dim=1))
        optimizer.step()
        optimizer.zero_grad()

    return step


def fbgemm_step(layout: Layout, experimental: bool) -> Work:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    place = fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.weight.shape, *place) for table in layout.tables], learning_rate=LR, use_experimental_tbe=experimental
    )
    return lambda lookup: module(lookup.ids, lookup.offsets).backward(lookup.grad)


def compare(layout: Layout, lookups: list[Lookup], bag: int) -> dict[str, str]:
    ours = wall_ms(our_step(NativeKernel(DEVICE), layout), lookups)
    theirs, name = min((wall_ms(build(), lookups), name) for name, build in peers(layout, bag))
    return {"step ms": f"{ours:.2f}", "peer": name, "peer ms": f"{theirs:.2f}", "speed-up": f"{theirs / ours:.1f}x"}


def kernel_rows(widths: list[int], bandwidth: float) -> Iterator[dict[str, object]]:
    kernel = NativeKernel(DEVICE)
    for width in widths:
        layout = make_layout(TABLES, ROWS, width)
        for zipf, (bag, batch) in itertools.product((False, True), BATCH_FOR_BAG.items()):
            lookups = make_lookups(layout, batch, bag, zipf)
            row: dict[str, object] = {"width": width, "ids": "Zipf" if zipf else "uniform", "bag": bag}
            works = {"forward": kernel.forward, "update": our_update(kernel, [SGD] * TABLES)}
            for (name, work), size in zip(works.items(), least_bytes(lookups[0]), strict=True):
                ms = device_ms(work, lookups)
                row |= {f"{name} ms": f"{ms:.3f}", f"{name} / copy": f"{size / ms / bandwidth:.0%}"}
            yield row | compare(layout, lookups, bag)
        kernel.faults.wait()
        del layout, lookups, works, work


def optimizer_rows(bandwidth: float) -> Iterator[dict[str, object]]:
    kernel, width, bag = NativeKernel(DEVICE), 128, 20
    coefficients = Coefficients(LR, eps=1e-8, beta1=0.9, gain1=0.1, beta2=0.999, gain2=0.001)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        layout = make_layout(TABLES, ROWS, width, dtype)
        lookups = make_lookups(layout, BATCH_FOR_BAG[bag], bag, zipf=False)
        share = least_bytes(lookups[0])[0] / device_ms(kernel.forward, lookups) / bandwidth
        row: dict[str, object] = {"table": str(dtype).removeprefix("torch."), "forward": f"{share:.0%}"}
        for rule in (Rule.SGD, Rule.MOMENTUM, Rule.ADAGRAD, Rule.ROW_WISE_ADAGRAD, Rule.ADAM):
            shape = (ROWS,) if rule == Rule.ROW_WISE_ADAGRAD else (ROWS, width)
            states: list[tuple[Tensor, ...]] = [
                tuple(torch.rand(shape, device=DEVICE) for _ in range({Rule.SGD: 0, Rule.ADAM: 2}.get(rule, 1)))
                for _ in layout.tables
            ]
            size = least_bytes(lookups[0], sum(tensor.nbytes // ROWS for tensor in states[0]))[1]
            ms = device_ms(our_update(kernel, [Step(rule, coefficients, state) for state in states]), lookups)
            row[rule.name.lower()] = f"{size / ms / bandwidth:.0%}"
            del states
        yield row


def sweep_rows(widths: list[int], bandwidth: float) -> Iterator[dict[str, object]]:
    kernel, now, horizon = NativeKernel(DEVICE), 1000, 159
    adam = Coefficients(LR, eps=1e-8, beta1=0.9, gain1=0.1, beta2=0.999, gain2=0.001)
    cases = {
        "Adam, every row": (adam, NO_HORIZON),
        "Adam, a tenth": (adam, horizon),
        "AdamW, a tenth": (adam._replace(shrink=0.9999), horizon),
    }
    for width in widths:
        table = make_layout(1, 2**29 // width, width).tables[0]
        state = torch.rand_like(table.weight), torch.rand_like(table.weight)
        stamps = (torch.rand(len(table.weight), device=DEVICE) < 0.1).int() * (now - 1)
        decays, row = torch.ones(1, 2, dtype=torch.float64), {"width": width}
        for name, (coefficients, reach) in cases.items():
            swept = 1.0 if reach == NO_HORIZON else 0.1
            size = stamps.nbytes + 2 * table.weight.nbytes * (3 * swept + (coefficients.shrink != 1) * (1 - swept))
            work = [(Gradient(table), Step(Rule.ADAM, coefficients, state, idle=Idle(stamps, decays, now, reach)))]
            ms = device_ms(lambda _, work=work: kernel.sweep(work), [Lookup(Layout([]), stamps, stamps)])
            row[name] = f"{size / ms / bandwidth:.0%}"
        yield row
        del table, state, work


def small_step_rows() -> Iterator[dict[str, str]]:
    layout = make_layout(26, 1_000_000, 128)
    yield compare(layout, make_lookups(layout, 2048, 1, zipf=True, count=50), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 32, 64, 128, 256])
    widths = parser.parse_args().widths
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a CUDA device.\n")
    torch.manual_seed(0)
    bandwidth = copy_bandwidth()
    name = torch.cuda.get_device_name(DEVICE)
    print(f"{name}, torch {torch.__version__}: a copy moves {bandwidth / 1e9:.2f} TB/s")
    sections = {
        f"{TABLES} fp32 tables of {ROWS:,} rows, SGD": kernel_rows(widths, bandwidth),
        "Shares of the copy's bandwidth at width 128, bags of 20, uniform ids": optimizer_rows(bandwidth),
        "Sweeps, as shares of the copy's bandwidth, by how many rows are not at rest": sweep_rows(widths, bandwidth),
        "A step that the host limits: 26 tables of width 128, 2,048 bags of 1": small_step_rows(),
    }
    for title, rows in sections.items():
        print(f"\n{title}\n\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}", flush=True)


if __name__ == "__main__":
    main()
