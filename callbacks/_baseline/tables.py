"""The reference model's form of a table that is fused or too big to copy: only the rows that one step looks up."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, SparseAdam

from lightning_rec._common.ranks import Ranks
from lightning_rec._common.tables import TableModule, find_tables
from lightning_rec._compat.torchrec import is_a
from lightning_rec.optim import RowWiseAdagrad
from lightning_rec.optim.split import parts_of
from lightning_rec.strategies import RecShardedStrategy
from lightning_rec.strategies.lookup.modules import attachment_of

_SAMPLED_ROWS = 256
# A subclass may do anything in its step, so these are matched by exact class.
_BY_ROWS = SGD, Adagrad, Adam, AdamW, SparseAdam, RowWiseAdagrad


class WithheldWeight(Tensor):
    """The reference model's weight for a table that it has no copy of. It has a shape, and no values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_param = True
    refusal: str

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight = next(leaf for leaf in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        name = func.overloadpacket.__name__
        if not (name.startswith("new_") or name.endswith("_like")):
            raise RuntimeError(weight.refusal)
        alike = torch.empty((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
        return func(alike, *args[1:], **kwargs or {})


class Held(NamedTuple):
    """The rows of a table that one step is compared at."""

    ids: Tensor
    looked_up: Tensor
    recorded: Tensor
    """Which go into a record. They are part of its format, wherever idle rows move."""


class RowTable:
    """Reads rows from the run's table, wherever they are, and looks them up with torch's own functions."""

    def __init__(self, name: str, module: TableModule, ranks: Ranks, small: bool, in_collection: bool) -> None:
        attachment = attachment_of(module)
        self.name, self.module, self._ranks, self._small = name, module, ranks, small
        self._sharded = None if attachment is None else attachment.table
        self.fused = self._sharded is not None
        self.whole = self._sharded is None or self._sharded.replicated
        self.output_dtype = torch.float32 if self.fused and in_collection else module.weight.dtype
        self._lookups: list[tuple[Tensor, Tensor]] = []
        self._previous = self._older = torch.empty(0, dtype=torch.int64, device=ranks.device)
        self._generator = torch.Generator().manual_seed(0)

    @property
    def lazy(self) -> bool:
        """Whether only the rows that were looked up are updated."""
        return self.module.sparse if self._sharded is None else self._sharded.lazy

    def begin_step(self) -> Tensor:
        """Returns what the reference model finds in ``weight``."""
        self._lookups, weight = [], self.module.weight
        if self._small:
            rows = torch.arange(len(weight), device=weight.device)
            values = weight.detach().clone() if self.whole else self.read(rows).to(weight.dtype)
            self._weight: Tensor = nn.Parameter(values, weight.requires_grad)
            return self._weight
        shape = weight.shape
        self._weight = withheld = WithheldWeight._make_wrapper_subclass(
            WithheldWeight, shape, dtype=weight.dtype, device=weight.device, requires_grad=weight.requires_grad
        )
        withheld.refusal = (
            f"The step uses the weight of table '{self.name}' directly, but BaselineComparison keeps only the rows "
            "that are looked up. Raise its `max_table_copy_mb` until that table fits."
        )
        return withheld

    def read(self, ids: Tensor, state: Tensor | None = None) -> Tensor:
        """Those rows of the weight, or of a state tensor. Collective: every rank gives the same ids."""
        table = self._sharded
        if table is None:
            return (self.module.weight.detach() if state is None else state)[ids]
        local = table.local.weight if state is None else state
        width = table.width if table.placement.splits_columns else local.shape[1]
        first_row, first_column = table.local.first_row, table.local.first_column
        held = (ids >= first_row) & (ids < first_row + len(local))
        rows = torch.zeros(len(ids), width, device=ids.device, dtype=torch.float32)
        rows[held, first_column : first_column + local.shape[1]] = local[ids[held] - first_row].float()
        return rows if table.replicated else self._ranks.sum(rows)

    def fetch(self, input: Tensor, tables: Sequence["RowTable"]) -> tuple[Tensor, Tensor, int | None]:
        """A table of just the rows that ``input`` names, its ids in that table, and the padding row there."""
        ids, positions = input.long().unique(return_inverse=True)
        # The run's own lookup comes next, and reports an id that is out of range.
        valid = ids.clamp(0, len(self._weight) - 1)
        if self._small:
            rows = self._weight.detach()[valid].float()
        elif not self.whole:
            everyones, rows = _exchange(tables, self._ranks, (self.name, valid.cpu()))[self.name]
            rows = rows[torch.searchsorted(everyones, valid)]
        else:
            rows = self.read(valid)
        if torch.is_grad_enabled() and self._weight.requires_grad:
            self._lookups.append((ids, rows.requires_grad_()))
        padding = self.module.padding_idx
        padded = padding is not None and bool((ids == padding).any())
        return rows, positions, int(torch.searchsorted(ids, padding)) if padded else None  # type: ignore[arg-type]

    def look_up(
        self, rows: Tensor, positions: Tensor, padding: int | None, offsets: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        module = self.module
        if isinstance(module, nn.Embedding):
            return functional.embedding(positions, rows, padding).to(self.output_dtype)
        # Torch's kernel would read out of bounds.
        if offsets is not None and bool((offsets.diff() < 0).any() | (offsets > positions.numel()).any()):
            raise ValueError(f"Table '{self.name}' got offsets that fall, or that go past its {len(positions)} ids.")
        return functional.embedding_bag(
            positions,
            # Torch refuses a table of no rows, which is what a batch of empty bags leaves.
            rows if len(rows) else functional.pad(rows, (0, 0, 0, 1)),
            None if offsets is None else offsets.long(),
            mode=module.mode,
            per_sample_weights=None if weights is None else weights.to(rows.dtype),
            include_last_offset=module.include_last_offset,
            padding_idx=padding,
        ).to(self.output_dtype)

    def _dense_gradient(self, lookups: list[tuple[Tensor, Tensor]], hooks: list[Any]) -> tuple[Tensor, Tensor]:
        """For a weight that the step uses directly, or that has hooks."""
        direct, self._weight.grad = self._weight.grad, None
        dense = torch.zeros_like(self._weight, dtype=torch.float32) if direct is None else direct.float()
        for ids, grad in lookups:
            dense.index_add_(0, ids, grad)
        for hook in hooks:
            dense = dense if (changed := hook(dense)) is None else changed
        rows = dense.any(dim=1).nonzero()[:, 0] if self.lazy else torch.arange(len(dense), device=dense.device)
        return rows, dense[rows]

    def take_gradient(self, recording: bool) -> tuple[Held, Tensor | None]:
        """The rows to compare, and their gradient summed over the ranks.

        Beside those that any rank looked up, they are samples of the last step's, of older steps' and of the whole
        table, which show what becomes of idle rows.
        """
        lookups = [(ids, rows.grad) for ids, rows in self._lookups if rows.grad is not None]
        self._lookups, hooks = [], list((self.module.weight._backward_hooks or {}).values())
        if self._small and (self._weight.grad is not None or (hooks and lookups)):
            lookups = [self._dense_gradient(lookups, hooks)]
        own = torch.cat([self._previous[:0], *(ids for ids, _ in lookups)])
        everyones = self._ranks.gather((own.cpu(), bool(lookups)))
        touched = torch.cat([ids for ids, _ in everyones]).to(own.device).unique()
        size, padding = len(self._weight), self.module.padding_idx
        anywhere = torch.randint(max(size, 1), (min(size, _SAMPLED_ROWS),), generator=self._generator, device="cpu")
        if recording and self._small and not self.lazy:
            # Other strategies copy this table, and record all of it.
            anywhere = torch.arange(size, device="cpu")
        recorded = torch.cat([touched, _sample(self._previous), anywhere.to(own.device)])
        ids = torch.cat([recorded, self._older]).unique()
        self._previous, self._older = touched, _sample(torch.cat([self._older, _sample(self._previous)]))
        looked_up = torch.isin(ids, touched if padding is None else touched[touched != padding % size])
        held = Held(ids, looked_up, torch.isin(ids, recorded))
        if not any(has_gradient for _, has_gradient in everyones):
            return held, None
        dtype = torch.float32 if self.fused else self.module.weight.dtype
        gradient = torch.zeros(len(ids), self.module.embedding_dim, dtype=dtype, device=ids.device)
        for rows, grad in lookups:
            gradient[torch.searchsorted(ids, rows)] += grad
        return held, self._ranks.sum(gradient)


def _sample(ids: Tensor) -> Tensor:
    return ids[:: len(ids) // _SAMPLED_ROWS + 1]


def serve_rows(tables: Sequence[RowTable], ranks: Ranks) -> None:
    """Answer the ranks that make more lookups than this one did, until all have finished."""
    while not all(table.whole for table in tables) and _exchange(tables, ranks, None):
        pass


def _exchange(
    tables: Sequence[RowTable], ranks: Ranks, request: tuple[str, Tensor] | None
) -> dict[str, tuple[Tensor, Tensor]]:
    """The sorted ids that any rank asks of each table, and their rows. Ranks may ask different tables, or none."""
    requests, answers = [each for each in ranks.gather(request) if each is not None], {}
    for table in tables:
        if wanted := [ids for name, ids in requests if name == table.name]:
            ids = torch.cat(wanted).to(ranks.device).unique()
            answers[table.name] = ids, table.read(ids)
    return answers


def row_tables(
    model: nn.Module, strategy: object, optimizers: Sequence[Optimizer], ranks: Ranks, copy_bytes: float
) -> list[RowTable]:
    """The tables that the reference model holds by rows. It copies the others, and treats them as dense layers."""
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    found = []
    for _, name, module, config in sorted(find_tables(model), key=lambda table: _bytes(table.module)):
        copy_bytes -= _bytes(module)
        # What rec_sharded left unfused is usually read directly, and has a gradient of its own size already.
        by_rows = attachment_of(module) is not None or (
            copy_bytes < 0
            and not isinstance(strategy, RecShardedStrategy)
            and owners[id(module.weight)] == 1
            and _rows_are_independent(module, optimizers)
        )
        if by_rows:
            found.append(RowTable(name, module, ranks, copy_bytes >= 0, config is not None))
    return found


def _bytes(module: TableModule) -> int:
    return module.weight.numel() * module.weight.element_size()


def _rows_are_independent(module: TableModule, optimizers: Sequence[Optimizer]) -> bool:
    stock = type(module).forward in (nn.Embedding.forward, nn.EmbeddingBag.forward) and "forward" not in vars(module)
    plain = stock and isinstance(module.weight, nn.Parameter) and not module.weight._backward_hooks
    if not plain or module.max_norm is not None or module.scale_grad_by_freq:
        return False
    # Momentum on sparse gradients is a sparse tensor of every row seen so far.
    return not any(
        not (type(optimizer) in _BY_ROWS or is_a(optimizer, "RowWiseAdagrad", module="torchrec.optim"))
        or group.get("amsgrad")
        or (module.sparse and group.get("momentum"))
        for optimizer in parts_of(optimizers)
        for group in optimizer.param_groups
        if any(weight is module.weight for weight in group["params"])
    )
