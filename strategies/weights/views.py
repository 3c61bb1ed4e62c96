"""Views of gathered rows, which stay views of the sharded tensor."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from lightning_rec._common.ranks import digest
from lightning_rec._compat import torch as _torch
from lightning_rec.strategies.weights.collectives import Collectives
from lightning_rec.strategies.weights.held import HeldTensor, alias, collectives_of, is_private_write
from lightning_rec.strategies.weights.operators import RANDOM_FILLS, describes, name_of
from lightning_rec.strategies.weights.values import fingerprint


class GatheredRows:
    """A copy of a range of rows, at full width."""

    def __init__(self, tensor: HeldTensor, first: int, rows: Tensor) -> None:
        self._tensor, self._values = alias(tensor), tensor.held
        self._first, self._rows, self._key = first, rows.data, tensor.held.key

    def holds(self, tensor: object) -> bool:
        is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
        return is_dense and tensor.untyped_storage() is self._rows.untyped_storage()  # type: ignore[attr-defined]

    def refresh(self) -> None:
        if self._key != (key := self._values.key) or self._values.whole is not None:
            collectives = Collectives.of(self._values.spread.ranks)
            self._rows.copy_(collectives.rows(self._values, self._first, self._first + len(self._rows)))
            self._key = key

    def write_back(self, name: str) -> None:
        # As under DDP, ranks may be seeded differently. Each then gives its own shard of a table its random values.
        write_rows(self._tensor, self._first, self._rows, may_differ=name in RANDOM_FILLS)
        self._key = self._values.key


def write_rows(tensor: HeldTensor, first: int, rows: Tensor, may_differ: bool = False) -> None:
    values, collectives = tensor.held, collectives_of(tensor)
    written = 0 if may_differ and values.owner else digest(first, fingerprint(rows))
    if is_private_write(tensor, written):
        assert values.whole is not None
        values.whole[first : first + len(rows)] = rows.detach()
        return
    if values.owner is not None:
        collectives.require_same(values, written)
    shard = values.spread.own
    low, high = max(first, shard.first_row), min(first + len(rows), shard.first_row + shard.rows)
    if low < high:
        own = rows[low - first : high - first, shard.slices[1]]
        values.local[low - shard.first_row : high - shard.first_row] = own.detach()
    values.wrote(written)


class GatheredView(Tensor):
    """A write to it reaches the shards, and it shows what is written to them later."""

    gathered: GatheredRows

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        views = [] if describes(func) else [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        for view in views:
            view.gathered.refresh()
        return call_on_gathered(func, args, kwargs, [(view, view.gathered) for view in views])

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


def call_on_gathered(func: Any, args: Any, kwargs: Any, copies: list[tuple[Tensor, GatheredRows]]) -> Any:
    """Call ``func``, and see to its writes to, and its views of, those arguments that are copies of rows."""
    name = name_of(func)
    with torch._C.DisableTorchFunctionSubclass():
        versions = [tensor._version for tensor, _ in copies]
        result = func(*args, **kwargs)
        # torch.distributed writes with no trace.
        is_collective = getattr(func, "__module__", None) == "torch.distributed.distributed_c10d"
        if is_collective and hasattr(result, "wait"):
            result.wait()
        for (tensor, gathered), version in zip(copies, versions, strict=True):
            if tensor._version != version or is_collective:
                gathered.write_back(name)
        if name in ("numpy", "__array__") and copies:
            result.flags.writeable = False

        def as_view(leaf: Any) -> Any:
            gathered = next((gathered for _, gathered in copies if gathered.holds(leaf)), None)
            if gathered is not None and not isinstance(leaf, GatheredView):
                leaf = leaf.as_subclass(GatheredView)
                leaf.gathered = gathered
            return leaf

        may_be_view = copies and isinstance(result, Tensor | tuple | list) and not _torch.in_transform()
        return tree_map(as_view, result) if may_be_view else result
