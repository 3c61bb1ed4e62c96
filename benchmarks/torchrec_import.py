"""Peak memory of starting from a TorchRec checkpoint on two ranks, against a rank's share of the table and its state.

python benchmarks/torchrec_import.py [--gib 2] [--folder .]

Real TorchRec saves the table from one rank, so it lies in one piece. The peak is what the fit adds to the process.
"""

import argparse
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from turns import in_turn
from workloads import Repeated

from lightning_rec.optim import RowWiseAdagrad
from lightning_rec.strategies import RecShardedStrategy

# isort: split
import torchrec
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

WIDTH = 128


class Model(L.LightningModule):
    def __init__(self, rows: int) -> None:
        super().__init__()
        config = torchrec.EmbeddingBagConfig(rows, WIDTH, "films")
        self.bags = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))

    def training_step(self, ids: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.bags(torchrec.KeyedJaggedTensor(["films"], ids, lengths=torch.ones_like(ids))).values().sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return RowWiseAdagrad(self.parameters())


def save(rows: int, folder: str) -> None:
    model = torch.nn.ModuleDict({"bags": Model(rows).bags})
    apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, model.parameters(), {"lr": 0.01})
    plan = construct_module_sharding_plan(model.bags, {"films": table_wise(rank=0)}, device_type="cpu")
    sharded = DistributedModelParallel(model, device=torch.device("cpu"), plan=ShardingPlan({"bags": plan}))
    dcp.save({"model": sharded.state_dict(), "optimizer": sharded.fused_optimizer.state_dict()}, checkpoint_id=folder)


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def start(rows: int, folder: str) -> tuple[int, float]:
    def fit(rows: int, path: str | None) -> None:
        plain = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = L.Trainer(
            accelerator="cpu", devices=2, strategy=RecShardedStrategy("row_wise"), max_epochs=1, **plain
        )
        trainer.fit(Model(rows), Repeated([torch.arange(8)], 2), ckpt_path=path)

    fit(8, None)  # For the imports.
    before, begun = resident("VmRSS"), time.perf_counter()
    fit(rows, folder)
    dist.all_reduce(peak := torch.tensor(resident("VmHWM") - before), dist.ReduceOp.MAX)
    return int(peak), time.perf_counter() - begun


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gib", type=float, default=2)
    parser.add_argument("--folder", default=".")
    options = parser.parse_args()
    rows = int(options.gib * 2**30) // (4 * WIDTH)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        in_turn({"save": partial(save, rows, folder)}, "cpu", ranks=2)
        peak, seconds = in_turn({"start": partial(start, rows, folder)}, "cpu", ranks=2)[1]["start"]
    share = rows // 2 * 4 * (WIDTH + 1)
    print(f"Peak {peak / 2**20:.0f} MiB, {peak / share:.2f}x a share of {share / 2**20:.0f} MiB, in {seconds:.0f} s.")


if __name__ == "__main__":
    main()
