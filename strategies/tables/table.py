"""One embedding table of the user's model, and this rank's shard of it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_rec._common import progress
from lightning_rec._common.ranks import Ranks, digest
from lightning_rec._common.sharded import SpreadTensor
from lightning_rec._common.tables import TableModule
from lightning_rec._compat.meta_init import take_writes
from lightning_rec._compat.torch import in_transform, swap_contents, tensors_on
from lightning_rec.nn.dynamic import DynamicTable
from lightning_rec.nn.stripes import move_rows
from lightning_rec.strategies.tables import watching
from lightning_rec.strategies.tables.initial_values import Initializer, InitialValues, chunk_rows
from lightning_rec.strategies.tables.placement import Kind, Placement, ShardSpec
from lightning_rec.strategies.weights.collectives import Collectives
from lightning_rec.strategies.weights.tensor import TableTensor
from lightning_rec.strategies.weights.values import Spread, Values
from lightning_rec.tbe.spec import Table
from lightning_rec.tbe.storage import DEVICE, Storage, in_order, storage_of

MOST_GATHER_MB = 2048.0


def unguarded() -> AbstractContextManager[None]:
    """For our own loops over parameters and their gradients, each of whose guards costs more than the loop's work."""
    context: AbstractContextManager[None] = torch._C.DisableTorchFunctionSubclass()
    return context


