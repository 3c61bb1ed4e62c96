"""What a sharded tensor holds and remembers, and how it is gathered."""

from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from lightning_rec._common.sharded import ShardSpec, SpreadTensor
from lightning_rec._compat import torch as _torch
from lightning_rec.strategies.weights.collectives import Collectives, NotOnAllRanks
from lightning_rec.strategies.weights.expressions import (
    DEEPEST,
    Expression,
    Root,
    evaluate,
    gather_roots,
)
from lightning_rec.strategies.weights.values import Values


class HeldTensor(SpreadTensor):
    """The state of a `TableTensor`, for the modules that implement its operations."""

    held: Values
    made_by: tuple[Expression, int] | None = None
    """With the key that the values had then."""

    def __new__(cls, held: Values, requires_grad: bool = False) -> Self:
        local = held.local
        with torch.inference_mode(False):
            tensor: Self = Tensor._make_wrapper_subclass(
                cls, held.spread.shape, dtype=local.dtype, device=local.device, requires_grad=requires_grad
            )
        tensor.held = held
        return tensor

    @property
    def local(self) -> Tensor:
        return self.held.local

    @property
    def shard(self) -> ShardSpec:
        return self.held.spread.own

    @property
    def shards(self) -> tuple[ShardSpec, ...]:
        return self.held.spread.shards

    def like(self, held: Values, requires_grad: bool = False) -> Self:
        return type(self)(held, requires_grad)


def needs_gradient(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad


def initializes(func: Any) -> bool:
    return getattr(func, "__module__", None) == "torch.nn.init"


def collectives_of(tensor: HeldTensor) -> Collectives:
    return Collectives.of(tensor.held.spread.ranks)


def refuse_change_of_leaf(func: Any, tensor: HeldTensor) -> None:
    if tensor.is_leaf and needs_gradient(tensor) and not initializes(func):
        raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")


def alias(tensor: HeldTensor) -> HeldTensor:
    other = tensor.like(tensor.held)
    if tensor.made_by is not None:
        other.made_by = without_gradient(tensor.made_by[0]), tensor.made_by[1]
    return other


def without_gradient(source: Any) -> Any:
    """The same root or expression, on aliases that take no gradient."""
    if isinstance(source, Root) and source.equal is not None:
        return without_gradient(source.equal)
    if isinstance(source, Root):
        return replace(source, tensor=cast(HeldTensor, source.tensor).like(source.values))
    if isinstance(source, Expression):
        return replace(source, arguments=tree_map(without_gradient, source.arguments))
    return source


def source_of(tensor: HeldTensor) -> Expression | Root:
    """The expression that made it, while that still holds, and otherwise the tensor as it is."""
    held, (expression, key) = tensor.held, tensor.made_by or (None, None)
    holds = expression is not None and key == held.key and expression.depth < DEEPEST
    if expression is None or not holds or not all(root.is_current for root in expression.roots()):
        return Root(tensor, held, held.key)
    # Somebody else's function may have made it, or somebody may want to see its own gradient.
    is_ours = getattr(tensor.grad_fn, "source", None) is expression and not (
        tensor._backward_hooks or tensor.retains_grad
    )
    return expression if is_ours or not tensor.requires_grad else Root(tensor, held, held.key, expression)


def recomputed(tensor: HeldTensor, error: NotOnAllRanks) -> Tensor:
    """For what the other ranks have not computed: gather what it was computed from."""
    source = source_of(tensor)
    if isinstance(source, Root) and source.equal is None:
        raise error
    whole: Tensor = evaluate(source, gather_roots(source))
    return whole


def gather(tensor: HeldTensor, use: str) -> Tensor:
    source = source_of(tensor)
    if isinstance(source, Expression) and not needs_gradient(tensor):
        source = Root(tensor, tensor.held, tensor.held.key, without_gradient(source))
    wants_gradient = torch.is_grad_enabled()
    # The result may be changed in place, in any mode, and only its version would tell.
    with _torch.outside_transforms(), torch.inference_mode(False), torch.set_grad_enabled(wants_gradient):
        whole: Tensor = evaluate(source, gather_roots(source, f"`{use}`"))
    return whole


def is_private_write(tensor: HeldTensor, written: int) -> bool:
    """A copy is each rank's own, as under DDP. So it becomes whole, unless all ranks write the same to it."""
    held = tensor.held
    if held.owner is None and held.whole is None and not collectives_of(tensor).all_do(held, written):
        with torch.no_grad():
            held.become_private(gather(tensor, "A write that differs by rank"))
    return held.whole is not None


def make_whole(tensor: HeldTensor, use: str) -> None:
    """Turn a tensor that is no table's weight into a plain one. Its aliases follow at their next use."""
    held, is_parameter = tensor.held, isinstance(tensor, nn.Parameter)
    if held.whole is None or not tensor.is_leaf:
        with torch.set_grad_enabled(not tensor.is_leaf):
            whole = gather(tensor, use)
        held.become_private(whole.data)
    if tensor.is_leaf:
        assert held.whole is not None
        whole = held.whole.data.requires_grad_(tensor.requires_grad)
    _torch.swap_contents(tensor, whole)
    tensor.__class__ = nn.Parameter if is_parameter else Tensor  # type: ignore[assignment]
    for name in ("held", "made_by", "_is_param"):
        vars(tensor).pop(name, None)
