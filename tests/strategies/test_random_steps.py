"""Random training steps give plain PyTorch's weights, on one rank and on two.

A step is a generator that yields what involves all ranks. The Trainer's model acts on that as it comes. The reference
runs every rank's step in turn on one plain model. RANDOM_STEPS sets how many examples are tried.
"""

import os
import random
from contextlib import nullcontext

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import ranks
from tests.support.toy import KINDS, assert_same, make_trainer, this_rank, weights

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

ROWS, WIDTH, SIZE, STEPS, AT_ONCE = 9, 4, 3, 4, 20
EXAMPLES = int(os.environ.get("RANDOM_STEPS", 40))
TABLES = ["users", "items", "tags", "left", "right", "first", "second"]
OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    # Its rate decays with each step in which a table has a gradient, so a gradient of zeros shows too.
    lambda parameters: torch.optim.Adagrad(parameters, lr=0.1, lr_decay=0.5, eps=0.1),
]


def jagged(batch):
    return KeyedJaggedTensor(["x", "y"], batch["ids"], lengths=batch["lengths"])


def overwritten(model, batch):
    rows = model.items(model.scratch.copy_(batch["item"]))
    batch["afterwards"].append(lambda: model.scratch.fill_(0))
    return rows


def masked_by_numpy(model, batch):
    ids = batch["spare"]
    ids.numpy()[0] = 1
    return model.users(ids)


def added_in_place(model, batch):
    with torch.no_grad():
        rows = model.users(batch["pairs"])
    rows += model.items(batch["pairs"])
    return rows.sum(1)


def after_a_statistic(model, batch):
    with torch.inference_mode():
        scale = model.users(batch["user"]).norm().item()
    return model.items(batch["item"]) * scale


def folded(model, batch):
    ids = batch["wild"]
    return model.items(ids if ids.max() < ROWS else ids % ROWS)


TERMS = [
    lambda model, batch: model.users(batch["user"]),
    lambda model, batch: model.items(batch["item"]).mul_(2),
    lambda model, batch: model.items(batch["pairs"][:, 1]),
    lambda model, batch: model.users(batch["user"].flip(0)),
    lambda model, batch: model.tags(batch["pairs"]),
    lambda model, batch: model.tags(batch["pairs"], per_sample_weights=batch["weights"]),
    lambda model, batch: model.tags(batch["pairs"], per_sample_weights=batch["weights"] * model.gain),
    lambda model, batch: model.bags(batch["jagged"]).values()[:, :WIDTH],
    lambda model, batch: model.bags(jagged(batch)).to_dict()["y"],
    lambda model, batch: model.sequences(batch["jagged"])["x"].values().sum(0).expand(SIZE, WIDTH),
    lambda model, batch: sum(part.values().sum(0) for part in model.sequences(batch["jagged"]).values()).expand(
        SIZE, -1
    ),
    lambda model, batch: model.side(batch["weights"]),
    lambda model, batch: model.users(batch["user"]) + model.offset.view(SIZE, WIDTH),
    lambda model, batch: checkpoint(
        lambda: model.users(batch["user"]) * model.items(batch["item"]), use_reentrant=False
    ),
    masked_by_numpy,
    added_in_place,
    after_a_statistic,
    folded,
]


