"""A small recommender with every kind of lookup, its batches, and its training in plain float64 PyTorch."""

import copy
import os
from dataclasses import dataclass
from functools import partial
from itertools import islice

import lightning as L
import torch
import torch.distributed as dist
from torch import nn

import lightning_rec  # noqa: F401
from lightning_rec._common.sharded import SpreadTensor
from lightning_rec.strategies import RecShardedStrategy

# isort: split
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)

KINDS = ["table_wise", "row_wise", "column_wise", "table_row_wise", "data_parallel"]
MIXED = {
    "shared": "row_wise",
    "mean": "column_wise",
    "again": "data_parallel",
    "weighted": "table_wise",
    "history": "table_row_wise",
}
ROWS = {"a": 40, "b": 40, "c": 41, "w": 23, "s": 37, "t": 37, "u": 9}
"""Of the table that each feature reads."""


class Toy(L.LightningModule):
    """Sum, mean and weighted pooling, sequences, features that share a table, and one that reads two tables."""

    def __init__(self, optimizer=None, width=8, device=None, seed=0, **config):
        super().__init__()
        torch.manual_seed(seed)
        self.optimizer = optimizer or (lambda model: torch.optim.Adagrad(model.parameters(), lr=0.05, eps=1e-3))
        self.dense = nn.Sequential(nn.Linear(9 * width, 8), nn.Tanh(), nn.Linear(8, 1))
        bag, sequence = partial(EmbeddingBagConfig, **config), partial(EmbeddingConfig, **config)
        self.bags = EmbeddingBagCollection(
            [
                bag(40, width, "shared", feature_names=["a", "b"]),
                bag(41, 2 * width, "mean", feature_names=["c"], pooling=PoolingType.MEAN),
                bag(40, width, "again", feature_names=["a"]),
            ],
            device=device,
        )
        self.weighted = EmbeddingBagCollection(
            [bag(23, width, "weighted", feature_names=["w"])], is_weighted=True, device=device
        )
        self.sequences = EmbeddingCollection(
            [sequence(37, width, "history", feature_names=["s", "t"]), sequence(9, width, "tiny", feature_names=["u"])],
            device=device,
        )

    def forward(self, features):
        parts = [self.bags(features).values(), self.weighted(features).values()]
        for jagged in self.sequences(features).values():
            lengths, values = jagged.lengths(), jagged.values()
            sample = torch.arange(len(lengths), device=values.device).repeat_interleave(lengths)
            # Weighted by position, so that rows in the wrong order show.
            position = torch.arange(len(values), device=values.device) - jagged.offsets()[sample]
            parts.append(
                values.new_zeros(len(lengths), values.shape[1]).index_add(0, sample, values / (position + 1)[:, None])
            )
        return self.dense(torch.cat(parts, dim=1)).squeeze(1)

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch.features), batch.labels)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.optimizer(self)


WIDTHS = dict(zip(ROWS, [4, 4, 12, 3, 8, 8, 5], strict=True))
USES = {
    "in order": lambda pooled: torch.cat(list(pooled.to_dict().values()), dim=1),
    "reversed": lambda pooled: torch.cat(list(pooled.to_dict().values())[::-1], dim=1),
    "twice": lambda pooled: torch.cat(list(pooled.to_dict().values()), dim=1) * pooled.values(),
    "changed in place": lambda pooled: pooled.values().mul_(2),
}


