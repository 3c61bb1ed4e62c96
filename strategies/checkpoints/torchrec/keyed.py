"""TorchRec's wrappers keep state by name, and would load only into tensors that exist already and are whole."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rec.optim import wrappers
from lightning_rec.optim.split import layers_of, reconnect_wrappers
from lightning_rec.strategies.checkpoints import optimizers
from lightning_rec.strategies.planner.sharded_model import ShardedModel
from lightning_rec.strategies.tables.table import ShardedTable

State = dict[str, Any]
"""Of one parameter."""


def parameters_of(wrapper: Any) -> Mapping[str, Tensor]:
    """By their keys in its state dict."""
    parameters: Mapping[str, Tensor] = wrapper.params
    return parameters


def warmups_in(optimizer: Optimizer) -> list[Optimizer]:
    return list(filter(wrappers.is_warmup, layers_of([optimizer])))


def record(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    """What the state dict of an optimizer that is or joins wrappers leaves out."""
    kept: dict[str, Any] = {}
    if warmups := warmups_in(optimizer):
        kept["warmups"] = list(map(wrappers.warmup_state, warmups))
    if wrappers.is_wrapper(optimizer):
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        kept["names"] = {key: names[id(p)] for key, p in parameters_of(optimizer).items() if id(p) in names}
        kept["groups"] = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    return kept


def shard_state_dict(wrapper: Optimizer, tables: Sequence[ShardedTable]) -> None:
    """As `optimizers.shard_state_dict`, for a class that takes no hooks."""
    sharded = {id(table.parameter): table for table in tables if not table.replicated}
    own = {key: sharded[id(p)] for key, p in parameters_of(wrapper).items() if id(p) in sharded}

    def changed(saved: Mapping[str, Any], change: Any) -> dict[str, Any]:
        state = {key: change(own[key], entry) if key in own else entry for key, entry in saved["state"].items()}
        return {**saved, "state": state}

    vars(wrapper).update(
        state_dict=lambda: changed(type(wrapper).state_dict(wrapper), optimizers.described),
        load_state_dict=lambda saved: type(wrapper).load_state_dict(wrapper, changed(saved, optimizers.own_blocks)),
    )


def load(wrapper: Optimizer, saved: Mapping[str, Any], kept: Mapping[str, Any], sharded: ShardedModel) -> None:
    """``kept`` is from `record`, if this strategy saved the checkpoint."""
    parameters, state = parameters_of(wrapper), dict(saved["state"])
    counts = [state.pop(key) for key, entry in saved["state"].items() if set(entry) == {"warmup"}]
    if unknown := [key for key in state if key not in parameters]:
        raise ValueError(f"it has state for {unknown[0]!r}, which {type(wrapper).__name__} has no parameter of")
    groups = kept.get("groups", saved.get("param_groups", wrapper.param_groups))
    if len(groups) != len(wrapper.param_groups):
        raise ValueError(f"it had {len(groups)} parameter groups, and now has {len(wrapper.param_groups)}")
    for group, options in zip(wrapper.param_groups, groups, strict=True):
        group.update({name: value for name, value in options.items() if name != "params"})
    load_by_parameter(wrapper, {id(parameters[key]): entry for key, entry in state.items()}, sharded)
    load_warmups(wrapper, kept.get("warmups", counts))


def load_by_parameter(optimizer: Optimizer, state: Mapping[int, State], sharded: ShardedModel) -> None:
    """``state`` is by each parameter's identity. The groups keep their options, and other parameters their state."""
    fused = {id(table.parameter) for table in sharded.fused}
    for holder in wrappers.unwrapped(optimizer):
        groups = [{**group, "params": list(map(id, group["params"]))} for group in holder.param_groups]
        entries = {id(p): entry for p, entry in holder.state.items() if id(p) not in fused}
        entries |= {key: state[key] for group in groups for key in group["params"] if key in state}
        names = [list(map(str, group["params"])) for group in groups]
        optimizers.load_state(holder, {"state": entries, "param_groups": groups}, None, names, sharded)
    reconnect_wrappers([optimizer])


def load_warmups(optimizer: Optimizer, counts: Sequence[State]) -> None:
    for warmup, count in zip(warmups_in(optimizer), counts, strict=False):
        wrappers.set_warmup_state(warmup, count)
