"""Makes an ordinary optimizer's ``step()`` update the fused tables that are among its parameters."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_rec._common.profiling import span
from lightning_rec.optim.split import parts_of
from lightning_rec.strategies.fused_optim.dense import DenseGroups, DenseStep, DenseUpdates
from lightning_rec.strategies.fused_optim.gradients import Gradients
from lightning_rec.strategies.fused_optim.rules import Group, fused_step, has_fused_form
from lightning_rec.strategies.fused_optim.state import TableState, steps_taken, with_plain_entries
from lightning_rec.strategies.fused_optim.stepping import GroupSteps
from lightning_rec.strategies.fused_optim.sweep_meter import SweepMeter
from lightning_rec.strategies.fused_optim.table_gradient import TableGradient, scale_all
from lightning_rec.strategies.tables.kernels import Kernels
from lightning_rec.strategies.tables.table import ShardedTable, unguarded
from lightning_rec.tbe import scalars as step_scalars
from lightning_rec.tbe.spec import Gradient, Step

__all__ = ["FusedUpdates", "PreparedStep", "after_closure", "steps_taken", "uses"]

Use = tuple[Optimizer, Group, ShardedTable]
_Arguments = tuple[tuple[Any, ...], dict[str, Any]] | None


class PreparedStep(NamedTuple):
    """All that our kernels do in one optimizer's step."""

    optimizer: Optimizer
    groups: list[GroupSteps]
    updates: list[tuple[Gradient, Step]]
    dense_groups: DenseGroups
    dense: DenseStep | None

    def launches(self) -> object:
        """Equal for steps that differ only in their scalars."""
        steps, calls = [step for _, step in self.updates], self.dense.calls if self.dense else {}
        tensors = [
            *[gradient.table.weight for gradient, _ in self.updates],
            *chain.from_iterable([step.state for step in steps]),
            *[step.idle.stamps for step in steps if step.idle],
            *chain.from_iterable([tensors for tensors, _ in calls.values()]),
        ]
        rules = [step.rule for step in steps], {rule: rows for rule, (_, rows) in calls.items()}
        return list(map(Tensor.data_ptr, tensors)), rules, step_scalars.distinct_decays(self.updates)


