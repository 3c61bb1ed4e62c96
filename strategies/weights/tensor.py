"""The tensor that a sharded table's weight is, with its aliases and all that is computed from it elementwise.

Elementwise work and reductions run on the shards, and rows are fetched as rows. Any other call gets gathered copies,
and what it writes to them is written back.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_rec._common.ranks import digest
from lightning_rec._compat import torch as _torch
from lightning_rec.strategies.weights import operators, reductions
from lightning_rec.strategies.weights.collectives import NotOnAllRanks, reduce_shard
from lightning_rec.strategies.weights.elementwise import elementwise
from lightning_rec.strategies.weights.expressions import (
    Sum,
    with_gradient,
)
from lightning_rec.strategies.weights.held import (
    HeldTensor,
    alias,
    collectives_of,
    gather,
    make_whole,
    needs_gradient,
    recomputed,
    refuse_change_of_leaf,
    source_of,
)
from lightning_rec.strategies.weights.indexing import embedding, embedding_bag, get_item, rows_by_id, set_item
from lightning_rec.strategies.weights.values import fingerprint
from lightning_rec.strategies.weights.views import GatheredRows, GatheredView, call_on_gathered

_ON_LOCAL = frozenset({"data_ptr", "untyped_storage", "record_stream", "new_tensor", "new", "is_shared"})
_ON_LOCAL |= {f"new_{kind}" for kind in ("zeros", "ones", "empty", "full", "empty_strided")}


_SIMPLE_FILLS = operators.RANDOM_FILLS - {"kaiming_uniform_"}


def _normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: Tensor | None = None) -> Any:
    is_constant = out is None and not needs_gradient(input)
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps) if is_constant else NotImplemented


def _expand_as(tensor: Tensor, other: Tensor) -> Any:
    return NotImplemented if isinstance(tensor, HeldTensor) else tensor.expand(other.shape)


_BY_PARTS: dict[Any, Callable[..., Any]] = {F.normalize: _normalize, Tensor.expand_as: _expand_as}


class TableTensor(HeldTensor):
    def __repr__(self) -> str:  # type: ignore[override]
        return f"TableTensor('{self.held.table}', shape={tuple(self.shape)}, {self.held.spread.kind})"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self.held) not in memo:
            memo[id(self.held)] = self.detach().clone(), self.held
        result: Tensor = memo[id(self.held)][0].detach().requires_grad_(self.requires_grad and self.is_leaf)
        if isinstance(self, nn.Parameter) and not isinstance(result, TableTensor):
            return nn.Parameter(result, self.requires_grad)
        vars(result).update(copy.deepcopy({k: v for k, v in vars(self).items() if k not in ("held", "made_by")}, memo))
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        with torch.no_grad():
            whole = gather(self, "pickle")
        return (nn.Parameter(whole, self.requires_grad) if isinstance(self, nn.Parameter) else whole).__reduce_ex__(
            protocol
        )

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operators.name_of(func)
        if operators.describes(func) or func in (torch.autograd.backward, torch.autograd.grad, Tensor.backward):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if any(getattr(kind, "makes_table_tensors", False) for kind in types):
            return NotImplemented
        if private := [t for t in tree_leaves((args, kwargs)) if isinstance(t, cls) and t.held.whole is not None]:
            for tensor in private:
                if isinstance(tensor, cls):  # One that is given twice is plain by its second turn.
                    make_whole(tensor, name)
            return func(*args, **kwargs)
        first = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
        result: Any = NotImplemented
        if name.startswith("_foreach_"):
            return _for_each(name.removeprefix("_foreach_"), args, kwargs)
        if _torch.in_transform():
            pass
        elif func in _BY_PARTS:
            result = _BY_PARTS[func](*args, **kwargs)
        elif name in _SIMPLE_FILLS and isinstance(first, cls) and not first.held.has_room(len(first)):
            result = _fill_shard(func, first, args, kwargs)
        elif func is F.embedding and isinstance(args[1], cls):
            result = embedding(*args, **kwargs)
        elif func is F.embedding_bag and isinstance(args[1], cls):
            result = embedding_bag(*args, **kwargs)
        elif (name == "clone" or name in operators.CONVERSIONS) and isinstance(first, cls):
            result = _copy(func, name, first, args, kwargs)
        elif operators.is_elementwise(name):
            result = elementwise(func, name, first, args, kwargs)
        elif isinstance(first, cls) and args:
            result = _special(func, name, first, args[1:], kwargs)
        return _on_gathered(func, name, args, kwargs) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only calls from C++ get here, such as autograd's."""
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return alias(args[0])
        name = func.overloadpacket.__name__
        if name == "set_" and isinstance(args[0], cls) and isinstance(args[-1], Tensor):
            _set_data(args[0], args[-1])
            return args[0]
        if func.is_view or func.namespace == "c10d" or (func._schema.is_mutable and isinstance(args[0], cls)):
            raise NotImplementedError(
                f"`{name}` cannot view or change a sharded tensor from C++. Give it `tensor[:].clone()`."
            )
        return _on_gathered(func, name, args, kwargs or {})


