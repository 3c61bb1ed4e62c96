"""A whole training step of TorchRec's DLRM: ours beside a hand-written TorchRec loop and plain Lightning.

python benchmarks/step.py [--device cuda] [--chart docs/step.svg]
python benchmarks/step.py --ranks 2 [--delay 2]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import Tensor, nn
from turns import TURN, Clock, in_turn, steps_for
from workloads import ADAGRAD, WORKLOADS, Repeated, Trained, Workload, fit

from lightning_rec._common.sharded import SpreadTensor
from lightning_rec.strategies import RecShardedStrategy
from lightning_rec.tbe import host

# isort: split
import fbgemm_gpu
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

TABLE = "model.sparse_arch.embedding_bag_collection.embedding_bags.t0.weight"
OURS, UNPIPELINED, DEFAULT, FLOOR = "rec_sharded", "pipeline=False", "Lightning, default", "Floor"
State = dict[str, Tensor]
Contender = Callable[[Workload, Repeated, Clock], State]


def lightning(workload: Workload, batches: Repeated, clock: Clock, sparse: bool) -> State:
    model = workload.model()
    for module in model.modules():
        if isinstance(module, nn.EmbeddingBag):
            module.sparse = sparse
    fit(Trained(model), batches, "auto", clock)
    return model.state_dict()


def ours(workload: Workload, batches: Repeated, clock: Clock, pipeline: bool) -> State:
    if clock.device == "cpu":
        host.forward, host.update = clock.timed("lookup", host.forward), clock.timed("update", host.update)
    model = workload.model()
    fit(Trained(model), batches, RecShardedStrategy(pipeline=pipeline, use_experimental_tbe=True), clock)
    return model.state_dict()


def torchrec_loop(workload: Workload, batches: Repeated, clock: Clock) -> State:
    model = workload.model()
    start = model.state_dict()
    apply_optimizer_in_backward(torch.optim.Adagrad, model.model.sparse_arch.parameters(), dict(ADAGRAD))
    place = torch.device("cuda", dist.get_rank()) if clock.device == "cuda" else torch.device("cpu")
    sharded = DistributedModelParallel(model, device=place)
    for name, tensor in sharded.state_dict().items():  # Sharding has discarded the tables' weights.
        for part, (row, column) in blocks(tensor) if tensor.ndim == 2 else ():
            part.copy_(start[name][row : row + part.shape[0], column : column + part.shape[1]])
    dense = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    optimizer = CombinedOptimizer(
        [sharded.fused_optimizer, KeyedOptimizerWrapper(dense, partial(torch.optim.Adagrad, **ADAGRAD))]
    )
    pipeline, iterator = TrainPipelineSparseDist(sharded, optimizer, place), iter(batches)
    for _ in range(len(batches)):
        pipeline.progress(iterator)
        clock.tick()
    return sharded.state_dict()


def floor(workload: Workload, batches: Repeated, clock: Clock) -> State:
    """The dense layers alone, in a bare loop."""
    model, device = workload.model("meta"), clock.device
    embeddings = torch.randn(workload.batch, workload.tables, workload.width, device=device, requires_grad=True)
    model.model.sparse_arch = Constant(embeddings)
    optimizer = torch.optim.Adagrad(model.to(device).parameters(), **ADAGRAD)
    for batch in batches:
        optimizer.zero_grad()
        model(batch.to(torch.device(device), non_blocking=True))[0].backward()
        optimizer.step()
        clock.tick()
    return {}


class Constant(nn.Module):
    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = value

    def forward(self, features: Any) -> Tensor:
        return WithoutCopy.apply(self.value)


class WithoutCopy(torch.autograd.Function):
    """Its gradient is computed and then dropped. Keeping it in ``.grad`` would add a copy to the floor."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        return None


def blocks(tensor: Any) -> list[tuple[Tensor, list[int]]]:
    if isinstance(tensor, SpreadTensor):
        return [(tensor.local, [tensor.shard.first_row, tensor.shard.first_column])] if tensor.shard.rows else []
    if hasattr(tensor, "local_shards"):
        return [(shard.tensor, shard.metadata.shard_offsets) for shard in tensor.local_shards()]
    return [(tensor.detach(), [0, 0])]


def first_table(state: dict[str, Tensor], device: str) -> Tensor:
    whole = torch.zeros(state[TABLE].shape, device=device)
    for part, (row, column) in blocks(state[TABLE]):
        whole[row : row + part.shape[0], column : column + part.shape[1]] = part
    if isinstance(state[TABLE], SpreadTensor) or hasattr(state[TABLE], "local_shards"):
        dist.all_reduce(whole)
    return whole


def three_steps(contender: Contender, workload: Workload, device: str) -> np.ndarray:
    """What they change in the first table."""
    # A last bit can put a ReLU on the other side of zero, which changes that sample's whole gradient.
    workload = replace(workload, smooth=True)
    start = first_table(workload.model().state_dict(), device)
    state = contender(workload, Repeated(own_batches(workload, device), 3), Clock(device))
    return (first_table(state, device) - start).cpu().numpy()