def after_closure(action: Callable[[], None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    """The result for a step pre-hook that wants ``action`` to run once the gradients are there."""
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        action()
        return None

    def both() -> Any:
        loss = closure()
        action()
        return loss

    return ((args[0], both, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": both})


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
        self._groups: dict[tuple[Optimizer, int], GroupSteps] = {}
        self._dense: dict[Optimizer, DenseUpdates] = {}
        self.captured: list[tuple[PreparedStep, Tensor]] | None = None
        """While a graph is captured, steps are listed here with their scalars, and not counted."""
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
        # Some wrappers cannot take hooks.
        wanted = [part for part in parts if has_fused_form(part) or any(uses([part], self._tables))]
        for part in (part for part in wanted if part not in self._hooked):
            self._handles.append(part.register_step_pre_hook(torch.compiler.disable(self._before_step)))
            self._handles.append(part.register_step_post_hook(torch.compiler.disable(self._after_step)))
        for each in {optimizer, *wanted} - self._hooked if wanted else ():
            self._hooked.add(each)
            if hasattr(each, "_optimizer_state_dict_post_hooks"):
                self._handles.append(each.register_state_dict_post_hook(with_plain_entries, prepend=True))

    def _before_any_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        """torch runs its global hooks first, and then the optimizer's own, those that are added here included."""
        if optimizer in self._hooked:
            return None
        # One of an unknown class may be a wrapper, around the optimizer that has the table.
        if any(has_fused_form(part) or table in self._strays for part, _, table in uses([optimizer], self._tables)):
            self._hook(optimizer)
        if optimizer in self._hooked or not self._kernels.native.faults.is_late:
            return None
        return after_closure(partial(self._wait_for_faults, optimizer), args, kwargs)

    def _wait_for_faults(self, optimizer: Optimizer) -> None:
        if self.captured is not None:
            raise RuntimeError(f"{type(optimizer).__name__} has no fused form")
        self._kernels.native.faults.wait()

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

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        return after_closure(partial(self._update, optimizer), args, kwargs)

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with unguarded():
            for parameter, grad in self._hidden:
                parameter.grad = grad
        self._hidden.clear()
        self._stepped = True

    def _update_tables(self, optimizer: Optimizer) -> None:
        with torch.no_grad(), unguarded(), span("update"):
            faults, groups = self._kernels.native.faults, optimizer.param_groups
            owned = [list(filter(None, map(self._table_of.get, map(id, group["params"])))) for group in groups]
            # The loss scaler leaves unscaling and skipping to optimizers that were built with fused=True.
            grad_scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
            dense_groups = self._dense_groups(optimizer, owned)
            dense = self._dense_step(optimizer, dense_groups) if found_inf is None else "it has a loss scaler"
            if isinstance(dense, str):
                if self.captured is not None:
                    raise RuntimeError(dense)
                faults.wait()
            else:
                faults.poll()
            self._gradients.begin_update(list(chain.from_iterable(owned)))
            records = [list(filter(None, self._gradients.of(tables))) for tables in owned]
            due = list(chain.from_iterable(records))
            hidden = [record.table.parameter for record in due]
            if found_inf is None or not (due and found_inf.item()):
                if grad_scale is not None:
                    scale_all(due, grad_scale.reciprocal())
                own = [self._group_steps(optimizer, group, r) for group, r in zip(groups, records, strict=True) if r]
                steps = list(chain.from_iterable([group.prepare(self._lazy) for group in own]))
                updates = list(zip(self._gradients.final(due), steps, strict=True))
                prepared = PreparedStep(
                    optimizer, own, updates, dense_groups, None if isinstance(dense, str) else dense
                )
                self._launch(prepared)
                hidden += prepared.dense.weights() if prepared.dense else []
            # With no gradient, torch's own step passes these by.
            self._hidden = [(parameter, parameter.grad) for parameter in hidden]
            for parameter in hidden:
                parameter.grad = None

    def _dense_groups(self, optimizer: Optimizer, owned: Sequence[Sequence[ShardedTable]]) -> DenseGroups:
        if not self._kernels.defers_checks:
            return []
        fused = set(map(id, [table.parameter for tables in owned for table in tables if not table.is_released]))
        return [
            (
                group,
                [
                    (p, p.grad)
                    for p, key in zip(own, map(id, own), strict=True)
                    if key not in fused and p.grad is not None
                ],
            )
            for group in optimizer.param_groups
            for own in [group["params"]]
        ]

    def _dense_step(self, optimizer: Optimizer, groups: DenseGroups) -> DenseStep | str:
        if not self._kernels.defers_checks:
            return "a table is on FBGEMM's kernel"
        if optimizer not in self._dense:
            self._dense[optimizer] = DenseUpdates(optimizer, self._kernels.ranks.device)
        return self._dense[optimizer].prepare(groups)

    def _group_steps(self, optimizer: Optimizer, group: Group, records: Sequence[TableGradient]) -> GroupSteps:
        tables, known = [record.table for record in records], self._groups.get((optimizer, id(group)))
        if known is None or known.tables != tables:
            known = GroupSteps(optimizer, group, tables, [self._state(optimizer, table) for table in tables])
            # Loading a state dict replaces the groups.
            present = set(map(id, optimizer.param_groups))
            self._groups = {k: v for k, v in self._groups.items() if k[0] is not optimizer or k[1] in present}
            self._groups[optimizer, id(group)] = known
        return known

    def _launch(self, prepared: PreparedStep) -> None:
        optimizer, groups, updates, _, dense = prepared
        native = self._kernels.native
        scalars = step_scalars.on_device(updates, native.device, dense.steps if dense else ())
        self._kernels.update(updates, scalars)
        # A shard that got no id in this step is swept too.
        tables = chain.from_iterable([group.tables for group in groups])
        if swept := [table for table, (_, step) in zip(tables, updates, strict=True) if step.idle]:
            if optimizer not in self._meters:
                self._meters[optimizer] = SweepMeter(self._kernels.ranks, swept)
            with self._meters[optimizer].timing() if self.captured is None else nullcontext():
                native.sweep(updates, scalars)
        if dense:
            dense.launch(native, scalars, len(updates))
        if self.captured is None:
            self.count(prepared)
        else:
            self.captured.append((prepared, scalars))

    def prepare_again(self, captured: PreparedStep) -> PreparedStep | None:
        """The next step on the same gradients, or None if it needs other launches than that one."""
        optimizer, groups, updates, dense_groups, _ = captured
        present = set(map(id, optimizer.param_groups))
        if not present.issuperset(map(id, [group for group, _ in dense_groups])):
            return None
        with torch.no_grad(), unguarded():
            steps = chain.from_iterable([group.prepare(self._lazy) for group in groups])
            dense = self._dense_step(optimizer, dense_groups)
        again = list(zip([gradient for gradient, _ in updates], steps, strict=True))
        return None if isinstance(dense, str) else captured._replace(updates=again, dense=dense)

    def count(self, prepared: PreparedStep) -> None:
        """Call once for each step that has been launched or replayed."""
        undos = [group.count() for group in prepared.groups]
        undos += [self._dense[prepared.optimizer].count(prepared.dense)] if prepared.dense else []
        for undo in undos:
            self._kernels.native.faults.if_skipped(undo)