def _on_gathered(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    leaves = tree_leaves((args, kwargs))
    first = args[0] if args else kwargs.get("tensor")
    changes_first = (operators.is_in_place(name) or name == "__setitem__") and isinstance(first, TableTensor)
    if changes_first:
        refuse_change_of_leaf(func, first)
    gains_gradient = changes_first and any(isinstance(leaf, Tensor) and needs_gradient(leaf) for leaf in leaves[1:])
    for leaf in leaves:
        is_result = isinstance(leaf, TableTensor) and leaf.held.owner is None
        if is_result and ((needs_gradient(leaf) and not leaf.is_leaf) or (leaf is first and gains_gradient)):
            make_whole(leaf, name)
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, TableTensor)}
    views = [(leaf, leaf.gathered) for leaf in leaves if isinstance(leaf, GatheredView)]
    for _, gathered in views:
        gathered.refresh()
    whole = {key: gather(tensor, name) for key, tensor in tensors.items()}
    copies = [(whole[key], GatheredRows(tensor, 0, whole[key])) for key, tensor in tensors.items()]
    args, kwargs = tree_map_only(TableTensor, lambda tensor: whole[id(tensor)], (args, kwargs))
    result = call_on_gathered(func, args, kwargs, [*views, *copies])
    return first if changes_first and name != "__setitem__" else result


def _copy(func: Any, name: str, tensor: TableTensor, args: Any, kwargs: Any) -> Any:
    """A copy of a table stays sharded if all ranks make it, and is whole otherwise, since the others will move on."""
    result, held = elementwise(func, name, tensor, args, kwargs), tensor.held
    is_new = isinstance(result, TableTensor) and result.held is not held and not any(map(torch.is_tensor, args[1:]))
    if is_new and held.owner and held.has_room(len(tensor)) and not collectives_of(tensor).all_do(held, name):
        make_whole(result, name)
    return result


def _fill_shard(func: Any, tensor: TableTensor, args: Any, kwargs: Any) -> Tensor:
    """Random values for a tensor that is too large to gather. They depend on the plan."""
    held = tensor.held
    refuse_change_of_leaf(func, tensor)
    collectives_of(tensor).before_write(held)
    seed = digest(int(torch.randint(2**62, (), generator=None, device="cpu")), held.spread.own)
    generator = torch.Generator(held.local.device).manual_seed(seed)
    args, kwargs = tree_map_only(TableTensor, lambda sharded: sharded.local, (args, kwargs))
    func(*args, **kwargs | {"generator": generator})
    held.wrote(next(collectives_of(tensor).placements))
    return tensor


def _for_each(name: str, args: Any, kwargs: Any) -> Any:
    columns = [arg if isinstance(arg, list | tuple) else [arg] * len(args[0]) for arg in args]
    function = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name)
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


def _special(func: Any, name: str, tensor: TableTensor, args: Any, kwargs: Any) -> Any:
    if name == "data" and func.__name__ == "__set__":
        return _set_data(tensor, *args)
    if name in ("data", "detach"):
        return alias(tensor)
    if name in _ON_LOCAL or (name == "type" and not args and not kwargs):
        return func(tensor.local, *args, **kwargs)
    if name == "__getitem__":
        return get_item(tensor, *args)
    if name == "__setitem__":
        return set_item(tensor, *args)
    if name == "index_select" and not kwargs and args[0] in (0, -2):
        return rows_by_id(tensor, args[1].reshape(-1))
    if name in reductions.NAMES:
        return reductions.reduced(name, tensor, args, kwargs, lambda operand: partial(_reduce, operand))
    return NotImplemented


def _reduce(tensor: Any, kind: str, dim: int | None, power: float | None) -> Tensor:
    total = Sum(source_of(tensor), dim, power, torch.promote_types(tensor.dtype, torch.float32))
    try:
        if not needs_gradient(tensor):
            return collectives_of(tensor).reduce(tensor.held, kind, dim, power)
        result, number = collectives_of(tensor).sum_with_gradient(tensor.held, dim, power, total)
    except NotOnAllRanks as error:
        whole = recomputed(tensor, error)
        dtype = total.dtype if whole.is_floating_point() else torch.int64
        return reduce_shard(whole, kind, dim, power, dtype)
    return with_gradient(result, total.source, total, number)


def _set_data(tensor: TableTensor, new: Tensor) -> None:
    """As in torch, the old values stay with whoever holds them, and the new ones are shared with ``new``."""
    old, owner = tensor.held, tensor.held.owner
    take_data = getattr(owner, "take_data", None)
    if take_data is not None and owner.parameter is tensor:  # type: ignore[union-attr]
        take_data(new)
    elif isinstance(new, TableTensor) and (new.shape, new.dtype, new.device) == (
        tensor.shape,
        tensor.dtype,
        tensor.device,
    ):
        tensor.held, tensor.made_by = new.held, None
    else:
        local = new.local if isinstance(new, TableTensor) else old.spread.part_of(new.detach()).clone()
        held = new.held if isinstance(new, TableTensor) else old.like(local, fingerprint(new))
        if new.shape != tensor.shape:
            raise ValueError(f"A copy of table '{old.table}' is sharded, so its shape cannot change.")
        _torch.swap_contents(tensor, TableTensor(held, tensor.requires_grad))
        tensor.held, tensor.made_by = held, None
