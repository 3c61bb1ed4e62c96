"""Makes an ordinary optimizer's ``step()`` update the fused tables that are among its parameters."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_rec.optim.split import parts_of
from lightning_rec.strategies.fused_optim.gradients import Gradients
from lightning_rec.strategies.fused_optim.rules import Group, fused_step, has_fused_form, no_fused_form, only_lazy
from lightning_rec.strategies.fused_optim.state import TableState, steps_taken, with_plain_entries
from lightning_rec.strategies.fused_optim.sweep_meter import SweepMeter
from lightning_rec.strategies.tables.kernels import Kernels
from lightning_rec.strategies.tables.table import ShardedTable, unguarded
from lightning_rec.tbe.idle import needs_sweep
from lightning_rec.tbe.spec import Gradient, Rule, Step

__all__ = ["FusedUpdates", "steps_taken", "uses"]

Use = tuple[Optimizer, Group, ShardedTable]


def uses(optimizers: Iterable[Optimizer], tables: Iterable[ShardedTable]) -> Iterator[Use]:
    """Each place where a table is in a parameter group."""
    table_of = {id(table.parameter): table for table in tables}
    for optimizer in parts_of(optimizers):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) in table_of:
                    yield optimizer, group, table_of[id(parameter)]


class FusedUpdates:
    """Hooks into each optimizer's step, and leaves its parameter groups as they are.

    The groups are read anew at every step, so schedulers, and groups that are added later, need nothing more. An
    optimizer that Lightning does not know of is taken in at its first step.

    Args:
        lazy: The tables that are lazy whatever their optimizer is. It may grow.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        tables: Sequence[ShardedTable],
        kernels: Kernels,
        gradients: Gradients,
        lazy: Container[ShardedTable],
    ) -> None:
        self._given, self._tables, self._lazy = list(parts_of(optimizers)), tables, lazy
        self._table_of = {id(table.parameter): table for table in tables}
        self._kernels, self._gradients = kernels, gradients
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._states: dict[ShardedTable, dict[Optimizer, TableState]] = {table: {} for table in tables}
        self._meters: dict[Optimizer, SweepMeter] = {}
        self._hooked: set[Optimizer] = set()
        self._stepped = False
        # Dynamo meets the hooks in a compiled step, and cannot trace a recorded gradient.
        self._update = torch.compiler.disable(self._update_tables)
        self._handles = [register_optimizer_step_pre_hook(torch.compiler.disable(self._before_any_step))]
        for optimizer in optimizers:
            self._hook(optimizer)
        self._strays = self._unowned()
        for optimizer, group, table in uses(optimizers, tables):
            # Now, so that a lack of memory shows at once. A momentum buffer must not exist before its first step.
            if table.parameter.requires_grad and not isinstance(optimizer, torch.optim.SGD):
                self.state(optimizer, group, table)

    def _hook(self, optimizer: Optimizer) -> None:
        parts = list(parts_of([optimizer]))
        # Some wrappers, such as TorchRec's, cannot take hooks.
        wanted = [part for part in parts if has_fused_form(part) or any(uses([part], self._tables))]
        for part in (part for part in wanted if part not in self._hooked):
            self._handles.append(part.register_step_pre_hook(torch.compiler.disable(self._before_step)))
            self._handles.append(part.register_step_post_hook(torch.compiler.disable(self._after_step)))
        for each in {optimizer, *wanted} - self._hooked if wanted else ():
            self._hooked.add(each)
            if hasattr(each, "_optimizer_state_dict_post_hooks"):
                self._handles.append(each.register_state_dict_post_hook(with_plain_entries, prepend=True))

    def _before_any_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """torch runs its global hooks first, and then the optimizer's own, those that are added here included."""
        if optimizer in self._hooked:
            return
        # One of an unknown class may be a wrapper, around the optimizer that has the table.
        if any(has_fused_form(part) or table in self._strays for part, _, table in uses([optimizer], self._tables)):
            self._hook(optimizer)

    def _unowned(self) -> set[ShardedTable]:
        return set(self._tables) - {table for _, _, table in uses(self._hooked, self._tables)}

    def compact_stray_gradients(self) -> None:
        """Call before each batch. Nothing may ever zero the gradient of a table that no optimizer has."""
        if self._strays and self._stepped:
            self._strays, self._stepped = self._unowned(), False
            for record in filter(None, map(self._gradients.current, self._strays)):
                record.compact()

    def serves(self, optimizers: Sequence[Optimizer]) -> bool:
        return list(parts_of(optimizers)) == self._given

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for states in self._states.values():
            for state in states.values():
                state.stop_sweeping()

    def state(self, optimizer: Optimizer, group: Group, table: ShardedTable) -> list[Tensor]:
        """The table's state tensors, up to date. Makes those that are missing."""
        state = self._state(optimizer, table)
        state.settle()
        return list(state.tensors(group, fused_step(optimizer, group).rule))

    def _state(self, optimizer: Optimizer, table: ShardedTable) -> TableState:
        states = self._states[table]
        if optimizer not in states:
            # A backend has memory for the state of one optimizer.
            backend = self._kernels.native if states else self._kernels.owner(table.local)
            states[optimizer] = TableState(optimizer, table, backend)
        return states[optimizer]

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._update(optimizer)
            return None

        def closure_then_update() -> Any:
            loss = closure()
            self._update(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_update, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_update}

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with unguarded():
            for parameter, grad in self._hidden:
                parameter.grad = grad
        self._hidden.clear()
        self._stepped = True

    def _update_tables(self, optimizer: Optimizer) -> None:
        with torch.no_grad(), unguarded():
            self._kernels.native.faults.wait()
            table_of, exists = self._table_of.get, self._gradients.exists
            own = (table_of(id(p)) for group in optimizer.param_groups for p in group["params"])
            self._gradients.begin_update(list(filter(None, own)))
            groups = [
                (group, [table for p in group["params"] if (table := table_of(id(p))) and exists(table)])
                for group in optimizer.param_groups
            ]
            due = [table for _, tables in groups for table in tables]
            # The loss scaler leaves unscaling and skipping to optimizers that were built with fused=True.
            grad_scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
            if due and (found_inf is None or not found_inf.item()):
                if grad_scale is not None:
                    for table in due:
                        self._gradients.scale(table, grad_scale.reciprocal())
                gradients = self._gradients.final(due)
                steps = [step for group, tables in groups if tables for step in self._steps(optimizer, group, tables)]
                self._apply(optimizer, due, list(zip(gradients, steps, strict=True)))
            # With no gradient, torch's own step passes the tables by.
            self._hidden = [(table.parameter, table.parameter.grad) for table in due]
            for parameter, _ in self._hidden:
                parameter.grad = None

    def _apply(self, optimizer: Optimizer, due: list[ShardedTable], updates: list[tuple[Gradient, Step]]) -> None:
        self._kernels.update(updates)
        # A shard that got no id in this step is swept too.
        swept = {table: update for table, update in zip(due, updates, strict=True) if update[1].idle}
        if not swept:
            return
        if optimizer not in self._meters:
            self._meters[optimizer] = SweepMeter(self._kernels.ranks, list(swept))
        with self._meters[optimizer].timing():
            self._kernels.native.sweep(list(swept.values()))

    def _steps(self, optimizer: Optimizer, group: Group, tables: Sequence[ShardedTable]) -> list[Step]:
        """Count a step for each table. This runs for every table at every step, so it shares what it can."""
        if obstacle := no_fused_form(optimizer, group):
            raise _unplanned(tables[0], obstacle)
        lazy_if_sparse = [only_lazy(optimizer, group, sparse) for sparse in (False, True)]
        has_momentum, entries = bool(group.get("momentum")), [optimizer.state[table.parameter] for table in tables]
        shared: dict[tuple[int, bool, bool], tuple[Step, bool]] = {}
        steps = []
        for table, entry in zip(tables, entries, strict=True):
            table.follow_parameter()
            table.lazy = table in self._lazy or lazy_if_sparse[table.module.sparse]
            key = steps_taken(entry) + 1, table.lazy, has_momentum and dict.get(entry, "momentum_buffer") is None
            if key not in shared:
                step = fused_step(optimizer, group, *key)
                shared[key] = step, not table.lazy and needs_sweep(step.rule, step.coefficients)
            step, sweeps = shared[key]
            if step.rule is Rule.ROW_WISE_ADAGRAD and table.placement.splits_columns:
                raise _unplanned(table, "row-wise Adagrad on a column-wise table")
            state = self._state(optimizer, table)
            step = Step(step.rule, step.coefficients, state.tensors(group, step.rule), step.number)
            if sweeps:
                step = step._replace(idle=state.idle(step))
            elif state.idle_rows:
                state.stop_sweeping()
            steps.append(step)
        if isinstance(optimizer, torch.optim.SparseAdam):
            for entry in entries:
                entry["step"] += 1
        else:
            torch._foreach_add_([entry["step"] for entry in entries], 1)
        return steps


def _unplanned(table: ShardedTable, obstacle: str) -> ValueError:
    return ValueError(
        f"Table '{table.name}' was planned as fused, but is now to be updated by {obstacle}, which has no fused "
        "form. Give the table its optimizer in configure_optimizers(), so that the plan allows for it."
    )
