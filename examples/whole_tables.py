"""Three models that use ``table.weight`` itself, written for plain Lightning and trained with their tables sharded.

python examples/whole_tables.py
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_rec  # noqa: F401

Batch = list[Tensor]


class Model(L.LightningModule):
    def make_batch(self, size: int) -> Batch:
        raise NotImplementedError

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3, eps=1e-6)


class SASRec(Model):
    """Next-item prediction, with the item table tied to a full softmax."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.items, self.positions = nn.Embedding(rows, width, padding_idx=0), nn.Embedding(50, width)
        self.encoder = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, "gelu", batch_first=True)
        self.output = nn.Linear(width, rows, bias=False)
        self.output.weight = self.items.weight
        nn.init.normal_(self.items.weight[1:], std=0.1)

    def make_batch(self, size: int) -> Batch:
        return [torch.randint(self.items.num_embeddings, shape) for shape in ((size, 20), (size,))]

    def training_step(self, batch: Batch) -> Tensor:
        history, target = batch
        length = history.shape[1]
        causal = nn.Transformer.generate_square_subsequent_mask(length, self.device)
        hidden = self.encoder(self.items(history) + self.positions.weight[:length], causal)
        return F.cross_entropy(self.output(hidden[:, -1]), target)


class LightGCN(Model):
    """Two rounds of propagation over both whole tables, and a pairwise loss."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(rows, width), nn.Embedding(rows, width)
        edges = torch.randint(rows, (2, 5 * rows)) + torch.tensor([[0], [rows]])
        edges = torch.cat([edges, edges.flip(0)], dim=1)
        weights = edges[0].bincount(minlength=2 * rows).float().rsqrt()[edges].prod(0)
        self.graph = torch.sparse_coo_tensor(edges, weights, (2 * rows, 2 * rows), check_invariants=True).coalesce()

    def on_fit_start(self) -> None:
        self.graph = self.graph.to(self.device)

    def make_batch(self, size: int) -> Batch:
        return list(torch.randint(self.items.num_embeddings, (3, size)))

    def training_step(self, batch: Batch) -> Tensor:
        user, liked, other = batch
        layers = [torch.cat([self.users.weight, self.items.weight])]
        for _ in range(2):
            layers.append(torch.sparse.mm(self.graph, layers[-1]))
        users, items = torch.stack(layers).mean(0).split(self.users.num_embeddings)
        loss = F.softplus((users[user] * (items[other] - items[liked])).sum(1)).mean()
        return loss + 1e-3 * (self.users(user).square().mean() + self.items(liked).square().mean())


class ClickModel(Model):
    """A table for each field and an MLP, with an L2 term over all parameters."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.fields = nn.ModuleList(nn.Embedding(rows, width) for _ in range(4))
        self.top = nn.Sequential(nn.Linear(4 * width, 64), nn.SiLU(), nn.Linear(64, 1))

    def make_batch(self, size: int) -> Batch:
        return [torch.randint(self.fields[0].num_embeddings, (size, 4)), torch.randint(2, (size, 1)).float()]

    def training_step(self, batch: Batch) -> Tensor:
        ids, clicked = batch
        logits = self.top(torch.cat([field(ids[:, index]) for index, field in enumerate(self.fields)], dim=1))
        penalty = sum(parameter.square().sum() for parameter in self.parameters())
        return F.binary_cross_entropy_with_logits(logits, clicked) + 1e-5 * penalty


MODELS = SASRec, LightGCN, ClickModel

if __name__ == "__main__":
    for make in MODELS:
        model = make(1000, 16)
        loader = DataLoader([model.make_batch(64) for _ in range(20)], batch_size=None)
        L.Trainer(strategy="rec_sharded", max_epochs=1, enable_checkpointing=False, logger=False).fit(model, loader)
