"""Optimizer state on its way into a checkpoint and out of it, matched to parameters by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from lightning_rec._common.sharded import SpreadTensor
from lightning_rec.strategies.fused_optim.rules import STATE_NAMES, fused_step, state_width
from lightning_rec.strategies.fused_optim.updates import steps_taken, uses
from lightning_rec.strategies.planner.sharded_model import ShardedModel
from lightning_rec.strategies.tables.table import ShardedTable

Names = list[list[str]]
"""Of the parameters in each of an optimizer's groups."""


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameter_names(optimizer: Optimizer, model: nn.Module) -> Names:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [
        [names.get(id(p), f"(parameter {place} of group {number})") for place, p in enumerate(group["params"])]
        for number, group in enumerate(optimizer.param_groups)
    ]


def _is_per_row(state: Any) -> bool:
    return isinstance(state, Tensor) and len(state.shape) == 2


def shard_state_dict(optimizer: Optimizer, tables: Sequence[ShardedTable]) -> None:
    """Let the optimizer's state dict show its shards as the model's does, during the run and after it.

    torch.distributed.checkpoint takes a plain tensor for a replica, and would keep one rank's block for all.
    """
    sharded = {id(table.parameter): table for table in tables if not table.replicated}
    if not any(id(parameter) in sharded for parameter in _parameters(optimizer)):
        return
    blocks: list[tuple[Tensor, str, Tensor]] = []

    def take_blocks(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        blocks.clear()
        keys, state = [key for group in saved["param_groups"] for key in group["params"]], dict(saved["state"])
        for key, parameter in zip(keys, _parameters(optimizer), strict=False):
            if (table := sharded.get(id(parameter))) and key in state:
                state[key] = own_blocks(table, state[key])
                blocks.extend((parameter, name, block) for name, block in state[key].items() if _is_per_row(block))
        return {**saved, "state": state}

    def undo_casts(optimizer: Optimizer) -> None:
        # torch gives state its parameter's type, but that of a half-precision table is fp32.
        while blocks:
            parameter, name, block = blocks.pop()
            optimizer.state[parameter][name] = block.to(parameter.device)

    optimizer.register_state_dict_post_hook(lambda own, saved: describe_state(saved, own, tables), prepend=True)
    optimizer.register_load_state_dict_pre_hook(take_blocks)
    optimizer.register_load_state_dict_post_hook(undo_casts, prepend=True)


def own_blocks(table: ShardedTable, entry: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _block_of(table, value) if _is_per_row(value) else value for name, value in entry.items()}


def described(table: ShardedTable, entry: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: table.describe(value, name) if _is_per_row(value) and not isinstance(value, SpreadTensor) else value
        for name, value in entry.items()
    }


def _block_of(table: ShardedTable, state: Tensor) -> Tensor:
    if isinstance(state, SpreadTensor):
        return table.local_part(state)
    is_whole = state.shape[0] == table.rows and state.shape[1] in (1, table.width)
    return table.local_part(state).clone() if is_whole else state


def describe_state(saved: dict[str, Any], optimizer: Optimizer, tables: Sequence[ShardedTable]) -> dict[str, Any]:
    """An optimizer's state dict, with each shard's state marked as a part of its table's."""
    sharded = {id(table.parameter): table for table in tables if not table.replicated}
    if not sharded or "param_groups" not in saved:
        return saved
    state = dict(saved["state"])
    for index, parameter in enumerate(_parameters(optimizer)):
        if id(parameter) in sharded and index in state:
            state[index] = described(sharded[id(parameter)], state[index])
    return {**saved, "state": state}


def _match(saved: Mapping[str, Any], saved_names: Names | None, names: Names) -> list[list[int]]:
    """For each parameter of each group, its key in the saved state."""
    keys = [list(group["params"]) for group in saved["param_groups"]]
    if saved_names is None or [len(group) for group in saved_names] != [len(group) for group in keys]:
        # An ordinary checkpoint, or one whose groups a hook has changed, has only positions to go by.
        saved_names = [[""] * len(group) for group in keys]
    remedy = (
        "Give the optimizer the groups that it was saved with. With SplitOptimizer(non_fused_tables=...), "
        "that means replicating and excluding the same tables"
    )
    group_then = {name: number for number, group in enumerate(saved_names) for name in group}
    for number, group in enumerate(names):
        for name in group:
            if group_then.get(name, number) != number:
                raise ValueError(
                    f"'{name}' was in parameter group {group_then[name]}, and is now in group {number}. {remedy}"
                )
    then, now = [len(group) for group in keys], [len(group) for group in names]
    if then != now:
        raise ValueError(f"its groups held {then} parameters, and now hold {now}. {remedy}")
    matched = []
    for old_keys, old_names, new_names in zip(keys, saved_names, names, strict=True):
        key_of, present = dict(zip(old_names, old_keys, strict=True)), set(new_names)
        renamed = (key for key, name in zip(old_keys, old_names, strict=True) if name not in present)
        matched.append([key_of[name] if name in key_of else next(renamed) for name in new_names])
    return matched


@torch.no_grad()
def load_state(
    optimizer: Optimizer, saved: Mapping[str, Any], saved_names: Names | None, names: Names, sharded: ShardedModel
) -> None:
    """The fused tables' state is read in place. torch would copy it whole, and cast it."""
    if "param_groups" not in saved:
        # A KeyedOptimizer of the user's own, which matches by name itself. Its tables are never fused.
        optimizer.load_state_dict(tree_map_only(Tensor, Tensor.clone, dict(saved)))
        return
    keys = _match(saved, saved_names, names)
    groups = [{**group, "params": own} for group, own in zip(saved["param_groups"], keys, strict=True)]
    key_of = dict(zip(map(id, _parameters(optimizer)), (key for own in keys for key in own), strict=True))
    rest, fused = dict(saved["state"]), {}
    for part, group, table in uses([optimizer], sharded.fused):
        key = key_of[id(table.parameter)]
        saved_group = next(group for group in groups if key in group["params"])
        fused[table] = rest.pop(key, {}), optimizer.state.get(table.parameter, {})
        _require_fit(table, part, {**group, **saved_group}, fused[table][0])

    optimizer.load_state_dict({**saved, "state": tree_map_only(Tensor, Tensor.clone, rest), "param_groups": groups})

    assert sharded.updates is not None
    for part, group, table in uses([optimizer], sharded.fused):
        stored, present = fused[table]
        if not present and not steps_taken(stored):
            continue
        optimizer.state[table.parameter] = present
        present["step"] = steps_taken(stored)
        if isinstance(part, torch.optim.SGD):
            # Momentum may have been switched on or off. As in torch, a buffer exists once a step has used one.
            if (buffer := stored.get("momentum_buffer")) is None:
                present.pop("momentum_buffer", None)
                continue
            if not group["momentum"]:
                weight = table.local.weight
                present["momentum_buffer"] = table.local.storage.allocate(weight.shape, torch.float32, weight.device)
                table.load_state(present["momentum_buffer"], buffer.to_dense() if buffer.is_sparse else buffer, 0.0)
        tensors = sharded.updates.state(part, group, table)
        for name, tensor in zip(STATE_NAMES[fused_step(part, group).rule], tensors, strict=True):
            if stored.get(name) is None:
                tensor.fill_(group.get("initial_accumulator_value", 0.0))
            else:
                source = stored[name].to_dense() if stored[name].is_sparse else stored[name]
                table.load_state(tensor, source, group.get("initial_accumulator_value", 0.0))


def _require_fit(table: ShardedTable, optimizer: Optimizer, group: dict[str, Any], stored: Mapping[str, Any]) -> None:
    rule = fused_step(optimizer, group).rule
    rows = next((table.rows_in(v) for v in stored.values() if isinstance(v, Tensor) and v.dim()), table.rows)
    needed = dict.fromkeys(STATE_NAMES[rule], (rows, state_width(rule, table.width)))
    found = {name: tuple(v.shape) for name, v in stored.items() if isinstance(v, Tensor) and v.dim()}
    if isinstance(optimizer, torch.optim.SGD) and found in ({}, {"momentum_buffer": (rows, table.width)}):
        return
    if steps_taken(dict(stored)) and found != needed:
        raise ValueError(
            f"table '{table.name}' has the state {found or 'of plain SGD'}, but "
            f"{type(optimizer).__name__} needs {needed or 'none'}. Resume with the optimizer that saved it"
        )
