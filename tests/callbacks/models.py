"""Models and tools that the callbacks' tests share."""

import lightning as L
import torch
from torch import nn

from tests.support.toy import Loader, Toy, make_batch


class Plain(L.LightningModule):
    """Torch's own tables, and a step that calls submodules and logs, but has no ``forward``."""

    def __init__(self, optimizer=None, dropout=0.0, rows=50, **table_options):
        super().__init__()
        torch.manual_seed(0)
        self.optimizer = optimizer or (lambda model: torch.optim.Adagrad(model.parameters(), lr=0.05, eps=1e-3))
        self.user = nn.Embedding(rows, 4, padding_idx=0, **table_options)
        self.item = nn.Embedding(rows, 4, **table_options)
        self.history = nn.EmbeddingBag(rows, 4, mode="mean", padding_idx=1, **table_options)
        self.mlp = nn.Sequential(nn.Linear(12, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))

    def embed(self, batch):
        ids = batch["ids"]
        parts = [self.user(ids[:, 0]), self.item(ids[:, 1]), self.history(batch["history"], batch["offsets"])]
        return torch.cat(parts, dim=1)

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self.mlp(self.embed(batch)).squeeze(1), batch["labels"])
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(batch["labels"]))
        return loss

    def configure_optimizers(self):
        return self.optimizer(self)


def _sizes(steps):
    return enumerate([6] * (steps - 1) + [4])


def plain_batches(rank, steps=8):
    """Bags of varying length, and a short last batch."""
    batches = []
    for step, size in _sizes(steps):
        generator = torch.Generator().manual_seed(1000 * rank + step)
        lengths = torch.randint(1, 5, (size,), generator=generator)
        batches.append(
            {
                "ids": torch.randint(50, (size, 2), generator=generator),
                "history": torch.randint(50, (int(lengths.sum()),), generator=generator),
                "offsets": lengths.cumsum(0) - lengths,
                "labels": torch.randn(size, generator=generator),
            }
        )
    return Loader(batches)


def toy_batches(rank, steps=8):
    return Loader(make_batch(1000 * rank + step, size) for step, size in _sizes(steps))


MODELS = {"collections": (Toy, toy_batches), "plain": (Plain, plain_batches)}


def scheduled(make_optimizer, steps=30):
    """Under a schedule that changes the rate at every step, and the momentum where there is one."""

    def configure(model):
        optimizer = make_optimizer(model)
        cycles = "betas" in optimizer.defaults or bool(optimizer.defaults.get("momentum"))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=steps + 1, cycle_momentum=cycles)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return configure


def over_all(optimizer_type, **options):
    return lambda model: optimizer_type(model.parameters(), **options)


class Counting:
    """A backend that keeps its graphs, counts their runs, and leaves them as they are."""

    def __init__(self):
        self.graphs, self.runs = [], 0

    def __call__(self, graph, example_inputs):
        self.graphs.append(graph)

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run

    def calls(self, name):
        return any(name in str(node.target) for graph in self.graphs for node in graph.graph.nodes)
