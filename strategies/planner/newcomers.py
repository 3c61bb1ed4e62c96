"""Keeps alike on all ranks a table's weight that the user puts in place during a fit, and that DDP so never saw."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rec._common import tables
from lightning_rec._common.ranks import Ranks
from lightning_rec._common.rendezvous import Rendezvous
from lightning_rec.strategies.tables.table import ShardedTable
from lightning_rec.strategies.weights.tensor import TableTensor


class Newcomers:
    """They are replicated, ordinary parameters until the next Trainer call shards them."""

    def __init__(self, model: nn.Module, fused: Sequence[ShardedTable], ranks: Ranks) -> None:
        self._model, self._fused, self._ranks = model, fused, ranks
        self._known = {id(parameter): parameter for parameter in model.parameters()}
        self._trained: list[int] = []
        self._weights: list[Tensor] = []

    def admit(self, optimizers: Sequence[Optimizer]) -> None:
        """Call before each training step. A new weight takes rank 0's values."""
        if self._ranks.size == 1:
            return
        for table in self._fused:
            table.follow_parameter()
        released = {id(table.parameter) for table in self._fused if table.is_released}
        trained = [id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
        if trained + list(released) == self._trained:
            return
        self._trained = trained + list(released)
        for _, path, module, _ in tables.find_tables(self._model):
            weight = module._parameters.get("weight")
            is_new = weight is not None and (id(weight) not in self._known or id(weight) in released)
            if is_new and weight is not None and not any(weight is other for other in self._weights):
                Rendezvous.of(self._ranks).meet(f"the new weight of '{path}'")
                if not isinstance(weight, TableTensor):
                    dist.broadcast(weight.detach(), 0, self._ranks.group)
                self._weights.append(weight)

    def average_gradients(self) -> None:
        """Call after each backward pass that DDP synchronizes."""
        if not self._weights:
            return
        everyones = Rendezvous.of(self._ranks).gather(
            "the gradients of new weights", lambda: [weight.grad is not None for weight in self._weights]
        )
        for weight, *has_gradient in zip(self._weights, *everyones, strict=True):
            if any(has_gradient):
                zeros = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)
                total = self._ranks.sum(zeros if weight.grad is None else zeros.add_(weight.grad))
                is_sparse = weight.grad is not None and weight.grad.is_sparse
                weight.grad = total.div_(self._ranks.size).to_sparse(1) if is_sparse else total.div_(self._ranks.size)
