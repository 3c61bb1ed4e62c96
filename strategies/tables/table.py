"""One embedding table of the user's model, and this rank's shard of it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._shard.sharded_tensor import (
    Shard,
    ShardedTensor,
    ShardedTensorMetadata,
    ShardMetadata,
    TensorProperties,
)

from lightning_rec._common.ranks import Ranks, digest
from lightning_rec._common.tables import TableModule
from lightning_rec._compat.torch import tensors_on
from lightning_rec.strategies.tables.initial_values import Initializer, InitialValues, chunk_rows
from lightning_rec.strategies.tables.placement import Placement, ShardSpec
from lightning_rec.tbe.spec import Table
from lightning_rec.tbe.storage import allocate

_HARMLESS = frozenset(
    {"__hash__", "__len__", "dim", "element_size", "is_complex", "is_floating_point"}
    | {"ndimension", "nelement", "numel", "register_hook", "requires_grad_", "size", "stride", "data_ptr"}
    | {"empty_like", "full_like", "ones_like", "zeros_like", "is_contiguous"}
)
_HOLD_VALUES = frozenset({"data", "T", "mT", "H", "mH", "real"})


class ShardParameter(nn.Parameter):
    """A weight of which this rank holds only a part. It tells its shape and takes flags, but hides its values."""

    table_name: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _only_describes(func):
            return nn.Parameter.__torch_function__(func, types, args, kwargs or {})
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        raise direct_use_error(next(leaf.table_name for leaf in leaves if isinstance(leaf, cls)))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Shard of table '{self.table_name}', {tuple(self.shape)}"


class _WatchedParameter(nn.Parameter):
    """A whole table's weight, between a lookup that was made early and the call that it was made for."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _only_describes(func):
            for leaf in torch.utils._pytree.tree_leaves((args, kwargs)):
                if type(leaf) is cls:
                    _unwatch(leaf).writes += 1
        with unguarded():
            return func(*args, **kwargs or {})


def _unwatch(parameter: Tensor) -> "ShardedTable":
    parameter.__class__ = nn.Parameter
    table: ShardedTable = vars(parameter).pop("_watcher")
    return table


def _only_describes(func: Any) -> bool:
    if func.__name__ in ("__get__", "__set__", "__delete__"):
        return getattr(func.__self__, "__name__", "") not in _HOLD_VALUES
    return func.__name__ in _HARMLESS


def unguarded() -> AbstractContextManager[None]:
    """For our own loops over parameters and their gradients, each of whose guards costs more than the loop's work."""
    context: AbstractContextManager[None] = torch._C.DisableTorchFunctionSubclass()
    return context


def direct_use_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"The weight of table '{name}' is used directly, but a sharded or fused table can only be looked up. "
        f"Keep it an ordinary parameter with RecShardedStrategy(exclude=['{name}']), or read it from state_dict()."
    )


