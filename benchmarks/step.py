"""A whole training step of TorchRec's DLRM: ours beside a hand-written TorchRec loop and plain Lightning.

python benchmarks/step.py [--device cuda] [--chart docs/step.svg]
OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 benchmarks/step.py [--delay 2]
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import Tensor, nn
from workloads import ADAGRAD, WARM_UP, WORKLOADS, Clock, Repeated, Trained, Workload, fit, in_turn, quiet

from lightning_rec.strategies import RecShardedStrategy

# isort: split
import fbgemm_gpu
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

TABLE = "model.sparse_arch.embedding_bag_collection.embedding_bags.t0.weight"
OURS, UNPIPELINED, FLOOR = "rec_sharded", "pipeline=False", "Floor"
Result = tuple[list[float], dict[str, Tensor]]
"""The steps' times, and the state dict that they leave."""


def lightning(workload: Workload, batches: Repeated, device: str, sparse: bool) -> Result:
    model = workload.model()
    for module in model.modules():
        if isinstance(module, nn.EmbeddingBag):
            module.sparse = sparse
    return fit(Trained(model), batches, "auto", device), model.state_dict()


def ours(workload: Workload, batches: Repeated, device: str, pipeline: bool) -> Result:
    model, strategy = workload.model(), RecShardedStrategy(pipeline=pipeline, use_experimental_tbe=True)
    return fit(Trained(model), batches, strategy, device, world_size()), model.state_dict()


def torchrec_loop(workload: Workload, batches: Repeated, device: str) -> Result:
    model = workload.model()
    start = model.state_dict()
    apply_optimizer_in_backward(torch.optim.Adagrad, model.model.sparse_arch.parameters(), dict(ADAGRAD))
    place = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if device == "cuda" else torch.device("cpu")
    sharded = DistributedModelParallel(model, device=place)
    for name, tensor in sharded.state_dict().items():  # Sharding has discarded the tables' weights.
        for part, (row, column) in blocks(tensor) if tensor.ndim == 2 else ():
            part.copy_(start[name][row : row + part.shape[0], column : column + part.shape[1]])
    dense = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    optimizer = CombinedOptimizer(
        [sharded.fused_optimizer, KeyedOptimizerWrapper(dense, partial(torch.optim.Adagrad, **ADAGRAD))]
    )
    pipeline, clock, iterator = (TrainPipelineSparseDist(sharded, optimizer, place), Clock(device), iter(batches))
    for _ in range(len(batches)):
        pipeline.progress(iterator)
        clock.tick()
    return clock.milliseconds(), sharded.state_dict()


def floor(workload: Workload, batches: Repeated, device: str) -> Result:
    """The dense layers alone, in a bare loop."""
    model, clock = workload.model("meta"), Clock(device)
    embeddings = torch.randn(workload.batch, workload.tables, workload.width, device=device, requires_grad=True)
    model.model.sparse_arch = Constant(embeddings)
    optimizer = torch.optim.Adagrad(model.to(device).parameters(), **ADAGRAD)
    for batch in batches:
        embeddings.grad = None
        optimizer.zero_grad()
        model(batch.to(torch.device(device), non_blocking=True))[0].backward()
        optimizer.step()
        clock.tick()
    return clock.milliseconds(), {}


class Constant(nn.Module):
    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = value

    def forward(self, features: Any) -> Tensor:
        return self.value


def blocks(tensor: Any) -> list[tuple[Tensor, list[int]]]:
    if hasattr(tensor, "local_shards"):
        return [(shard.tensor, shard.metadata.shard_offsets) for shard in tensor.local_shards()]
    return [(tensor.detach(), [0, 0])]


def first_table(state: dict[str, Tensor], device: str) -> Tensor:
    whole = torch.zeros(state[TABLE].shape, device=device)
    for part, (row, column) in blocks(state[TABLE]):
        whole[row : row + part.shape[0], column : column + part.shape[1]] = part
    if hasattr(state[TABLE], "local_shards"):
        dist.all_reduce(whole)
    return whole