class Model(L.LightningModule):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.seed, draw = seed, random.Random(seed)
        self.automatic_optimization, self.accumulate = draw.random() < 0.4, draw.choice([1, 1, 2])
        self.optimizer, self.clip = draw.choice(OPTIMIZERS), draw.choice([None, 0.3])
        self.sharding = {name: draw.choice(KINDS) for name in TABLES} if draw.random() < 0.7 else draw.choice(KINDS)
        self.usual = [overwritten, *TERMS] if draw.random() < 0.3 else TERMS
        self.usual = draw.sample(self.usual, 5)
        self.users, self.items = (
            nn.Embedding(ROWS, WIDTH),
            nn.Embedding(ROWS, WIDTH, padding_idx=draw.choice([None, 2])),
        )
        self.tags, self.side = nn.EmbeddingBag(ROWS, WIDTH, mode="sum"), nn.Linear(2, WIDTH)
        self.gain, self.offset = nn.Parameter(torch.ones(2)), nn.Parameter(torch.zeros(SIZE * WIDTH))
        named = {"left": "x", "right": "y"}, {"first": "x", "second": "y"}
        pooled, unpooled = ([(ROWS, WIDTH, name, feature) for name, feature in part.items()] for part in named)
        self.bags = EmbeddingBagCollection([EmbeddingBagConfig(*c[:3], feature_names=[c[3]]) for c in pooled])
        self.sequences = EmbeddingCollection([EmbeddingConfig(*c[:3], feature_names=[c[3]]) for c in unpooled])
        self.scratch = None

    def configure_optimizers(self):
        return self.optimizer(self.parameters())

    def losses(self, batch, rank, step, count):
        """Most steps make the usual lookups, so that those are prefetched. The others differ by step and by rank."""
        draw = random.Random(
            f"{self.seed} {step} {rank if random.Random(f'{self.seed} {step}').random() < 0.5 else ''}"
        )
        terms = list(self.usual)
        if step and draw.random() < 0.6:
            terms = draw.sample(terms, draw.randint(1, 5)) + draw.sample(TERMS, draw.randint(0, 2))
        self.scratch = torch.empty(SIZE, dtype=torch.int64)
        values = [term(self, batch) for term in terms]
        targets = batch["weights"][:, :1]
        chosen = [draw.sample(values, draw.choice([len(values), draw.randint(1, len(values))])) for _ in range(count)]
        return [(sum(some).tanh() - targets).square().mean() for some in chosen]

    def script(self, batch, rank, step):
        batch = {**batch, "afterwards": []}
        if self.automatic_optimization:
            yield "backward", self.losses(batch, rank, step, 1)[0], {}
        else:
            draw = random.Random(f"{self.seed} {step} script")
            losses = self.losses(batch, rank, step, draw.randint(1, 3))
            for index, loss in enumerate(losses):
                is_last = index == len(losses) - 1
                sync = is_last or draw.random() < 0.7
                yield "backward", loss, {"retain_graph": not is_last, "sync": sync}
                # DDP itself fails on a gradient that is dropped before it has been averaged.
                if not is_last and sync and draw.random() < 0.3:
                    yield ("zero",)
        for overwrite in batch["afterwards"]:
            overwrite()
        if not self.automatic_optimization and (step + 1) % self.accumulate == 0:
            yield from [("clip",), ("step",), ("zero",)]

    def act(self, optimizer, action):
        if action == "clip" and self.clip:
            nn.utils.clip_grad_norm_(self.parameters(), self.clip)
        elif action == "step":
            optimizer.step()
        elif action == "zero":
            optimizer.zero_grad()

    def training_step(self, batch, step):
        self.actions = self.script(batch, self.global_rank, step)
        for action, *arguments in self.actions:
            if self.automatic_optimization:
                return arguments[0]
            if action == "backward":
                loss, options = arguments
                with nullcontext() if options["sync"] else self.trainer.strategy.block_backward_sync():
                    self.manual_backward(loss, retain_graph=options["retain_graph"])
            self.act(self.optimizers(), action)

    def on_after_backward(self):
        if self.automatic_optimization:
            list(self.actions)


def make_batch(seed, rank, step):
    draw = {"generator": torch.Generator().manual_seed(1000 * seed + 10 * step + rank)}
    lengths = torch.randint(3, (2 * SIZE,), **draw)
    shapes = {"user": (SIZE,), "item": (SIZE,), "spare": (SIZE,), "pairs": (SIZE, 2), "ids": (int(lengths.sum()),)}
    batch = {name: torch.randint(ROWS, shape, **draw) for name, shape in shapes.items()}
    batch |= {"wild": torch.randint(ROWS + step, (SIZE,), **draw), "weights": torch.rand(SIZE, 2, **draw)}
    batch["lengths"] = lengths
    return batch | {"jagged": jagged(batch)}


class Refilling:
    """Gives one dict, and wherever the sizes allow the same tensors, for every batch."""

    def __init__(self, seed, rank):
        self.seed, self.rank = seed, rank

    def __len__(self):
        return STEPS

    def __iter__(self):
        batch = make_batch(self.seed, self.rank, 0)
        for step in range(STEPS):
            for name, value in make_batch(self.seed, self.rank, step).items():
                batch[name] = value if name in ("ids", "lengths", "jagged") else batch[name].copy_(value)
            yield batch


def in_plain_pytorch(seed, world):
    model = Model(seed)
    optimizer, automatic = model.configure_optimizers(), model.automatic_optimization
    for step in range(STEPS):
        scripts = [model.script(make_batch(seed, rank, step), rank, step) for rank in range(world)]
        for actions in zip(*scripts, strict=True):
            if actions[0][0] == "backward":
                loss = sum(loss for _, loss, _ in actions) / world / (model.accumulate if automatic else 1)
                loss.backward(retain_graph=actions[0][2].get("retain_graph"))
            model.act(optimizer, actions[0][0])
        for action in ("clip", "step", "zero") if automatic and (step + 1) % model.accumulate == 0 else ():
            model.act(optimizer, action)
    return weights(model)


def check(seeds, world):
    for seed in seeds:
        model = Model(seed)
        options = {"accumulate_grad_batches": model.accumulate, "gradient_clip_val": model.clip}
        strategy = {"sharding": model.sharding, "find_unused_parameters": True}
        try:
            trainer = make_trainer(world, strategy=strategy, **options if model.automatic_optimization else {})
            trainer.fit(model, Refilling(seed, this_rank()))
            assert_same(weights(model), in_plain_pytorch(seed, world))
        except Exception as error:
            raise AssertionError(f"Seed {seed}: {error}") from error


@pytest.mark.parametrize("first", range(0, EXAMPLES, AT_ONCE))
@pytest.mark.parametrize("world", [1, 2])
def test_random_steps_give_plain_pytorchs_weights(world, first):
    ranks.run(check, range(first, first + AT_ONCE), world, world=world)
