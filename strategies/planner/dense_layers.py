"""Gives DDP all of a model but its fused tables."""

from collections.abc import Container, Iterable

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from lightning_rec._compat import lightning as _lightning
from lightning_rec.strategies.planner.sharded_model import ShardedModel
from lightning_rec.strategies.weights.held import HeldTensor, make_whole


def gather_copies(tensors: Iterable[Tensor], fused: Container[int] = ()) -> None:
    """A dense layer's parameter or a buffer may have been computed from a sharded table. DDP needs it whole."""
    for tensor in tensors:
        if isinstance(tensor, HeldTensor) and id(tensor) not in fused and tensor.held.owner is None:
            make_whole(tensor, "DistributedDataParallel")


def replicate_dense_layers(strategy: DDPStrategy, sharded: ShardedModel, fitting: bool) -> None:
    module, fused = strategy.lightning_module, {id(table.parameter) for table in sharded.fused}
    assert module is not None
    gather_copies(module.parameters(), fused)
    gather_copies(module.buffers())
    ignored = [name for name, p in module.named_parameters(remove_duplicate=False) if id(p) in fused]
    users = getattr(module, "_ddp_params_and_buffers_to_ignore", [])
    vars(module)["_ddp_params_and_buffers_to_ignore"] = [*users, *ignored]
    try:
        if not fitting or not any(p.requires_grad and id(p) not in fused for p in module.parameters()):
            _lightning.broadcast_dense_state(module)
            return
        if _lightning.finds_unused_parameters(strategy):
            # DDP notices a backward pass only by a parameter of its own, and one rank's loss may reach tables alone.
            anchor = sharded.dispatcher.backlog.anchor = nn.Parameter(torch.zeros(1, device=strategy.root_device))
            module.register_parameter("_rec_anchor", anchor)
        strategy.configure_ddp()
        _lightning.average_dense_layers(strategy, lambda parameter: id(parameter) not in fused)
    finally:
        module._parameters.pop("_rec_anchor", None)
        vars(module)["_ddp_params_and_buffers_to_ignore"] = users
