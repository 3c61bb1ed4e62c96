"""Works out the next step of the fused tables in one parameter group.

This runs at every step, for any number of tables. So it compares whole lists with what they were a step ago, and turns
to single tables only when something has changed.
"""

from collections.abc import Callable, Container, Sequence
from itertools import repeat
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_rec.strategies.fused_optim.rules import STATE_NAMES, Group, fused_step, no_fused_form, only_lazy
from lightning_rec.strategies.fused_optim.state import SettledOnUse, TableState
from lightning_rec.strategies.tables.table import ShardedTable, follow_parameters
from lightning_rec.tbe import idle
from lightning_rec.tbe.spec import Rule, Step


class GroupSteps:
    """For those tables of a group that have a gradient. ``states`` are theirs."""

    def __init__(
        self, optimizer: Optimizer, group: Group, tables: Sequence[ShardedTable], states: Sequence[TableState]
    ) -> None:
        self.optimizer, self.group, self.tables, self._states = optimizer, group, tables, states
        self._standing: object = None
        self._entries: list[dict[str, Any]] = []
        self._swept: tuple[list[idle.IdleRows], list[Step]] = [], []

    def prepare(self, asked_lazy: Container[ShardedTable]) -> list[Step]:
        """Nothing is counted yet, so this may be done again."""
        optimizer, group = self.optimizer, self.group
        if obstacle := no_fused_form(optimizer, group):
            raise _unplanned(self.tables[0], obstacle)
        follow_parameters(self.tables)
        rule = fused_step(optimizer, group).rule
        if self._standing != self._stand(rule)[0]:
            self._take_in(rule)
        lazy_if_sparse = [only_lazy(optimizer, group, sparse) for sparse in (False, True)]
        for table in self.tables:
            table.lazy = table in asked_lazy or lazy_if_sparse[table.module.sparse]
        taken = map(int, map(dict.get, self._entries, repeat("step"), repeat(0)))
        keys = [(n + 1, t.lazy, s.no_momentum_yet) for n, t, s in zip(taken, self.tables, self._states, strict=True)]
        shared = {key: fused_step(optimizer, group, *key) for key in set(keys)}
        sweeps = {key: not key[1] and idle.needs_sweep(rule, step.coefficients) for key, step in shared.items()}
        steps = [
            Step(rule, shared[key].coefficients, state, key[0]) for key, state in zip(keys, self._tensors, strict=True)
        ]
        for key, state, entry in zip(keys, self._states, self._entries, strict=True):
            if sweeps[key] and (state.idle_rows is None or type(entry) is not SettledOnUse):
                state.start_sweeping()
            elif state.idle_rows is not None and not sweeps[key]:
                state.stop_sweeping()
        self._swept = (
            [state.idle_rows for state in self._states if state.idle_rows],
            [step for step, state in zip(steps, self._states, strict=True) if state.idle_rows],
        )
        if self._swept[0]:
            idle.prepare(*self._swept)
        return steps

    def count(self) -> Callable[[], None]:
        """Count the prepared step, once it has been launched. Returns what takes that back."""
        for state in self._states:
            state.no_momentum_yet = False
        undo_sweep = idle.count(*self._swept)
        self._add(1)

        def undo() -> None:
            undo_sweep()
            self._add(-1)

        return undo

    def _add(self, steps: int) -> None:
        if isinstance(self.optimizer, torch.optim.SparseAdam):
            for entry in self._entries:
                entry["step"] += steps
        elif self._counters:
            # A Python number would be made into a tensor anew for each counter.
            torch._foreach_add_(self._counters, torch.ones_like(self._counters[0]), alpha=steps)

    def _stand(self, rule: Rule) -> tuple[object, object]:
        """What changes when anyone replaces an entry of the optimizer's state or a tensor in one, and those."""
        counted = () if isinstance(self.optimizer, torch.optim.SparseAdam) else ("step",)
        held = [list(map(dict.get, self._entries, repeat(name))) for name in (*counted, *STATE_NAMES[rule])]
        held.append(list(self.optimizer.state.values()))
        return (rule, [list(map(id, values)) for values in held]), held

    def _take_in(self, rule: Rule) -> None:
        for table, state in zip(self.tables, self._states, strict=True):
            if rule is Rule.ROW_WISE_ADAGRAD and table.placement.splits_columns:
                raise _unplanned(table, "row-wise Adagrad on a column-wise table")
            lacks_buffer = dict.get(self.optimizer.state[table.parameter], "momentum_buffer") is None
            state.no_momentum_yet |= bool(self.group.get("momentum")) and lacks_buffer
        self._tensors = [state.tensors(self.group, rule) for state in self._states]
        self._entries = [self.optimizer.state[table.parameter] for table in self.tables]
        counters = map(dict.get, self._entries, repeat("step"))
        self._counters = [counter for counter in counters if isinstance(counter, torch.Tensor)]
        # What is held keeps its identity from being used again.
        self._standing, self._held = self._stand(rule)


def _unplanned(table: ShardedTable, obstacle: str) -> ValueError:
    return ValueError(
        f"Table '{table.name}' was planned as fused, but is now to be updated by {obstacle}, which has no fused "
        "form. Give the table its optimizer in configure_optimizers(), so that the plan allows for it."
    )