class ShardedTable:
    """Keeps the user's parameter object, so that optimizers and schedulers stay attached, and swaps its data."""

    def __init__(self, name: str, path: str, module: TableModule, initializer: Initializer, dtype: torch.dtype):
        self.name = name
        self.path = path
        """The parameter's name in the model."""
        self.module = module
        self.parameter: Tensor = module.weight
        self.rows, self.width = module.num_embeddings, module.embedding_dim
        self.dtype = dtype
        self.initializer = initializer
        self.local = Table(name, self.parameter.detach())
        self.placement = Placement.over("data_parallel", [0], self.rows, self.width)
        self.ranks: Ranks | None = None
        """None until the table has been placed."""
        self.writes = 0
        """Rises whenever anything but the fused update may have changed the values."""
        self._watchers = 0
        self.lazy = False
        """Whether rows change only in steps that look them up. Otherwise the optimizer's rule reaches every row."""

    @property
    def replicated(self) -> bool:
        """Whether every rank holds all of the table."""
        return self.ranks is None or self.ranks.size == 1 or self.placement.replicated

    @property
    def padding_row(self) -> int | None:
        """The row that never gets a gradient."""
        row = self.module.padding_idx
        return None if row is None else row % self.rows

    @property
    def local_padding_row(self) -> int | None:
        return None if (row := self.padding_row) is None else row - self.local.first_row

    def fits_kernels(self) -> bool:
        """Whether the module, as it is now, does nothing that the kernels cannot."""
        module = vars(self.module)
        return module["max_norm"] is None and not module["scale_grad_by_freq"] and module.get("mode") != "max"

    def watch(self) -> bool:
        """Count any use of the parameter in `writes`, until `stop_watching`. False if a write could escape that."""
        if not self.replicated:
            return True
        if type(self.parameter) is not _WatchedParameter:
            # A tensor's version misses writes through `.data` and NumPy, so there must be no third way to the memory.
            weight = self.local.weight
            if type(self.parameter) is not nn.Parameter or tensors_on(weight.untyped_storage()) > 2 + weight._is_view():
                return False
            self.parameter.__class__, vars(self.parameter)["_watcher"] = _WatchedParameter, self
        self._watchers += 1
        return True

    def is_in_place(self) -> bool:
        """Whether the kernels read what the module's weight shows."""
        if self.module._parameters.get("weight") is not self.parameter:
            return False
        with unguarded():
            return not self.replicated or self.parameter.data_ptr() == self.local.weight.data_ptr()

    def stop_watching(self) -> None:
        if self.replicated:
            self._watchers -= 1
            if not self._watchers and type(self.parameter) is _WatchedParameter:
                _unwatch(self.parameter)

    def place(self, placement: Placement, ranks: Ranks, seed: int) -> None:
        """Fill this rank's block from the table's present values, wherever they are. Collective."""

        def memory(shard: Table, present: Tensor | None) -> Tensor:
            return allocate(shard.weight.shape, self.dtype, ranks.device) if present is None else present

        with self.placing(placement, ranks, seed, memory):
            pass

    @contextmanager
    def placing(
        self, placement: Placement, ranks: Ranks, seed: int, memory: Callable[[Table, Tensor | None], Tensor]
    ) -> Iterator[None]:
        """`place` in two halves. In the block the shard has a shape, for building a backend, but no memory."""
        old, shard = self.local, placement.shard_of(ranks.rank)
        stays = self.ranks is not None and (self.placement, old.weight.device) == (placement, ranks.device)
        # On the CPU even a table that one rank holds gets copied, to put it on huge pages.
        fits = stays or (ranks.size == 1 and old.weight.is_cuda)
        seed = old.seed if stays else digest(seed, self.path)
        read, before = self._reader(ranks, seed), (self.placement, self.ranks, old)
        shape = torch.empty((), dtype=self.dtype, device=ranks.device).expand(shard.rows, shard.width)
        new = Table(self.name, shape, seed, shard.first_row, shard.first_column)
        self.placement, self.ranks, self.local = placement, ranks, new
        try:
            yield
            present = old.weight.to(ranks.device, self.dtype).contiguous() if fits else None
            new.weight = memory(new, present)
            if present is None:
                self._fill(shard, read, collective=not old.weight.is_meta)
            elif new.weight is not present:
                new.weight.copy_(present)
        except BaseException:
            self.placement, self.ranks, self.local = before
            raise
        if not stays or new.weight is not old.weight:
            self.show_local()

    def _fill(self, shard: ShardSpec, read: Callable[[int], Tensor], collective: bool) -> None:
        weight, step = self.local.weight, chunk_rows(self.width)
        for start in range(0, self.rows, step):
            low, high = max(start, shard.first_row), min(start + step, shard.first_row + shard.rows)
            if low < high or collective:
                columns = read(start)[:, shard.first_column : shard.first_column + shard.width]
                if low < high:
                    weight[low - shard.first_row : high - shard.first_row] = columns[low - start : high - start]

    def _reader(self, ranks: Ranks, seed: int) -> Callable[[int], Tensor]:
        """A function from a chunk's first row to the chunk, at full width."""
        old, step = self.local, chunk_rows(self.width)

        def generated(start: int) -> Tensor:
            chunk, padding = values.chunk(start), self.module.padding_idx
            if padding is not None and start <= padding < start + step:
                chunk[padding - start] = 0
            return chunk

        def from_first_rank(start: int) -> Tensor:
            # As DDP does for dense layers, since ranks may have been seeded differently.
            chunk = old.weight[start : start + step].to(ranks.device).contiguous()
            if ranks.size > 1:
                dist.broadcast(chunk, 0, ranks.group)
            return chunk

        def from_shards(start: int) -> Tensor:
            chunk = torch.zeros(min(step, self.rows - start), self.width, device=ranks.device)
            rows = old.weight[max(start - old.first_row, 0) : max(start + step - old.first_row, 0)]
            top = max(old.first_row - start, 0)
            chunk[top : top + len(rows), old.first_column : old.first_column + rows.shape[1]] = rows
            return ranks.sum(chunk)

        if old.weight.is_meta:
            values = InitialValues(self.name, self.rows, self.width, self.initializer, seed)
            return generated
        return from_first_rank if self.replicated else from_shards

    def show_local(self) -> None:
        """Point the user's parameter at the shard."""
        parameter = self.parameter
        parameter.grad = None
        if type(parameter) is ShardParameter:
            parameter.__class__ = nn.Parameter  # type: ignore[assignment]
        if parameter.is_meta:
            real = nn.Parameter(self.local.weight, parameter.requires_grad)
            vars(real).update(vars(parameter))
            torch.utils.swap_tensors(parameter, real)
        else:
            parameter.data = self.local.weight
        if not self.replicated:
            parameter.__class__ = ShardParameter
            vars(parameter)["table_name"] = self.name

    def follow_parameter(self) -> None:
        """Take in values that the user assigned with ``weight.data = ...``, which the kernels would not see."""
        if self.module._parameters["weight"] is not self.parameter:
            raise RuntimeError(
                f"The weight of table '{self.name}' was replaced by another parameter while the table was fused. "
                "Change its values with load_state_dict() instead."
            )
        if type(self.parameter) is not ShardParameter and self.parameter.data_ptr() != self.local.weight.data_ptr():
            self.parameter.data = self.local.weight.copy_(self.parameter.detach())

    def describe(self, local: Tensor) -> Tensor:
        """The weight's shard, or optimizer state with the shard's rows, as a part of the whole table's tensor."""
        if self.replicated:
            return local
        assert self.ranks is not None
        per_element = local.shape[1] == self.local.weight.shape[1]
        device = local.device

        def metadata(shard: ShardSpec) -> ShardMetadata:
            first_column, width = (shard.first_column, shard.width) if per_element else (0, local.shape[1])
            return ShardMetadata([shard.first_row, first_column], [shard.rows, width], f"rank:{shard.rank}/{device}")

        shards = {shard.rank: metadata(shard) for shard in self.placement.shards if shard.rows}
        size = torch.Size([self.rows, self.width if per_element else local.shape[1]])
        return ShardedTensor._init_from_local_shards_and_global_metadata(
            [Shard(local, shards[self.ranks.rank])] if self.ranks.rank in shards else [],
            ShardedTensorMetadata(list(shards.values()), size, TensorProperties(dtype=local.dtype)),
        )

    def local_part(self, tensor: Tensor) -> Tensor:
        """The inverse of `describe`. It also takes an ordinary tensor that has all of the table's rows."""
        rows, width = self.local.weight.shape
        first_row, first_column = self.local.first_row, self.local.first_column
        if tensor.shape[1] != self.width:
            first_column, width = 0, tensor.shape[1]
        if not isinstance(tensor, ShardedTensor):
            return tensor[first_row : first_row + rows, first_column : first_column + width]
        if not rows:
            return self.local.weight.new_empty(0, width)
        for shard in tensor.local_shards():
            if (*shard.metadata.shard_offsets, *shard.metadata.shard_sizes) == (first_row, first_column, rows, width):
                return shard.tensor
        raise ValueError(
            f"The state of table '{self.name}' is sharded under another plan. Pass a checkpoint as ckpt_path, which "
            "loads under any plan."
        )