def require_equal(contenders: dict[str, Contender], workload: Workload, device: str, ranks: int) -> None:
    runs = {name: partial(three_steps, run, workload, device) for name, run in contenders.items() if name != FLOOR}
    _, changes = in_turn(runs, device, ranks)
    for name, change in changes.items():
        error = np.linalg.norm(change - changes[OURS]) / np.linalg.norm(changes[OURS])
        if not error < 1e-4:
            raise SystemExit(f"After three steps, the update of {name} differs from ours by {error:.1e} of its size.")


def own_batches(workload: Workload, device: str) -> list[Any]:
    return workload.batches(seed=dist.get_rank(), pinned=device == "cuda")


def timed(contender: Contender, workload: Workload, device: str, turns: int, delay: float) -> None:
    if delay:
        delay_exchanges(delay / 1000)
    contender(workload, Repeated(own_batches(workload, device), steps_for(turns, device)), Clock(device))


def delay_exchanges(seconds: float) -> None:
    """Simulate a slower link: no collective called from Python completes sooner than this after its start."""

    class Delayed(dist.Work):
        def __init__(self, work: dist.Work) -> None:
            super().__init__()
            self._work, self._due = work, time.perf_counter() + seconds

        def is_completed(self) -> bool:
            return bool(self._work.is_completed())

        def wait(self, *args: Any) -> bool:
            self._work.wait(*args)
            time.sleep(max(self._due - time.perf_counter(), 0))
            return True

    def delayed(collective: Callable[..., Any], *args: Any, async_op: bool = False, **kwargs: Any) -> Any:
        work = Delayed(collective(*args, async_op=True, **kwargs))
        return work if async_op else work.wait()

    for name in ("all_to_all_single", "all_reduce"):
        setattr(dist, name, partial(delayed, getattr(dist, name)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=1, help="they share the cores")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, default=30, help=f"each has {TURN} timed steps")
    parser.add_argument("--delay", type=float, default=0, help="simulated link delay, in ms")
    parser.add_argument("--skip", nargs="+", default=[], help="contenders to leave out")
    parser.add_argument("--chart", help="write an SVG chart here")
    options = parser.parse_args()
    device, ranks = options.device, options.ranks
    contenders: dict[str, Contender] = {OURS: partial(ours, pipeline=True)}
    if device == "cpu" or fbgemm_gpu.__variant__ != "cpu":
        contenders["TorchRec"] = torchrec_loop
    if ranks == 1:
        contenders["Lightning, sparse"] = partial(lightning, sparse=True)
        contenders[DEFAULT] = partial(lightning, sparse=False)
    if ranks > 1 or device == "cuda":
        contenders[UNPIPELINED] = partial(ours, pipeline=False)
    contenders = {name: run for name, run in (contenders | {FLOOR: floor}).items() if name not in options.skip}
    # A step with default gradients takes seconds on the CPU.
    turns = {name: 1 if (name, device) == (DEFAULT, "cpu") else options.turns for name in contenders}

    results, gains, profiles = {}, {}, []
    for name in options.workloads:
        workload = WORKLOADS[name]
        require_equal(contenders, workload, device, ranks)
        runs = {c: partial(timed, run, workload, device, turns[c], options.delay) for c, run in contenders.items()}
        parts, _ = in_turn(runs, device, ranks)
        results[name] = times = {contender: parts[contender]["step"] for contender in contenders}
        best_peer = min(ms for c, ms in times.items() if c not in (OURS, UNPIPELINED, FLOOR))
        gains[name] = best_peer / times[OURS]
        if "lookup" in parts[OURS] and FLOOR in times:
            work = times[FLOOR], parts[OURS]["lookup"], parts[OURS]["update"]
            profiles.append([name, *work, times[OURS] - sum(work), f"{best_peer / sum(work):.2f}x"])

    threads = max(torch.get_num_threads() // ranks, 1)
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{threads} thread(s) each"
    print(f"ms a step, median; {ranks} rank(s), {hardware}; link delay {options.delay} ms\n")
    rows = [[name, *times.values(), f"{gains[name]:.2f}x"] for name, times in results.items()]
    print(tabulate(rows, ["Workload", *contenders, "Over the best peer"], "github", floatfmt=".1f"))
    print(f"\nGeometric mean: {statistics.geometric_mean(gains.values()):.2f}x\n")
    if profiles:
        headers = ["Our step", FLOOR, "Lookup", "Update", "The rest", "Over the best peer, without the rest"]
        print(tabulate(profiles, headers, "github", floatfmt=".1f"))
    if options.chart:
        from chart import draw

        draw(results, options.chart)


if __name__ == "__main__":
    main()
