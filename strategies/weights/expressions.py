"""Gradients through work on the shards.

A sharded result remembers the expression that made it. That is evaluated again on the shards to find a sum's gradient,
and on gathered tensors for whatever the shards cannot do: a gradient that someone wants to see, or a result that only
some ranks made.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from lightning_rec._compat import torch as _torch
from lightning_rec.strategies.weights.collectives import Collectives, NotOnAllRanks, reduce_shard
from lightning_rec.strategies.weights.values import Values

DEEPEST = 32


@dataclass(frozen=True, eq=False)
class Root:
    """A sharded tensor, as it was when an expression read it."""

    tensor: Tensor
    values: Values
    key: int
    equal: "Expression | None" = None
    """Gives the same values, though not the gradient."""

    @property
    def is_current(self) -> bool:
        return self.values.key == self.key

    def require_current(self) -> Values:
        if not self.is_current:
            raise RuntimeError(
                f"Backward needs values from table '{self.values.table}' that have been changed in place since the "
                "forward pass. Change them after backward."
            )
        return self.values


@dataclass(frozen=True, eq=False)
class Expression:
    """An elementwise call whose sharded arguments are roots or expressions."""

    func: Callable[..., Tensor]
    arguments: tuple[Any, Any]
    depth: int

    def roots(self) -> Iterator[Root]:
        for leaf in tree_leaves(self.arguments):
            yield from (leaf,) if isinstance(leaf, Root) else leaf.roots() if isinstance(leaf, Expression) else ()


def roots_of(source: Expression | Root) -> list[Root]:
    return [source] if isinstance(source, Root) else list(source.roots())


def evaluate(source: Any, read: Callable[[Root], Tensor], plain: Callable[[Tensor], Tensor] = lambda t: t) -> Any:
    if isinstance(source, Root):
        return read(source)
    if not isinstance(source, Expression):
        return plain(source) if isinstance(source, Tensor) else source
    args, kwargs = tree_map(lambda leaf: evaluate(leaf, read, plain), source.arguments)
    return source.func(*args, **kwargs)


def gather_roots(source: Expression | Root, use: str = "Work that only some ranks do") -> Callable[[Root], Tensor]:
    """Gathers each once, with a gradient if the mode asks for one."""
    whole: dict[int, Tensor] = {}
    for root in roots_of(source):
        if id(root.tensor) not in whole:
            values = root.require_current()
            values.require_room(values.spread.shape[0], use)
            whole[id(root.tensor)] = Gather.apply(root.tensor, root)
    return lambda root: whole[id(root.tensor)]


class Gather(torch.autograd.Function):
    """The gradient stays whole and this rank's own. It is averaged when it reaches the table."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, root: Root) -> Tensor:
        spread = root.values.spread
        try:
            return Collectives.of(spread.ranks).rows(root.values, 0, spread.shape[0])
        except NotOnAllRanks:
            if root.equal is None:
                raise
        whole: Tensor = evaluate(root.equal, gather_roots(root.equal))
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Sum(NamedTuple):
    source: Expression | Root
    dim: int | None
    power: float | None
    dtype: torch.dtype

    def of(self, tensor: Tensor) -> Tensor:
        return reduce_shard(tensor, "sum", self.dim, self.power, self.dtype)

    def is_current(self) -> bool:
        return all(root.is_current for root in roots_of(self.source))

    def shape(self) -> tuple[int, ...]:
        return () if self.dim is None else (roots_of(self.source)[0].values.spread.shape[1 - self.dim],)

    def gradient_on_shard(self, owner: object, grad: Tensor) -> Tensor:
        """For one table, given the mean over the ranks of the sum's gradient."""
        values = next(root.values for root in roots_of(self.source) if root.values.owner is owner)
        leaf, spread = values.local.detach().requires_grad_(), values.spread

        def read(root: Root) -> Tensor:
            current = root.require_current()
            return leaf if current is values and root.tensor.requires_grad else current.local

        with torch.enable_grad():
            own = self.of(evaluate(self.source, read, spread.part_of))
        return torch.autograd.grad(own, leaf, grad if self.dim is None else grad[spread.own.slices[1 - self.dim]])[0]


def with_gradient(
    result: Tensor, source: Expression | Root, total: Sum | None = None, number: int | None = None
) -> Tensor:
    """``result`` is the value of ``source``, or of that sum of it, which all ranks may keep under a number."""
    roots = {id(root.tensor): root for root in roots_of(source) if root.tensor.requires_grad}.values()
    output: Tensor = _Evaluated.apply((result, source, total, number, list(roots)), *(root.tensor for root in roots))
    return output


def _sink(root: Root) -> Callable[[int, Tensor], None] | None:
    """Where the gradient of a sum waits, if the root is a table's parameter."""
    table = root.require_current().owner
    return getattr(table, "defer_sum", None) if getattr(table, "parameter", None) is root.tensor else None


class _Evaluated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Any:
        result, ctx.source, ctx.total, ctx.number, ctx.roots = call
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        roots: Sequence[Root] = ctx.roots
        uses = _torch.uses_of_gradients([node for node, _ in ctx.next_functions], [root.tensor for root in roots])
        sinks = [_sink(root) for root in roots]
        if ctx.number is not None and all(sinks) and _torch.Use.VALUE not in uses and not torch.is_grad_enabled():
            for sink, use in zip(sinks, uses, strict=True):
                if use is _torch.Use.ACCUMULATE and sink is not None:
                    sink(ctx.number, grad)
            return (None,) * (1 + len(roots))
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            read = gather_roots(ctx.source, "Backward")
            result = evaluate(ctx.source, read)
            result = result if ctx.total is None else ctx.total.of(result)
        return None, *torch.autograd.grad(result, list(map(read, roots)), grad, create_graph=again, allow_unused=True)
