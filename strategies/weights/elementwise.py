"""Elementwise work, on the shards."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from lightning_rec._common.ranks import digest
from lightning_rec._compat import torch as _torch
from lightning_rec.strategies.weights import operators
from lightning_rec.strategies.weights.expressions import (
    Expression,
    Root,
    roots_of,
    with_gradient,
)
from lightning_rec.strategies.weights.held import (
    HeldTensor,
    collectives_of,
    initializes,
    needs_gradient,
    refuse_change_of_leaf,
    source_of,
    without_gradient,
)
from lightning_rec.strategies.weights.values import fingerprint
from lightning_rec.strategies.weights.views import GatheredView


def elementwise(func: Any, name: str, first: Any, args: Any, kwargs: Any) -> Any:
    """The call's result, or NotImplemented if an operand is neither sharded alike nor a constant."""
    in_place = operators.is_in_place(name) or bool(kwargs.get("inplace"))
    leaves = tree_leaves((args, kwargs))
    lead = first if in_place else next(leaf for leaf in leaves if isinstance(leaf, HeldTensor))
    if not isinstance(lead, HeldTensor) or kwargs.get("out") is not None or (name == "where" and len(leaves) < 3):
        return NotImplemented
    if name in operators.CONVERSIONS and len(leaves) > 1 and isinstance(like := leaves[1], Tensor):
        return first.to(like.device, like.dtype)
    held, spread = lead.held, lead.held.spread
    if in_place:
        refuse_change_of_leaf(func, lead)
    for leaf in (leaf for leaf in leaves if isinstance(leaf, Tensor)):
        if leaf.held.spread != spread if isinstance(leaf, HeldTensor) else _is_no_constant(leaf, spread.shape):
            return NotImplemented
    args, kwargs = tree_map_only(GatheredView, Tensor.clone, (args, kwargs))
    wants_gradient = kwargs.pop("requires_grad", False)
    has_gradient = any(isinstance(leaf, HeldTensor) and needs_gradient(leaf) for leaf in leaves)
    has_gradient &= name not in operators.FRESH and not initializes(func) and not (in_place and held.owner)
    label = digest(name, list(kwargs), [_identity(leaf, lead, name) for leaf in tree_leaves((args, kwargs))])
    is_table = in_place and held.owner is not None
    if is_table:
        collectives_of(lead).before_write(held)
    expression = None if is_table else _expression(func, (args, kwargs), has_gradient, in_place)

    def on_shard(leaf: Tensor) -> Tensor:
        return leaf.local if isinstance(leaf, HeldTensor) else spread.part_of(leaf)

    local_args, local_kwargs = tree_map_only(Tensor, on_shard, (args, kwargs))
    with torch.inference_mode(False), torch.no_grad():
        local = func(*local_args, **local_kwargs)
    if not isinstance(local, Tensor):  # torch counts `equal` as pointwise.
        return NotImplemented
    if in_place:
        held.wrote(label)
    elif local is held.local:
        return lead
    result = lead.like(held if in_place else held.like(local, label), wants_gradient)
    made_by = None if expression is None else (expression, result.held.key)
    if expression is not None and has_gradient and local.is_floating_point():
        with_gradient(result, expression)
        if in_place:
            _torch.swap_contents(lead, result)
    result = lead if in_place else result
    result.made_by = made_by
    return result


def _identity(operand: Any, lead: HeldTensor, name: str) -> Hashable:
    if isinstance(operand, HeldTensor):
        return operand.held.key
    # A table that is overwritten takes each shard from its holder, as it takes rank 0's values at the start.
    if name == "copy_" and isinstance(operand, Tensor) and (lead.held.owner or type(operand) is not Tensor):
        # One that is still on disk is known by its name.
        return None if lead.held.owner else repr(operand)
    return fingerprint(operand)


def _is_no_constant(tensor: Tensor, shape: tuple[int, int]) -> bool:
    fits = tensor.dim() <= 2 and all(
        size in (1, full) for size, full in zip(tensor.shape[::-1], shape[::-1], strict=False)
    )
    return not fits or needs_gradient(tensor) or tensor.layout != torch.strided


def _on_a_copy(func: Any, *args: Any, **kwargs: Any) -> Any:
    # torch's initializers pass their tensor by name.
    return func(args[0].clone(), *args[1:], **kwargs) if args else func(**kwargs | {"tensor": kwargs["tensor"].clone()})


def _expression(func: Any, arguments: tuple[Any, Any], has_gradient: bool, in_place: bool) -> Expression | None:
    leaves, structure = tree_flatten(arguments)
    kept = [source_of(leaf) if isinstance(leaf, HeldTensor) else leaf for leaf in leaves]
    kept = [
        without_gradient(source)
        if isinstance(leaf, HeldTensor) and not (has_gradient and leaf.requires_grad)
        else source
        for leaf, source in zip(leaves, kept, strict=True)
    ]
    sources = [leaf for leaf in kept if isinstance(leaf, Expression | Root)]
    roots = [root for source in sources for root in roots_of(source)]
    # Without a gradient, nothing large may be kept alive: a running average would keep all its earlier values.
    largest = max((leaf.numel() for leaf in kept if isinstance(leaf, Tensor)), default=0)
    if not has_gradient and (largest > max(roots[0].values.spread.shape) or not all(r.values.owner for r in roots)):
        return None
    for index, source in enumerate(kept):
        if isinstance(source, Root) and in_place and source.values is leaves[0].held:
            kept[index] = _before_it_changes(source)
        elif isinstance(source, Tensor):
            kept[index] = source.clone()
    depth = 1 + max(getattr(source, "depth", 0) for source in sources)
    return Expression(partial(_on_a_copy, func) if in_place else func, tree_unflatten(kept, structure), depth)


def _before_it_changes(root: Root) -> Root:
    assert isinstance(root.tensor, HeldTensor)
    values = root.values.like(root.values.local.clone(), ("clone", root.key))
    before = root.tensor.like(values)
    if root.tensor.requires_grad:
        # The tensor is about to get a new place in the graph.
        _torch.swap_contents(before, root.tensor)
    return Root(before, values, values.key, root.equal)
