"""The reference model's form of a table that is fused or too big to copy: only the rows that one step looks up."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from lightning_rec._common.ranks import Ranks
from lightning_rec._common.tables import TableModule, find_tables
from lightning_rec.optim.split import parts_of
from lightning_rec.strategies import RecShardedStrategy
from lightning_rec.strategies.fused_optim.rules import no_fused_form
from lightning_rec.strategies.lookup.modules import attachment_of
from lightning_rec.strategies.tables.table import ShardParameter

_SAMPLED_ROWS = 256


class _Withheld(ShardParameter):
    """The reference model's weight for a table that it has no copy of."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return super().__torch_function__(func, types, args, kwargs)
        except RuntimeError:
            leaves = torch.utils._pytree.tree_leaves((args, kwargs))
            name = next(leaf.table_name for leaf in leaves if isinstance(leaf, cls))
            raise RuntimeError(
                f"The step uses the weight of table '{name}' directly, but BaselineComparison keeps only the "
                "rows that are looked up. Raise its `max_table_copy_mb` until that table fits."
            ) from None


class RowTable:
    """Reads rows from the run's table, wherever they are, and looks them up with torch's own functions."""

    def __init__(self, name: str, module: TableModule, ranks: Ranks, copied: bool, in_collection: bool) -> None:
        attachment = attachment_of(module)
        self.name, self.module, self._ranks, self._copied = name, module, ranks, copied
        self._sharded = None if attachment is None else attachment.table
        self.fused = self._sharded is not None
        self.lazy = self.fused or module.sparse
        """Whether only the rows that were looked up are updated."""
        self.output_dtype = torch.float32 if self.fused and in_collection else module.weight.dtype
        self._lookups: list[tuple[Tensor, Tensor]] = []
        self._earlier = torch.empty(0, dtype=torch.int64, device=ranks.device)
        self._generator = torch.Generator().manual_seed(0)

    @property
    def _whole(self) -> bool:
        return self._sharded is None or self._sharded.replicated

    def stand_in(self) -> Tensor:
        """What the reference model's step finds in ``weight``."""
        weight = self.module.weight
        if self._copied and self._whole:
            return nn.Parameter(weight.detach().clone(), weight.requires_grad)
        shape = self.module.num_embeddings, self.module.embedding_dim
        withheld = _Withheld(torch.empty((), dtype=weight.dtype, device=weight.device).expand(shape))
        withheld.table_name = self.name
        return withheld.requires_grad_(weight.requires_grad)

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

    def fetch(self, input: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """A table of just the rows that ``input`` names, its ids in that table, and the padding row there."""
        ids, positions = input.long().unique(return_inverse=True)
        wanted = ids if self._whole else _union(self._ranks, ids)
        rows = self.read(wanted)[torch.searchsorted(wanted, ids)]
        if torch.is_grad_enabled() and self.module.weight.requires_grad:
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

    def take_gradient(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The ids to compare, which of them any rank looked up, and their gradient summed over the ranks.

        The others are a sample of the last step's rows and of the whole table, to see what becomes of idle
        rows.
        """
        lookups = [(ids, rows.grad) for ids, rows in self._lookups if rows.grad is not None]
        self._lookups = []
        touched = _union(self._ranks, torch.cat([self._earlier[:0], *(ids for ids, _ in lookups)]))
        size, padding = self.module.num_embeddings, self.module.padding_idx
        anywhere = torch.randint(max(size, 1), (min(size, _SAMPLED_ROWS),), generator=self._generator, device="cpu")
        earlier = self._earlier[:: len(self._earlier) // _SAMPLED_ROWS + 1]
        compared = torch.cat([touched, earlier, anywhere.to(touched.device)]).unique()
        self._earlier = touched
        looked_up = torch.isin(compared, touched if padding is None else touched[touched != padding])
        if not any(self._ranks.gather(bool(lookups))):
            return compared, looked_up, None
        dtype = torch.float32 if self.fused else self.module.weight.dtype
        gradient = torch.zeros(len(compared), self.module.embedding_dim, dtype=dtype, device=compared.device)
        for ids, grad in lookups:
            gradient[torch.searchsorted(compared, ids)] += grad
        return compared, looked_up, self._ranks.sum(gradient)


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


def _union(ranks: Ranks, ids: Tensor) -> Tensor:
    """The sorted ids that any rank has."""
    everyones = [ids] if ranks.size == 1 else ranks.gather(ids.cpu())
    distinct: Tensor = torch.cat(everyones).to(ranks.device).unique()
    return distinct


def _bytes(module: TableModule) -> int:
    return module.num_embeddings * module.embedding_dim * module.weight.element_size()


def _rows_are_independent(module: TableModule, optimizers: Sequence[Optimizer]) -> bool:
    stock = type(module).forward in (nn.Embedding.forward, nn.EmbeddingBag.forward) and "forward" not in vars(module)
    plain = stock and isinstance(module.weight, nn.Parameter) and not module.weight._backward_hooks
    if not plain or module.max_norm is not None or module.scale_grad_by_freq:
        return False
    # Momentum on sparse gradients is a sparse tensor of every row seen so far.
    return not any(
        no_fused_form(optimizer, group) or (module.sparse and group.get("momentum"))
        for optimizer in parts_of(optimizers)
        for group in optimizer.param_groups
        if any(weight is module.weight for weight in group["params"])
    )
