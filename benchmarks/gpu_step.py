"""A whole step on one GPU, beside a hand-written TorchRec loop and beside the time for which the GPU is busy.

python benchmarks/gpu_step.py [--workloads one_hot dcn_v2] [--device cpu]
python benchmarks/gpu_step.py --contenders TorchRec-host TorchRec-host-cached host

The contenders run one after another, each in a process of its own, since two sets of tables would not fit. On a CPU the
workloads are a thousand times smaller, which only shows that the script runs.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import lightning as L
import torch
import torch.distributed as dist
from tabulate import tabulate
from turns import quiet
from workloads import ADAGRAD, DENSE_FEATURES, Repeated, Trained, zipf_ids

from lightning_rec._compat.fbgemm import missing_cuda_kernels
from lightning_rec.callbacks import CaptureStep, CompileModel
from lightning_rec.strategies import RecShardedStrategy

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

UNTIMED, BLOCKS = 20, 5


@dataclass(frozen=True)
class Workload:
    rows: list[int]
    bags: list[int]
    width: int
    batch: int
    bottom: list[int]
    top: list[int]
    crosses: tuple[int, int] | None = None
    """The number of cross layers, and their rank."""
    block: int = 20

    def model(self, device: torch.device) -> DLRMTrain:
        torch.manual_seed(0)
        configs = [EmbeddingBagConfig(rows, self.width, f"t{index}") for index, rows in enumerate(self.rows)]
        layers = EmbeddingBagCollection(configs, device=torch.device("meta")), DENSE_FEATURES
        layers += [*self.bottom, self.width], [*self.top, 1], *(self.crosses or ())
        return DLRMTrain((DLRM_DCN if self.crosses else DLRM)(*layers, dense_device=device))

    def batches(self, pinned: bool, count: int = 8) -> Repeated:
        generator, keys = torch.Generator().manual_seed(0), [f"t{index}" for index in range(len(self.rows))]
        each = zip(self.rows, self.bags, strict=True)
        ids = torch.cat([zipf_ids(rows, count * self.batch * bag, generator).view(count, -1) for rows, bag in each], 1)
        lengths = torch.tensor(self.bags, dtype=torch.int32).repeat_interleave(self.batch)
        dense, labels = torch.randn(self.batch, DENSE_FEATURES), torch.randint(2, (self.batch,))
        batches = [Batch(dense, KeyedJaggedTensor(keys, own.clone(), lengths=lengths), labels) for own in ids]
        # TorchRec's pipeline keeps two batches in hand.
        return Repeated([b.pin_memory() if pinned else b for b in batches], UNTIMED + (BLOCKS + 1) * self.block + 2)


# The tables of MLPerf's DLRM-DCNv2, with at most 5 million rows so that one GPU holds them and their state.
MOST = 5_000_000
MLPERF_ROWS = [MOST, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, MOST, 3067956, 405282, 10, 2209, 11938, 155, 4]
MLPERF_ROWS += [976, 14, MOST, MOST, MOST, 590152, 12973, 108, 36]
MLPERF_BAGS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
WORKLOADS = {
    "one_hot": Workload([10**6] * 26, [1] * 26, 64, 8192, [512, 256], [512, 256]),
    "multi_hot": Workload([10**6] * 26, [10] * 26, 128, 8192, [512, 256], [512, 256]),
    "history": Workload([4 * 10**6] * 8, [100] * 8, 128, 8192, [512, 256], [512, 256]),
    "dcn_v2": Workload(MLPERF_ROWS, MLPERF_BAGS, 128, 8192, [512, 256], [1024, 1024, 512, 256], (3, 512)),
    "many_tables": Workload([10**5] * 200, [2] * 200, 16, 4096, [256], [512, 256], (1, 64)),
}


class Result(NamedTuple):
    setup: float
    step: float
    busy: float
    note: str


class Clock(L.Callback):
    """Times the set-up, then blocks of steps, and profiles one more block."""

    def __init__(self, device: torch.device, block: int) -> None:
        self._device, self._block, self._steps, self._marks = device, block, 0, list[float]()
        self._profile = torch.profiler.profile()
        self._start = self._now()

    def _now(self) -> float:
        torch.get_device_module(self._device).synchronize()
        return time.perf_counter()

    def on_train_start(self, *args: Any) -> None:
        self._setup = self._now() - self._start

    def on_train_batch_end(self, *args: Any) -> None:
        self._steps += 1
        blocks, rest = divmod(self._steps - UNTIMED, self._block)
        if blocks >= 0 and not rest:
            self._marks.append(self._now())
            {BLOCKS: self._profile.start, BLOCKS + 1: self._profile.stop}.get(blocks, int)()

    def result(self, note: str = "") -> Result:
        on_gpu = [e for e in self._profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        # Kernels on two streams overlap, and copies run beside both.
        spans = sorted((e.time_range.start, e.time_range.end) for e in on_gpu if _is_kernel(e))
        busy = reached = 0.0
        for start, end in spans:
            busy, reached = busy + max(end - max(start, reached), 0), max(reached, end)
        step = statistics.median(end - start for start, end in pairwise(self._marks[: BLOCKS + 1]))
        return Result(self._setup, 1e3 * step / self._block, busy / 1e3 / self._block, note)


def _is_kernel(event: Any) -> bool:
    return not (event.is_user_annotation or event.name.startswith("Memcpy HtoD"))


def ours(
    workload: Workload, batches: Repeated, device: torch.device, kinds: list[type[L.Callback]], **strategy: Any
) -> Result:
    callbacks, clock = [kind() for kind in kinds], Clock(device, workload.block)
    plain = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"accelerator": device.type, "devices": 1, "max_epochs": 1, "callbacks": [*callbacks, clock]}
    L.Trainer(strategy=RecShardedStrategy(**strategy), **options, **plain).fit(Trained(workload.model(device)), batches)
    return clock.result("".join(getattr(callback, "cause", None) or "" for callback in callbacks))


def torchrec_loop(workload: Workload, batches: Repeated, device: torch.device, kernel: str = "fused") -> Result:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    clock = Clock(device, workload.block)
    model = workload.model(device)
    apply_optimizer_in_backward(torch.optim.Adagrad, model.model.sparse_arch.parameters(), dict(ADAGRAD))
    fused = ParameterConstraints(
        sharding_types=["table_wise"], compute_kernels=[kernel if device.type == "cuda" else "fused"]
    )
    constraints = {f"t{index}": fused for index in range(len(workload.rows))}
    planner = EmbeddingShardingPlanner(
        Topology(1, device.type, hbm_cap=200 << 30, ddr_cap=200 << 30), constraints=constraints
    )
    model = DistributedModelParallel(model, device=device, plan=planner.plan(model, [EmbeddingBagCollectionSharder()]))
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    optimizers = [model.fused_optimizer, KeyedOptimizerWrapper(dense, partial(torch.optim.Adagrad, **ADAGRAD))]
    pipeline, iterator = TrainPipelineSparseDist(model, CombinedOptimizer(optimizers), device), iter(batches)
    clock.on_train_start()
    for _ in range(len(batches) - 2):
        pipeline.progress(iterator)
        clock.on_train_batch_end()
    dist.destroy_process_group()
    return clock.result()


CONTENDERS: dict[str, Callable[[Workload, Repeated, torch.device], Result]] = {
    "TorchRec": torchrec_loop,
    "rec_sharded": partial(ours, kinds=[]),
    "CaptureStep": partial(ours, kinds=[CaptureStep]),
    "both": partial(ours, kinds=[CompileModel, CaptureStep]),
    "host": partial(ours, kinds=[], storage={"*": "host"}),
    "TorchRec-host": partial(torchrec_loop, kernel="fused_uvm"),
    "TorchRec-host-cached": partial(torchrec_loop, kernel="fused_uvm_caching"),
}


def measure(contender: str, name: str, kind: str) -> Result | None:
    quiet()
    torch.set_float32_matmul_precision("high")
    workload, device = WORKLOADS[name], torch.device("cuda:0" if kind == "cuda" else "cpu")
    if kind == "cpu":
        workload = replace(workload, rows=[max(rows // 1000, 2) for rows in workload.rows], batch=16, block=1)
    elif contender.startswith("TorchRec") and missing_cuda_kernels(device):
        return None
    return CONTENDERS[contender](workload, workload.batches(pinned=kind == "cuda"), device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS)[:3])
    options = parser.parse_args()
    headers = (
        "Workload",
        "Contender",
        "Set-up, s",
        "Step, ms",
        "GPU busy, ms",
        "Step over busy",
        "Over TorchRec",
        "Eager",
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in options.workloads:
            results = {c: pool.submit(measure, c, name, options.device).result() for c in options.contenders}
            peer = next((result for contender, result in results.items() if contender.startswith("TorchRec")), None)
            rows = [
                [name, contender, *r[:3], r.step / r.busy if r.busy else None, peer and peer.step / r.step, r.note]
                for contender, r in results.items()
                if r is not None
            ]
            print(tabulate(rows, headers, "github", floatfmt=".2f"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