class Wide(Toy):
    """Many weighted tables of several widths, whose embeddings end up as a strip of a wider matrix."""

    def __init__(self, use="in order", keys=tuple(ROWS)):
        super().__init__()
        del self.weighted, self.sequences
        configs = [EmbeddingBagConfig(ROWS[key], WIDTHS[key], key) for key in keys]
        self.use, self.bags = use, EmbeddingBagCollection(configs, is_weighted=True)
        self.dense = nn.Sequential(nn.Linear(1 + sum(map(WIDTHS.get, keys)), 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, features):
        embeddings = USES[self.use](self.bags(features))
        return self.dense(torch.cat([torch.ones_like(embeddings[:, :1]), embeddings], dim=1)).squeeze(1)


@dataclass
class Batch:
    labels: torch.Tensor
    features: KeyedJaggedTensor

    def to(self, device, **options):
        return Batch(self.labels.to(device), self.features.to(device))


def make_batch(seed, size=6, longest=3):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(0, longest + 1, (len(ROWS), size), generator=generator)
    ids = torch.cat(
        [
            torch.randint(0, rows, (int(n.sum()),), generator=generator)
            for rows, n in zip(ROWS.values(), lengths, strict=True)
        ]
    )
    features = KeyedJaggedTensor(list(ROWS), ids, torch.rand(len(ids), generator=generator), lengths.flatten())
    return Batch(torch.randn(size, generator=generator), features)


class Loader:
    """Ready-made batches. Lightning would take a plain list of them for a list of loaders."""

    def __init__(self, batches):
        self.batches = list(batches)

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def make_batches(rank, steps=10, **options):
    return Loader(make_batch(1000 * rank + step, **options) for step in range(steps))


def join(batches):
    """The global batch."""
    parts = [batch.features[key] for key in ROWS for batch in batches]
    ids, weights, lengths = (
        torch.cat([getattr(p, name)() for p in parts]) for name in ("values", "weights", "lengths")
    )
    return Batch(torch.cat([batch.labels for batch in batches]), KeyedJaggedTensor(list(ROWS), ids, weights, lengths))


def this_rank(per_node=1):
    return int(os.environ.get("NODE_RANK", 0)) * per_node + int(os.environ.get("LOCAL_RANK", 0))


def make_trainer(world=1, nodes=1, strategy=None, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    strategy = RecShardedStrategy(**strategy or {}) if not isinstance(strategy, str) else strategy
    defaults = {"accelerator": "cpu", "devices": world // nodes, "num_nodes": nodes, "max_epochs": 1, **quiet}
    return L.Trainer(strategy=strategy, **{**defaults, **options})


def whole(tensor):
    """A state dict's tensor with all of its shards. Collective."""
    if not isinstance(tensor, SpreadTensor):
        return tensor.detach().cpu().clone()
    result = torch.zeros(tensor.shape, device="cuda" if dist.get_backend() == "nccl" else "cpu")
    result[tensor.shard.slices] = tensor.local
    dist.all_reduce(result)
    return result.to("cpu", tensor.dtype)


def weights(model):
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def fit(make_model, world=1, nodes=1, batches=make_batches, **options):
    """Train on this rank's batches, and return all the weights."""
    model = make_model()
    make_trainer(world, nodes, **options).fit(model, batches(this_rank(world // nodes)))
    return weights(model)


def assert_same(actual, expected, tolerance=1e-5):
    assert list(actual) == list(expected)
    for name in expected:
        ours, theirs = actual[name], expected[name]
        assert ours.shape == theirs.shape, f"{name} has shape {tuple(ours.shape)}, not {tuple(theirs.shape)}"
        # A float64 reference stands for any type.
        assert theirs.dtype in (ours.dtype, torch.float64), f"{name} is {ours.dtype}, not {theirs.dtype}"
        error = (ours.double() - theirs.double()).abs().max() if ours.numel() else 0
        assert error <= tolerance, f"{name} is off by {error:.2e}"


class Reference:
    """A model in float64, with its collections computed bag by bag, and ordinary dense gradients.

    Under ``lazy``, True or some tables' names, rows that no lookup touched get back their values and their state.
    """

    def __init__(self, model):
        self.model = copy.deepcopy(model).double()
        self.touched = {}
        for module in self.model.modules():
            if isinstance(module, EmbeddingBagCollection):
                module.forward = partial(self._pooled, module)
            elif isinstance(module, EmbeddingCollection):
                module.forward = partial(self._sequences, module)
        configured = self.model.configure_optimizers()
        optimizers, schedulers = configured if isinstance(configured, tuple) else ([configured], [])
        self.optimizers, self.optimizer = optimizers, optimizers[0]
        self.schedulers = [s["scheduler"] if isinstance(s, dict) else s for s in schedulers]

    def _rows(self, weight, ids):
        if torch.is_grad_enabled():
            self.touched.setdefault(weight, set()).update(ids.tolist())
        return weight[ids]

    def _pooled(self, collection, features):
        outputs = []
        for config in collection.embedding_bag_configs():
            for name in config.feature_names:
                jagged = features[name]
                rows = self._rows(collection.embedding_bags[config.name].weight, jagged.values())
                rows = rows * jagged.weights()[:, None] if collection.is_weighted() else rows
                mean = config.pooling == PoolingType.MEAN
                bags = rows.split(jagged.lengths().tolist())
                outputs.append(torch.stack([bag.sum(0) / (max(len(bag), 1) if mean else 1) for bag in bags]))
        return KeyedTensor.from_tensor_list([str(index) for index in range(len(outputs))], outputs)

    def _sequences(self, collection, features):
        return {
            name: JaggedTensor(
                self._rows(collection.embeddings[config.name].weight, features[name].values()),
                lengths=features[name].lengths(),
            )
            for config in collection.embedding_configs()
            for name in config.feature_names
        }

    def backward(self, batch, scale=1.0):
        loss = self.model.loss(Batch(batch.labels.double(), batch.features))
        (scale * loss).backward()
        return loss.detach()

    def step(self, lazy=False):
        for optimizer in self.optimizers:
            self._step(optimizer, lazy)

    def _step(self, optimizer, lazy):
        kept, names = [], {weight: name.split(".")[-2:][0] for name, weight in self.model.named_parameters()}
        for group in optimizer.param_groups:
            for weight in group["params"]:
                is_lazy = lazy if isinstance(lazy, bool) else names[weight] in lazy
                if is_lazy and weight in self.touched and weight.grad is not None:
                    rest = torch.tensor(sorted(set(range(len(weight))) - self.touched[weight]), dtype=torch.int64)
                    state = {k: v[rest] for k, v in optimizer.state[weight].items() if torch.is_tensor(v) and v.dim()}
                    kept.append((weight, rest, weight.detach()[rest], state, group))
        optimizer.step()
        for weight, rest, values, state, group in kept:
            weight.detach()[rest] = values
            for name, tensor in optimizer.state[weight].items():
                if torch.is_tensor(tensor) and tensor.dim():
                    tensor[rest] = state.get(name, group.get("initial_accumulator_value", 0.0))

    def zero_grad(self):
        self.model.zero_grad()
        self.touched.clear()

    def train(self, batches, accumulate=1, before_step=None, lazy=False):
        batches = iter(batches)
        while chunk := list(islice(batches, accumulate)):
            self.zero_grad()
            for batch in chunk:
                self.backward(batch, 1 / accumulate)
            if before_step is None or before_step(self.model) is not False:
                self.step(lazy=lazy)
            for scheduler in self.schedulers:
                scheduler.step()
        return self.weights()

    def weights(self):
        return weights(self.model)


def global_batches(world, batches=make_batches):
    return [join(step) for step in zip(*(batches(rank) for rank in range(world)), strict=False)]
