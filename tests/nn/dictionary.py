"""Awkward ids, a model on tables of raw ids, and the same model on plain tables behind a Python dict."""

from collections import Counter

import lightning as L
import torch
from torch import nn

from lightning_rec.nn import DynamicEmbedding, DynamicEmbeddingBag
from tests.support.toy import Loader, this_rank

# Equal modulo powers of two, a prime, and Python's own modulus, and with equal halves.
_STRIDES = 1, 2**20, 2**32, 2**56, 1_000_003, 2**32 + 1
AWKWARD = torch.tensor(
    list(
        dict.fromkeys(
            [0, -1, -100, 2**63 - 1, -(2**63), *(n * (2**61 - 1) for n in range(-4, 5))]
            + [sign * n * stride for n in range(1, 40) for stride in _STRIDES for sign in (1, -1)]
        )
    )
)
WIDTH, SIZE = 8, 12


def batches(world=1, steps=range(8)):
    """Each step reaches further ids, and comes back to earlier ones."""
    made = []
    for step in steps:
        draw, rank = {"generator": torch.Generator().manual_seed(step)}, this_rank() * (world > 1)
        ids = AWKWARD[torch.randint(20 + 10 * step, (SIZE, 4), **draw)]
        made.append([part[rank::world].clone() for part in (ids[:, 0], ids[:, 1:], torch.rand(SIZE, **draw))])
    return Loader(made)


class Raw(L.LightningModule):
    """The table of users fills up, unless it is given more rows."""

    def __init__(self, optimizer, rows=(30, 200), device=None):
        super().__init__()
        torch.manual_seed(0)
        self.users = DynamicEmbedding(rows[0], WIDTH, device=device)
        self.tags = DynamicEmbeddingBag(rows[1], WIDTH, min_count=2, device=device)
        self.head, self.optimizer = nn.Linear(2 * WIDTH, 1), optimizer

    def forward(self, users, tags):
        return self.head(torch.cat([self.users(users), self.tags(tags)], dim=1)).squeeze(1)

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(*batch[:2]), batch[2])

    def validation_step(self, batch, batch_idx):
        self(batch[0] + 12345, batch[1])

    def configure_optimizers(self):
        return self.optimizer(self.parameters())

    @torch.no_grad()
    def outcome(self):
        return {"users": self.users(AWKWARD), "tags": self.tags(AWKWARD[:, None]), "head": self.head.weight.clone()}


class _BehindADict(nn.Module):
    def __init__(self, like):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.zeros(like.max_rows + 1, WIDTH), freeze=False, padding_idx=0)
        self.rows, self.counts, self.like = {}, Counter(), [like]

    def forward(self, ids):
        (like,), flat = self.like, ids.flatten().tolist()
        if self.training and torch.is_grad_enabled():
            self.counts.update(flat)
            for raw in sorted(set(flat) - self.rows.keys()):
                if self.counts[raw] >= like.min_count and len(self.rows) < like.max_rows:
                    self.rows[raw] = len(self.rows) + 1
                    first = DynamicEmbedding(1, WIDTH)
                    first.seed = like.seed
                    self.table.weight.data[self.rows[raw]] = first(torch.tensor(raw)).detach()
        rows = self.table(torch.tensor([self.rows.get(raw, 0) for raw in flat]).view(ids.shape))
        return rows.mean(1) if ids.dim() == 2 else rows


def behind_dicts(model):
    model.users, model.tags = _BehindADict(model.users), _BehindADict(model.tags)
    return model
