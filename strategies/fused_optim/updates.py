"""Makes an ordinary optimizer's ``step()`` update the fused tables that are among its parameters."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rec.optim.split import parts_of
from lightning_rec.strategies.fused_optim.gradients import Gradients
from lightning_rec.strategies.fused_optim.rules import STATE_NAMES, Group, fused_step, no_fused_form, state_width
from lightning_rec.strategies.tables.kernels import Kernels
from lightning_rec.strategies.tables.table import ShardedTable, unguarded
from lightning_rec.tbe.spec import Rule, Step
from lightning_rec.tbe.storage import allocate

Use = tuple[Optimizer, Group, ShardedTable]


def uses(optimizers: Iterable[Optimizer], tables: Iterable[ShardedTable]) -> Iterator[Use]:
    """Each place where a table is in a parameter group."""
    table_of = {id(table.parameter): table for table in tables}
    for optimizer in parts_of(optimizers):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) in table_of:
                    yield optimizer, group, table_of[id(parameter)]


def steps_taken(state: dict[str, Any]) -> int:
    """torch's SGD keeps no count, and has a momentum buffer only once it has stepped."""
    return int(state.get("step", state.get("momentum_buffer") is not None))


class FusedUpdates:
    """Hooks into each optimizer's step, and leaves its parameter groups as they are.

    The groups are read anew at every step, so schedulers, and groups that are added later, need nothing more. The
    tables' state lives in ``optimizer.state`` under torch's names, in fp32 and in the shape of this rank's shard.
    """

    def __init__(
        self, optimizers: Sequence[Optimizer], tables: Sequence[ShardedTable], kernels: Kernels, gradients: Gradients
    ) -> None:
        self._optimizers, self._tables = list(parts_of(optimizers)), tables
        self._table_of = {id(table.parameter): table for table in tables}
        self._kernels, self._gradients = kernels, gradients
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._adopted: dict[tuple[Optimizer, ShardedTable, str], Tensor] = {}
        self._strays = self._unowned()
        self._handles = [optimizer.register_step_pre_hook(self._before_step) for optimizer in self._optimizers]
        self._handles += [optimizer.register_step_post_hook(self._after_step) for optimizer in self._optimizers]
        for optimizer, group, table in uses(optimizers, tables):
            if table.parameter.requires_grad:
                self.state(optimizer, group, table)

    def _unowned(self) -> set[ShardedTable]:
        return set(self._tables) - {table for _, _, table in uses(self._optimizers, self._tables)}

    def serves(self, optimizers: Sequence[Optimizer]) -> bool:
        return list(parts_of(optimizers)) == self._optimizers

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def state(self, optimizer: Optimizer, group: Group, table: ShardedTable, rule: Rule | None = None) -> list[Tensor]:
        """The table's state tensors. Makes those that are missing, and takes in those that someone else put there."""
        rule = fused_step(optimizer, group).rule if rule is None else rule
        state = optimizer.state[table.parameter]
        if not isinstance(state.get("step"), Tensor):
            taken = steps_taken(state)
            state["step"] = taken if isinstance(optimizer, torch.optim.SparseAdam) else torch.tensor(float(taken))
        tensors = []
        for index, name in enumerate(STATE_NAMES[rule]):
            given = state.get(name)
            if given is None or given is not self._adopted.get((optimizer, table, name)):
                tensor = self._storage(table, rule, index, given)
                if given is None:
                    tensor.fill_(group.get("initial_accumulator_value", 0.0))
                elif given is not tensor:
                    tensor.copy_(given if given.shape == tensor.shape else table.local_part(given))
                given = state[name] = self._adopted[optimizer, table, name] = tensor
            tensors.append(given)
        return tensors

    def _storage(self, table: ShardedTable, rule: Rule, index: int, given: Tensor | None) -> Tensor:
        weight = table.local.weight
        shape = len(weight), state_width(rule, weight.shape[1])
        if fixed := self._kernels.owner(table.local).state(table.local, rule):
            return fixed[index]
        fits = type(given) is Tensor and (given.shape, given.dtype, given.device) == (
            shape,
            torch.float32,
            weight.device,
        )
        return given.contiguous() if given is not None and fits else allocate(shape, torch.float32, weight.device)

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
        if self._strays:
            # No `zero_grad()` will ever drop the lookups of a table that no optimizer has.
            self._strays = self._unowned()
            for table in self._strays:
                table.parameter.grad = None

    def _update(self, optimizer: Optimizer) -> None:
        with torch.no_grad(), unguarded():
            self._update_tables(optimizer)

    def _update_tables(self, optimizer: Optimizer) -> None:
        self._kernels.native.faults.wait()
        table_of, exists = self._table_of.get, self._gradients.exists
        groups = [
            (group, [table for p in group["params"] if (table := table_of(id(p))) and exists(table)])
            for group in optimizer.param_groups
        ]
        due = [table for _, tables in groups for table in tables]
        if not due:
            return
        # The loss scaler leaves unscaling and skipping to optimizers that were built with fused=True.
        grad_scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        if found_inf is None or not found_inf.item():
            if grad_scale is not None:
                for table in due:
                    self._gradients.scale(table, grad_scale.reciprocal())
            steps = [step for group, tables in groups if tables for step in self._next_steps(optimizer, group, tables)]
            self._kernels.update(zip(self._gradients.final(due), steps, strict=True))
            self._gradients.version += 1
        # With no gradient, torch's own step passes the tables by.
        self._hidden = [(table.parameter, table.parameter.grad) for table in due]
        for parameter, _ in self._hidden:
            parameter.grad = None

    def _next_steps(self, optimizer: Optimizer, group: Group, tables: Sequence[ShardedTable]) -> list[Step]:
        """Count a step for each table. This runs for every table at every step, so it shares what it can."""
        if obstacle := no_fused_form(optimizer, group):
            raise _unplanned(tables[0], obstacle)
        shared: dict[int, Step] = {}
        steps, states = [], [optimizer.state[table.parameter] for table in tables]
        for table, state in zip(tables, states, strict=True):
            table.follow_parameter()
            number = steps_taken(state) + 1
            if number not in shared:
                shared[number] = fused_step(optimizer, group, number)
            rule, coefficients, _, _ = shared[number]
            tensors = self.state(optimizer, group, table, rule)
            if rule is Rule.ROW_WISE_ADAGRAD:
                if table.placement.splits_columns:
                    raise _unplanned(table, "row-wise Adagrad on a column-wise table")
                tensors = [tensors[0].view(-1)]
            steps.append(Step(rule, coefficients, tuple(tensors), number))
        if isinstance(optimizer, torch.optim.SparseAdam):
            for state in states:
                state["step"] += 1
        else:
            torch._foreach_add_([state["step"] for state in states], 1)
        return steps


def _unplanned(table: ShardedTable, obstacle: str) -> ValueError:
    return ValueError(
        f"Table '{table.name}' was planned as fused, but is now to be updated by {obstacle}, which has no fused "
        "form. Give the table its optimizer in configure_optimizers(), so that the plan allows for it."
    )
