"""Random tensor operations on a sharded weight give a plain parameter's values and gradients, on every kind."""

import copy
import os
import pickle
import random

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import ranks
from tests.support.toy import KINDS, Loader, make_trainer, weights

ROWS, WIDTH = 7, 4
EXAMPLES = int(os.environ.get("RANDOM_OPERATIONS", 60))


def ids(rank):
    return torch.tensor([[1, 5, 1], [6, -7, 3]][rank % 2])


def constant(*shape):
    return torch.linspace(-1, 2, torch.Size(shape).numel()).view(shape)


# From a matrix of the table's shape, the other table and the rank, to another such matrix.
MAPS = [
    lambda x, y, rank: x * 1.5 - 0.1,
    lambda x, y, rank: 2 - x.square(),
    lambda x, y, rank: x.tanh() * y,
    lambda x, y, rank: torch.where(x > 0, x, y / 2),
    lambda x, y, rank: x.clamp(-0.5, 0.8) + constant(WIDTH),
    lambda x, y, rank: constant(ROWS, 1) * x.abs(),
    lambda x, y, rank: x.lerp(constant(ROWS, WIDTH), 0.25),
    lambda x, y, rank: x * (rank + 1),
    lambda x, y, rank: x + constant(WIDTH) * rank,
    lambda x, y, rank: x / (1 + x.norm()),
    lambda x, y, rank: x - x.mean(0),
    lambda x, y, rank: x.double().sin().float(),
    lambda x, y, rank: (x * 2).add_(y).relu_(),
    lambda x, y, rank: torch.zeros_like(x).add_(x, alpha=2),
    lambda x, y, rank: x.clone().tril_(),
    lambda x, y, rank: x.detach() * x,
    lambda x, y, rank: F.normalize(x + 3),
    lambda x, y, rank: x.masked_fill(constant(ROWS, 1) > 1, 0),
    lambda x, y, rank: x.contiguous().cpu().to(x.dtype),
    lambda x, y, rank: Doubled.apply(x),
]
READS = [
    lambda x, rank: x.sum(),
    lambda x, rank: x.mean(1, keepdim=True),
    lambda x, rank: torch.sum(x, dim=0),
    lambda x, rank: x.norm(),
    lambda x, rank: x.norm(p=1, dim=1),
    lambda x, rank: torch.linalg.vector_norm(x, 3, dim=-2),
    lambda x, rank: torch.linalg.norm(x),
    lambda x, rank: x.max() + x.detach().amin(1) + x.detach().norm(torch.inf),
    lambda x, rank: x.var() + (x > 0).sum() + (x > 9).any() + x.isfinite().all(),
    lambda x, rank: x[ids(rank)],
    lambda x, rank: x[ids(rank).abs().view(3, 1) % ROWS, 1:],
    lambda x, rank: x[2] + x[-1, 0] + x[1:6].sum(0) + x[3:3].sum(),
    lambda x, rank: x[::2, 1] + x[[0, 2, 4, 6], [1, 1, 0, 3]],
    lambda x, rank: x[constant(ROWS) > rank],
    lambda x, rank: x.index_select(0, ids(rank) % ROWS),
    lambda x, rank: F.embedding(ids(rank) % ROWS, x, padding_idx=1),
    lambda x, rank: F.embedding_bag(ids(rank)[None] % ROWS, x, mode="max", padding_idx=5),
    lambda x, rank: (constant(2, WIDTH) * (rank + 1)) @ x.T,
    lambda x, rank: F.linear(constant(WIDTH), x).logsumexp(0),
    lambda x, rank: torch.cat([x, x]).view(-1)[5:40],
    lambda x, rank: sum(row * index for index, row in enumerate(x)),
    lambda x, rank: torch.tensor(x.detach().numpy() + x.tolist()),
    lambda x, rank: copy.deepcopy(x.detach()).sum(1) + pickle.loads(pickle.dumps(x.detach())).sum(1),
]
# Made under no_grad, alike on all ranks.
WRITES = [
    lambda w, other: w.mul_(0.9).add_(other, alpha=0.1),
    lambda w, other: w.data.clamp_(-1, 1),
    lambda w, other: w.copy_(constant(ROWS, WIDTH)),
    lambda w, other: w.data.lerp_(other.data, 0.5),
    lambda w, other: torch._foreach_lerp_([w.data], [other.data], 0.3),
    lambda w, other: w.div_(w.norm(dim=1, keepdim=True) + 1),
    lambda w, other: w.__setitem__(4, 0.5),
    lambda w, other: w.data.__setitem__((slice(2, 6), 1), constant(4)),
    lambda w, other: w.__setitem__([0, 6], constant(2, WIDTH)),
    lambda w, other: w.__setitem__(w < -0.5, 0.1),
    lambda w, other: w.__setitem__(slice(None), other),
    lambda w, other: w[5].zero_(),
    lambda w, other: w[1:5].data[:, 2:].mul_(2),
    lambda w, other: w.T[1].add_(1),
    lambda w, other: w.view(-1)[3:9].neg_(),
    lambda w, other: w.renorm_(2, 0, 1.0),
    lambda w, other: w.index_add_(0, torch.tensor([2, 2]), constant(2, WIDTH)),
    lambda w, other: torch.add(other, 1, out=w.data),
    lambda w, other: nn.init.xavier_uniform_(w),
    lambda w, other: nn.init.normal_(w, std=0.5),
    lambda w, other: nn.init.trunc_normal_(w),
    lambda w, other: nn.init.constant_(w, 0.3),
    lambda w, other: setattr(w, "data", w.data * 0.5 + 0.2),
    lambda w, other: setattr(w, "data", constant(ROWS, WIDTH)),
]
# Made between backward and the step.
EDITS = [
    lambda grad: None,
    lambda grad: None,
    lambda grad: grad.mul_(0.5),
    lambda grad: grad.clamp_(-0.01, 0.02),
    lambda grad: grad.__setitem__(slice(3), 0),
    lambda grad: grad.data.mul_(constant(ROWS, 1)),
    lambda grad: grad.div_(grad.abs().max() + 1),
    lambda grad: grad[2].fill_(1),
]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Model(L.LightningModule):
    """Each step is one example."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.other = nn.Embedding(ROWS, WIDTH), nn.Embedding(ROWS, WIDTH)
        self.automatic_optimization, self.seen = False, {}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def loss(self, seed, rank):
        # In one example of three, the ranks do different things.
        draw = random.Random(f"{seed} {rank if seed % 3 == 0 else ''}")
        loss = self.table(ids(rank) % ROWS).sum() if draw.random() < 0.5 else self.other(ids(rank) % ROWS).sum()
        for term in range(draw.randint(1, 2)):
            x = self.table.weight
            for step in draw.sample(MAPS, draw.randint(0, 2)):
                x = step(x, self.other.weight, rank)
            value = draw.choice(READS)(x, rank)
            self.seen[f"example {seed}, term {term}, rank {rank}"] = value.detach().clone()
            loss = loss + (value * constant(*value.shape)).sum().tanh() * (rank + 1)
        return loss / 10

    def example(self, seed, own_ranks, backward, optimizer):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        with torch.no_grad():
            draw.choice(WRITES)(self.table.weight, self.other.weight)
        backward(sum(self.loss(seed, rank) for rank in own_ranks) / len(own_ranks))
        if self.table.weight.grad is not None:
            draw.choice(EDITS)(self.table.weight.grad)
            self.seen[f"example {seed}, gradient"] = self.table.weight.grad[:].clone()
        optimizer.step()
        optimizer.zero_grad()
        self.seen[f"example {seed}, weight"] = weights(self)["table.weight"]

    def training_step(self, batch, index):
        try:
            self.example(index, [self.global_rank], self.manual_backward, self.optimizers())
        except Exception as error:
            raise AssertionError(f"Example {index}: {error!r}") from error


@pytest.mark.parametrize(("world", "kind"), [(1, "auto"), *((2, kind) for kind in KINDS)])
def test_random_operations_give_a_plain_parameters_values_and_gradients(world, kind):
    def train():
        model = Model()
        make_trainer(world, strategy={"sharding": kind}).fit(model, Loader([torch.zeros(1)] * EXAMPLES))
        return model.seen

    reference = Model()
    optimizer = reference.configure_optimizers()
    for seed in range(EXAMPLES):
        reference.example(seed, range(world), torch.Tensor.backward, optimizer)
    for seen in ranks.run(train, world=world):
        assert len(seen) > 2 * EXAMPLES
        for name, value in seen.items():
            torch.testing.assert_close(value, reference.seen[name], msg=lambda text, name=name: f"{name}: {text}")