def require_equal(
    contenders: dict[str, Callable[..., Result]], workload: Workload, batches: list[Any], device: str
) -> None:
    # A last bit can put a ReLU on the other side of zero, which changes that sample's whole gradient.
    workload = replace(workload, smooth=True)
    start = first_table(workload.model().state_dict(), device)
    changes = {
        name: first_table(run(workload, Repeated(batches, 3), device)[1], device) - start
        for name, run in contenders.items()
        if name != FLOOR
    }
    for name, change in changes.items():
        error = float((change - changes[OURS]).norm() / changes[OURS].norm())
        if not error < 1e-4:
            raise SystemExit(f"After three steps, the update of {name} differs from ours by {error:.1e} of its size.")


def delay_exchanges(seconds: float) -> None:
    """Simulate a slower link: no collective called from Python completes sooner than this after its start."""

    class Delayed(dist.Work):
        def __init__(self, work: dist.Work) -> None:
            super().__init__()
            self._work, self._due = work, time.perf_counter() + seconds

        def wait(self, *args: Any) -> bool:
            self._work.wait()
            time.sleep(max(self._due - time.perf_counter(), 0))
            return True

    def delayed(collective: Callable[..., Any], *args: Any, async_op: bool = False, **kwargs: Any) -> Any:
        work = Delayed(collective(*args, async_op=True, **kwargs))
        return work if async_op else work.wait()

    for name in ("all_to_all_single", "all_reduce"):
        setattr(dist, name, partial(delayed, getattr(dist, name)))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20, help="timed steps in each round")
    parser.add_argument("--delay", type=float, default=0, help="simulated link delay, in ms")
    parser.add_argument("--skip", nargs="+", default=[], help="contenders to leave out")
    parser.add_argument("--chart", help="write an SVG chart here")
    options = parser.parse_args()
    quiet()
    device, backend = options.device, "nccl" if options.device == "cuda" else "gloo"
    contenders: dict[str, Callable[..., Result]] = {OURS: partial(ours, pipeline=True)}
    if device == "cpu" or fbgemm_gpu.__variant__ != "cpu":
        contenders["TorchRec"] = torchrec_loop
    if world_size() > 1:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        contenders["Lightning, sparse"] = partial(lightning, sparse=True)
        contenders["Lightning, default"] = partial(lightning, sparse=False)
        contenders[FLOOR] = floor
    if world_size() > 1 or device == "cuda":
        contenders[UNPIPELINED] = partial(ours, pipeline=False)
    contenders = {name: run for name, run in contenders.items() if name not in options.skip}
    if options.delay:
        delay_exchanges(options.delay / 1000)

    results, gains = {}, {}
    for name in options.workloads:
        workload = WORKLOADS[name]
        batches = workload.batches(seed=dist.get_rank(), pinned=device == "cuda")
        require_equal(contenders, workload, batches, device)

        def timed(contender: str, workload: Workload = workload, batches: list[Any] = batches) -> list[float]:
            slow = contender == "Lightning, default" and device == "cpu"
            steps = WARM_UP + (max(options.steps // 10, 1) if slow else options.steps)
            return contenders[contender](workload, Repeated(batches, steps), device)[0]

        results[name] = times = in_turn({c: partial(timed, c) for c in contenders}, options.rounds)
        gains[name] = min(ms for c, ms in times.items() if c not in (OURS, UNPIPELINED, FLOOR)) / times[OURS]
    if dist.get_rank() == 0:
        hardware = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} thread(s) each"
        print(f"ms a step, median; {world_size()} rank(s), {hardware}; link delay {options.delay} ms")
        rows = [[name, *times.values(), f"{gains[name]:.2f}x"] for name, times in results.items()]
        print(tabulate(rows, ["Workload", *contenders, "Over the best peer"], "github", floatfmt=".1f"))
        print(f"Geometric mean: {statistics.geometric_mean(gains.values()):.2f}x")
        if options.chart:
            from chart import draw

            draw(results, options.chart)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
