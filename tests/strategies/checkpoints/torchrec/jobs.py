"""One model, in a real TorchRec loop and under a Trainer."""

import os
from functools import partial

import lightning as L
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from tests.support.toy import Loader, make_trainer, this_rank, weights

# isort: split
import torchrec
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import column_wise, construct_module_sharding_plan, data_parallel, row_wise
from torchrec.distributed.sharding_plan import table_wise as on_one_rank
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

ROWS, WIDTH, SIZE = {"users": 61, "films": 50, "tags": 7}, 8, 12
OPTIMIZERS = {"adagrad": torch.optim.Adagrad, "row_wise": torchrec.optim.RowWiseAdagrad}
OPTIONS = {"lr": 0.05, "eps": 1e-4}


def batches(steps, world):
    """This rank's share."""
    made = []
    for step in steps:
        draw, own = {"generator": torch.Generator().manual_seed(step)}, slice(this_rank() * (world > 1), None, world)
        ids = torch.stack([torch.randint(rows, (SIZE, 2), **draw)[own] for rows in ROWS.values()])
        features = KeyedJaggedTensor(list(ROWS), ids.flatten(), lengths=torch.full([ids[..., 0].numel()], 2))
        made.append((features, torch.rand(SIZE, **draw)[own]))
    return made


class Net(nn.Module):
    def __init__(self, optimizer):
        super().__init__()
        torch.manual_seed(0)
        configs = [EmbeddingBagConfig(rows, WIDTH, name) for name, rows in ROWS.items()]
        self.bags = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.head = nn.Sequential(nn.Linear(len(ROWS) * WIDTH, 4), nn.Tanh(), nn.Linear(4, 1))
        # TorchRec leaves the table that it replicates to the dense layers' optimizer.
        fused = [self.bags.embedding_bags[name].weight for name in ("users", "films")]
        apply_optimizer_in_backward(OPTIMIZERS[optimizer], fused, dict(OPTIONS))

    def forward(self, features, labels):
        pooled = self.bags(features)
        return nn.functional.mse_loss(self.head(torch.cat([pooled[name] for name in ROWS], dim=1)).squeeze(1), labels)


def dense_optimizer(model):
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    return KeyedOptimizerWrapper(dense, partial(torch.optim.Adam, lr=0.01, eps=1e-4))


class TorchRecJob:
    """On two ranks, with a table of each kind."""

    def __init__(self, optimizer, splits_columns):
        if not dist.is_initialized():
            os.environ.update(RANK=str(this_rank()), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
            dist.init_process_group("gloo")
        net = Net(optimizer)
        items = column_wise(ranks=[0, 1]) if splits_columns else on_one_rank(rank=1)
        kinds = {"users": row_wise(), "films": items, "tags": data_parallel()}
        plan = construct_module_sharding_plan(net.bags, kinds, local_size=2, world_size=2, device_type="cpu")
        self.model = DistributedModelParallel(net, device=torch.device("cpu"), plan=ShardingPlan({"bags": plan}))
        dense = dense_optimizer(self.model)
        dense.init_state()
        for state in dense.state.values():
            state["step"].zero_()
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, dense])

    def train(self, steps):
        for batch in batches(steps, 2):
            self.optimizer.zero_grad()
            self.model(*batch).backward()
            self.optimizer.step()

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict(), "day": 3}

    def load(self, folder):
        dcp.load(state := self.state(), checkpoint_id=folder)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def weights(self):
        whole = {}
        for name, tensor in self.model.state_dict().items():
            whole[name] = torch.zeros(tensor.size()) if type(tensor).__name__ == "ShardedTensor" else tensor.clone()
            if type(tensor).__name__ == "ShardedTensor":
                for shard in tensor.local_shards():
                    (row, column), (rows, width) = shard.metadata.shard_offsets, shard.tensor.shape
                    whole[name][row : row + rows, column : column + width] = shard.tensor
                dist.all_reduce(whole[name])
        return whole


class Moved(L.LightningModule):
    def __init__(self, optimizer):
        super().__init__()
        self.net = Net(optimizer)

    def training_step(self, batch, batch_idx):
        return self.net(*batch)

    def configure_optimizers(self):
        return dense_optimizer(self)


def go_on(optimizer, world, folder, steps, save_to=None, **strategy):
    trainer, model = make_trainer(world, strategy=strategy), Moved(optimizer)
    trainer.fit(model, Loader(batches(steps, world)), ckpt_path=folder)
    if save_to is not None:
        trainer.save_checkpoint(save_to)
    return weights(model.net)
