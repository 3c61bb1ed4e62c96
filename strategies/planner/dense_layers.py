"""Gives DDP all of a model but its fused tables."""

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lightning_rec._common.sharded import SpreadTensor
from lightning_rec._compat import lightning as _lightning
from lightning_rec.strategies.planner.sharded_model import ShardedModel


def replicate_dense_layers(strategy: DDPStrategy, sharded: ShardedModel, fitting: bool) -> None:
    module, fused = strategy.lightning_module, {id(table.parameter) for table in sharded.fused}
    assert module is not None
    # A copy of a sharded table, such as an average, is sharded too.
    apart = fused | {
        id(tensor) for tensor in (*module.parameters(), *module.buffers()) if isinstance(tensor, SpreadTensor)
    }
    tensors = *module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)
    users = getattr(module, "_ddp_params_and_buffers_to_ignore", [])
    vars(module)["_ddp_params_and_buffers_to_ignore"] = [*users, *(name for name, t in tensors if id(t) in apart)]
    try:
        if not fitting or not any(p.requires_grad and id(p) not in apart for p in module.parameters()):
            _lightning.broadcast_dense_state(module)
            return
        if _lightning.finds_unused_parameters(strategy):
            # DDP notices a backward pass only by a parameter of its own, and one rank's loss may reach tables alone.
            anchor = sharded.dispatcher.backlog.anchor = nn.Parameter(torch.zeros(1, device=strategy.root_device))
            module.register_parameter("_rec_anchor", anchor)
        strategy.configure_ddp()
        _lightning.average_dense_layers(strategy, lambda parameter: id(parameter) not in apart)
    finally:
        module._parameters.pop("_rec_anchor", None)
        vars(module)["_ddp_params_and_buffers_to_ignore"] = users