class ShardedTable:
    """Keeps the user's parameter object, so that optimizers and schedulers stay attached, and swaps its data."""

    def __init__(self, name: str, path: str, module: TableModule, initializer: Initializer, dtype: torch.dtype):
        self.name = name
        self.path = path
        """The parameter's name in the model."""
        self.module = module
        self.features = [name]
        """Those that read it."""
        self.parameter: Tensor = module.weight
        self._meta_writes = take_writes(self.parameter)
        self.rows, self.width = self.parameter.shape
        self.dtype = dtype
        self.initializer = initializer
        self.local = Table(name, self.parameter.detach())
        self.placement = Placement.over("data_parallel", [0], self.rows, self.width)
        self.ranks: Ranks | None = None
        """None until the table has been placed."""
        self.writes = 0
        """Rises whenever the values may have changed."""
        self.edits = 0
        """Stands for all that anyone but the optimizer has written. Ranks that wrote differently differ in it."""
        self.held: Values | None = None
        """What the parameter shows, while the table is sharded over several ranks."""
        self.most_gather_bytes = int(MOST_GATHER_MB * 2**20)
        self.is_released = False
        """Whether the user has given the parameter another shape, type or device, and so taken it from the kernels."""
        self.is_movable = True
        """Whether its kernel reads the weights wherever they are."""
        self.look_up: Callable[[Tensor, int | None], Tensor] | None = None
        self.defer_sum: Callable[[int, Tensor], None] | None = None
        self._placement_number = 0
        self._watchers = 0
        if isinstance(self.parameter, TableTensor) and isinstance(self.parameter, nn.Parameter):
            # A copy of a sharded table, or a weight that was computed from one.
            spread = self.parameter.held.spread
            self.placement, self.ranks = Placement(cast(Kind, spread.kind), spread.shards), spread.ranks
            self.local = Table(name, self.parameter.local, 0, spread.own.first_row, spread.own.first_column)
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

    def fits_kernels(self) -> bool:
        """Whether a call of the module, as it is now, can be a fused lookup. Takes in ``weight.data = ...``."""
        module = vars(self.module)
        if module["max_norm"] is not None or module["scale_grad_by_freq"] or module.get("mode") == "max":
            return False
        if module["_parameters"].get("weight") is not self.parameter or in_transform():
            return False
        if self.is_movable:
            self.follow_parameter()
        return not self.is_released and (self.is_movable or self._is_in_place())

    def _is_in_place(self) -> bool:
        if self.is_released or self.held is not None or watching.is_watched(self.parameter):
            return True
        return self.parameter.data_ptr() == self.local.weight.data_ptr()

    def _has_aliases(self) -> bool:
        """Whether any tensor but the parameter, and our own of it, uses the memory."""
        weight = self.local.weight
        return not weight.is_meta and tensors_on(weight.untyped_storage()) > 2 + weight._is_view()

    def watch(self) -> bool:
        """Count any use of the parameter in `writes`, until `stop_watching`. False if a write could escape that."""
        if self.held is None and not watching.is_watched(self.parameter):
            if type(self.parameter) is not nn.Parameter or not self._is_in_place() or self._has_aliases():
                return False
            watching.watch(self.parameter, self._note_use)
        self._watchers += 1
        return True

    def _note_use(self) -> None:
        self.writes += 1

    def stop_watching(self) -> None:
        self._watchers -= 1
        if not self._watchers:
            watching.unwatch(self.parameter)

    def key(self) -> Hashable:
        return self.path, self._placement_number, self.writes, self.edits

    def wrote(self, edit: int) -> None:
        self.writes, self.edits = self.writes + 1, digest(self.edits, edit)

    def place(self, placement: Placement, ranks: Ranks, seed: int) -> None:
        """Fill this rank's block from the table's present values, wherever they are. Collective."""

        def memory(shard: Table, present: Tensor | None) -> Tensor:
            return DEVICE.allocate(shard.weight.shape, self.dtype, ranks.device) if present is None else present

        with self.placing(placement, ranks, seed, memory):
            pass

    @contextmanager
    def placing(
        self,
        placement: Placement,
        ranks: Ranks,
        seed: int,
        memory: Callable[[Table, Tensor | None], Tensor],
        storage: Storage = DEVICE,
    ) -> Iterator[None]:
        """`place` in two halves. In the block the shard has a shape, for building a backend, but no memory."""
        old, shard = self.local, placement.shard_of(ranks.rank)
        stays = self.ranks is not None and (self.placement, old.weight.device) == (placement, ranks.device)
        seed = old.seed if stays and old.seed else digest(seed, self.path)
        read, before = self._reader(ranks, seed), (self.placement, self.ranks, old)
        keep = self._keeper(ranks, storage, stays)
        shape = torch.empty((), dtype=self.dtype, device=ranks.device).expand(shard.rows, shard.width)
        new = Table(self.name, shape, seed, shard.first_row, shard.first_column, storage)
        self.placement, self.ranks, self.local = placement, ranks, new
        try:
            yield
            present = keep()
            new.weight = memory(new, present)
            if present is None:
                with progress.showing(f"Creating '{self.name}'", new.weight.nbytes), in_order():
                    if stays:
                        progress.copy(new.weight, old.weight)
                    else:
                        self._fill(shard, read, collective=not old.weight.is_meta)
                if old.weight.is_meta and placement.replicated and ranks.size > 1 and ranks.device.type == "cuda":
                    # GPUs of different models draw different numbers from one seed.
                    dist.broadcast(new.weight, 0, ranks.group)
            elif new.weight is not present:
                new.weight.copy_(present)
        except BaseException:
            self.placement, self.ranks, self.local = before
            raise
        if not stays or new.weight is not old.weight or not self.replicated:
            self.show_local()

    def _keeper(self, ranks: Ranks, storage: Storage, stays: bool) -> Callable[[], Tensor | None]:
        """Gives the present weights as the new shard, if they can be that."""
        weight = self.local.weight
        if storage is DEVICE and storage_of(weight) is DEVICE:
            # On the CPU even a table that one rank holds gets copied, to put it on huge pages, unless it is shared.
            fits = stays or (ranks.size == 1 and (weight.is_cuda or self._has_aliases()))
            return lambda: weight.to(ranks.device, self.dtype).contiguous() if fits else None
        fits = (stays or ranks.size == 1) and weight.dtype == self.dtype and weight.is_contiguous()
        return lambda: storage.adopt(weight, ranks.device) if fits else None

    def _fill(self, shard: ShardSpec, read: Callable[[int], Tensor], collective: bool) -> None:
        weight, step = self.local.weight, chunk_rows(self.width)
        for start in range(0, self.rows, step):
            low, high = max(start, shard.first_row), min(start + step, shard.first_row + shard.rows)
            if low < high or collective:
                columns = read(start)[:, shard.first_column : shard.first_column + shard.width]
                if low < high:
                    weight[low - shard.first_row : high - shard.first_row] = columns[low - start : high - start]
                    progress.advance((high - low) * shard.width * weight.element_size())

    def _reader(self, ranks: Ranks, seed: int) -> Callable[[int], Tensor]:
        """A function from a chunk's first row to the chunk, at full width."""
        old, step = self.local, chunk_rows(self.width)

        def generated(start: int) -> Tensor:
            chunk, padding = values.chunk(start), self.module.padding_idx
            if padding is not None and not self._meta_writes and start <= padding < start + step:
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
            values = InitialValues(
                self.name, self.rows, self.width, self.initializer, self._meta_writes, seed, ranks.device
            )
            return generated
        return from_first_rank if self.replicated else from_shards

    def show_local(self) -> None:
        """Point the user's parameter at the shard."""
        parameter, weight = self.parameter, self.local.weight
        parameter.grad = None
        if self.held is not None:
            self.held.disown()
        self.held = None
        if self.replicated:
            self._become_plain(weight)
            return
        assert self.ranks is not None
        self._placement_number = next(Collectives.of(self.ranks).placements)
        self.held = self._values(weight, self.width, None)
        self.held.owner = self
        swap_contents(parameter, TableTensor(self.held, parameter.requires_grad))
        parameter.__class__ = TableTensor
        vars(parameter).update(held=self.held, made_by=None, _is_param=True)

    def _become_plain(self, weight: Tensor) -> None:
        parameter = self.parameter
        if isinstance(parameter, TableTensor) or parameter.is_meta:
            swap_contents(parameter, nn.Parameter(weight, parameter.requires_grad))
            parameter.__class__ = nn.Parameter
            for name in ("held", "made_by", "_is_param", "_meta_writes"):
                vars(parameter).pop(name, None)
        else:
            parameter.data = weight

    def _values(self, local: Tensor, width: int, label: Hashable) -> Values:
        assert self.ranks is not None
        shards = self.placement.shards
        shards = shards if width == self.width else tuple(s._replace(first_column=0, width=width) for s in shards)
        spread = Spread(self.ranks, (self.rows, width), shards, self.placement.kind)
        return Values(local, spread, self.name, self.most_gather_bytes, label)

    def follow_parameter(self) -> None:
        """Take in what the user assigned to a whole table with ``weight.data = ...``."""
        if self._is_in_place():
            return
        parameter, weight = self.parameter, self.local.weight
        self.writes += 1
        if (parameter.shape, parameter.dtype, parameter.device) != (weight.shape, weight.dtype, weight.device):
            self._release()
        elif self.is_movable:
            # As in torch, the old values stay with whoever holds them.
            parameter.data = self.local.weight = parameter.data.contiguous()
        else:
            parameter.data = weight.copy_(parameter.detach())

    def take_data(self, new: Tensor) -> None:
        """The same for a sharded table."""
        old = self.held
        assert old is not None
        if isinstance(new, TableTensor) and new.held is old:
            return
        Collectives.of(old.spread.ranks).before_write(old)
        old.disown()
        if isinstance(new, TableTensor) and (new.dtype, new.device) != (old.local.dtype, old.local.device):
            swap_contents(self.parameter, TableTensor(new.held, self.parameter.requires_grad))
            vars(self.parameter).update(held=new.held)
            self._release()
            return
        if new.shape != (self.rows, self.width):
            self.held = None
            self._become_plain(new.detach()[:].clone())
            self._release()
            return
        local = old.local
        shares = isinstance(new, TableTensor) and new.held.owner is None and new.held.spread == old.spread
        if shares and isinstance(new, TableTensor) and new.held.whole is None:
            held, edit = new.held, new.held.key
            held.local = held.local.contiguous()
        else:
            held, edit = old.like(self.local_part(new.detach()).to(local, copy=True).contiguous(), None), 0
        if not self.is_movable:
            old.local, held.local = local.clone(), local.copy_(held.local)
        held.owner, self.held, self.local.weight = self, held, held.local
        vars(self.parameter).update(held=held)
        self.wrote(edit)

    def _release(self) -> None:
        self.is_released, self.parameter.grad = True, None

    def describe(self, local: Tensor, name: str) -> Tensor:
        """Optimizer state with the shard's rows, as a part of the whole table's."""
        if self.replicated:
            return local
        width = self.width if local.shape[1] == self.local.weight.shape[1] else local.shape[1]
        return TableTensor(self._values(local, width, (self.key(), name)))

    def rows_in(self, saved: Tensor) -> int:
        """How many rows saved weights or state must have. Raw ids may have been saved with another ``max_rows``."""
        return len(saved) if isinstance(self.module, DynamicTable) and saved.dim() else self.rows

    def load_state(self, local: Tensor, saved: Tensor, fill: float) -> None:
        """Fill this rank's shard of an optimizer's state. Rows that are new get ``fill``."""
        if len(saved) == self.rows:
            local.copy_(self.local_part(saved))
        else:
            move_rows(saved, local, (self.local.first_row, self.local.first_column), self.rows - 1, fill)

    def local_part(self, tensor: Tensor) -> Tensor:
        """This rank's shard of a tensor that has all of the table's rows."""
        rows, width = self.local.weight.shape
        first_row, first_column = self.local.first_row, self.local.first_column
        if tensor.shape[1] != self.width:
            first_column, width = 0, tensor.shape[1]
        if isinstance(tensor, SpreadTensor):
            holders = [(s.rank, s.first_row, s.rows) for s in tensor.shards]
            if not self.replicated and holders == [(s.rank, s.first_row, s.rows) for s in self.placement.shards]:
                return tensor.local
            tensor = tensor[:].clone()
        return tensor[first_row : first_row + rows, first_column : first_column + width]


def follow_parameters(tables: Sequence[ShardedTable]) -> None:
    """`ShardedTable.follow_parameter` for many tables, at next to no cost for each while none has moved."""
    if not are_in_place(tables):
        for table in tables:
            table.follow_parameter()


def are_in_place(tables: Sequence[ShardedTable]) -> bool:
    """Whether the parameter of every whole table still has the memory that the kernels read."""
    whole = [table for table in tables if table.held is None]
    with unguarded():
        shown = list(map(Tensor.data_ptr, [table.parameter for table in whole]))
    return shown == list(map(Tensor.data_ptr, [table.local.weight for table in whole]))
