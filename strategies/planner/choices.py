"""Decides each table's place, kernel and update rule, from the user's options and the table's optimizers."""

import fnmatch
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from lightning_rec._common import devices
from lightning_rec._common.ranks import Ranks
from lightning_rec.optim import SplitOptimizer
from lightning_rec.strategies.fused_optim.finding import is_in_backward
from lightning_rec.strategies.fused_optim.rules import Group, fused_step, no_fused_form, only_lazy
from lightning_rec.strategies.fused_optim.updates import uses
from lightning_rec.strategies.planner.memory import TableConstraints
from lightning_rec.strategies.planner.options import Options
from lightning_rec.strategies.planner.planner import plan
from lightning_rec.strategies.tables.discovery import Found, is_named, names_of, require_known
from lightning_rec.strategies.tables.placement import KINDS, Kind, Placement
from lightning_rec.strategies.tables.table import ShardedTable
from lightning_rec.tbe.backends.choice import Choice, choose_kernel, prefers_fbgemm
from lightning_rec.tbe.idle import needs_sweep
from lightning_rec.tbe.spec import Rule, Step


class PlanEntry(NamedTuple):
    """All that has been decided for one table."""

    need: TableConstraints
    placement: Placement
    kernel: Choice | None
    """None for an ordinary parameter."""
    optimizers: list[str]
    steps: list[Step]
    lazy: bool

    @property
    def rule_matters(self) -> bool:
        """Whether the lazy rule and the exact one give different numbers."""
        return any(needs_sweep(step.rule, step.coefficients) for step in self.steps)


class Choices:
    """It adds the tables whose optimizer has no fused form to ``found.unfused``, and changes nothing else."""

    def __init__(self, found: Found, ranks: Ranks, options: Options) -> None:
        for name in ("sharding", "lazy_updates", "storage"):
            if not isinstance(names := getattr(options, name), str | bool):
                require_known(name, names, found.tables)
        features = [name for table in found.tables for name in table.features]
        require_known("ids_per_bag", [n for n in options.ids_per_bag if not fnmatch.filter(features, n)], found.tables)
        self._found, self._ranks, self._options = found, ranks, options

    @property
    def _fused(self) -> list[ShardedTable]:
        return [table for table in self._found.tables if table not in self._found.unfused]

    def make(self, optimizers: Sequence[Optimizer], held: Sequence[Optimizer]) -> dict[ShardedTable, PlanEntry]:
        """Collective. ``held`` are further optimizers, which count for the tables that the others leave out."""
        groups: dict[ShardedTable, list[tuple[Optimizer, Group]]] = defaultdict(list)
        for optimizer, group, table in uses(optimizers, self._found.tables):
            groups[table].append((optimizer, group))
        left_out = [table for table in self._found.tables if table not in groups]
        for optimizer, group, table in uses(held, left_out):
            groups[table].append((optimizer, group))
        self._unfuse(groups)
        steps = {table: [fused_step(*use) for use in groups[table]] for table in self._fused}
        self._refuse_unfit_kinds(steps)
        may_replicate = not any(isinstance(o, SplitOptimizer) and o.separates_non_fused for o in optimizers)
        needs = [
            self._need(table, steps.get(table, []), bool(groups[table]), may_replicate) for table in self._found.tables
        ]
        settled = all(n.unfused or (n.table.ranks is not None and n.table.placement.kind in n.kinds) for n in needs)
        placed = map(self._as_at_present, needs) if settled and not optimizers else plan(needs, self._ranks)
        entries = {}
        for need, placement in placed:
            table, on_device = need.table, need.storage == "device"
            switch, device, width = self._options.use_experimental_tbe, self._ranks.device, placement.shards[0].width
            choice = (
                None if need.unfused else choose_kernel(switch, device, table.dtype, width, steps[table], on_device)
            )
            names = [type(optimizer).__name__ for optimizer, _ in groups[table]]
            lazy = any(only_lazy(*use, table.module.sparse) for use in groups[table])
            lazy = lazy or (not need.unfused and self.asks_for_lazy(table))
            entries[table] = PlanEntry(need, placement, choice, names, steps.get(table, []), lazy)
        return entries

    def _as_at_present(self, need: TableConstraints) -> tuple[TableConstraints, Placement]:
        everywhere = Placement.over("data_parallel", range(self._ranks.size), need.table.rows, need.table.width)
        if need.may_move and need.table.local.storage.name == "host":
            need = replace(need, storage="host")
        return need, everywhere if need.unfused else need.table.placement

    def asks_for_lazy(self, table: ShardedTable) -> bool:
        asked = self._options.lazy_updates
        named = asked if isinstance(asked, bool) else any(is_named(table, pattern) for pattern in asked)
        return named or is_in_backward(table.parameter)

    def forced_kind(self, table: ShardedTable) -> Kind | None:
        sharding = self._options.sharding
        if not isinstance(sharding, str):
            sharding = next((kind for name, kind in sharding.items() if is_named(table, name)), "auto")
        return next((kind for kind in KINDS if kind == sharding), None)

    def _asked_storage(self, table: ShardedTable) -> str | None:
        """On a CPU, the host's memory is the device's."""
        asked = next((place for name, place in self._options.storage.items() if is_named(table, name)), None)
        return "device" if asked == "host" and not devices.runs_ahead(self._ranks.device) else asked

    def _unfuse(self, groups: Mapping[ShardedTable, list[tuple[Optimizer, Group]]]) -> None:
        obstacles = {table: why for table in self._fused for use in groups[table] if (why := no_fused_form(*use))}
        self._found.unfused.update({table: f"{why} has no fused form" for table, why in obstacles.items()})
        if obstacles:
            rank_zero_warn(
                f"{' and '.join(dict.fromkeys(obstacles.values()))} has no fused form, so "
                f"{', '.join(repr(table.name) for table in obstacles)} will not be sharded or fused: every rank holds "
                "them in full, and they train as ordinary parameters. SGD, Adagrad, RowWiseAdagrad, RMSprop, Adam, "
                "AdamW and SparseAdam are fused, and SplitOptimizer gives one of them to the tables alone."
            )

    def _refuse_unfit_kinds(self, steps: Mapping[ShardedTable, list[Step]]) -> None:
        faults, asked_by_name = [], not isinstance(self._options.sharding, str)
        for table in self._found.tables:
            forced, reason = self.forced_kind(table), self._found.unfused.get(table)
            if reason and forced not in (None, "data_parallel") and (asked_by_name or reason.endswith("no fused form")):
                faults.append(
                    f"Table '{table.name}' cannot be sharded {forced}, because it is not fused ({reason}). Remove that "
                    "cause, or leave the table's sharding at 'auto', which replicates it."
                )
            row_wise_state = any(step.rule is Rule.ROW_WISE_ADAGRAD for step in steps.get(table, []))
            if forced == "column_wise" and row_wise_state and self._ranks.size > 1:
                faults.append(
                    f"Table '{table.name}' cannot be column_wise under RowWiseAdagrad, which needs each row whole. "
                    "Shard it row_wise or table_wise, or use Adagrad."
                )
            storage = self._asked_storage(table)
            if reason and storage in ("host", "disk") and self._options.storage.keys() & names_of(table):
                faults.append(
                    f"Table '{table.name}' cannot have storage='{storage}', because it is not fused ({reason}). Remove "
                    "that cause, or leave the table out of `storage`."
                )
            elif storage == "disk" and not reason and devices.runs_ahead(self._ranks.device):
                faults.append(
                    f"Table '{table.name}' cannot have storage='disk' on a GPU, which cannot read from a file. Use "
                    "'host', or train with accelerator='cpu'."
                )
        if faults:
            raise ValueError("\n".join(faults))

    def _need(self, table: ShardedTable, steps: list[Step], trained: bool, may_replicate: bool) -> TableConstraints:
        forced, reason = self.forced_kind(table), self._found.unfused.get(table)
        if reason:
            # Its optimizer may be any, so allow for as much state as Adam has.
            return TableConstraints(table, ("data_parallel",), (Rule.ADAM,) if trained else (), reason)
        row_wise_state = any(step.rule is Rule.ROW_WISE_ADAGRAD for step in steps)
        unfit = {
            "column_wise": row_wise_state,
            "table_row_wise": self._ranks.per_node in (1, self._ranks.size),
            "data_parallel": not may_replicate,
        }
        kinds = (forced,) if forced else tuple(kind for kind in KINDS if not unfit.get(kind))
        rules = tuple(step.rule for step in steps) if table.parameter.requires_grad else ()
        fbgemm = prefers_fbgemm(self._options.use_experimental_tbe)
        storage, bags = self._asked_storage(table), self._ids_per_bag(table)
        return TableConstraints(table, kinds, rules, None, 4 if fbgemm else 1, bags, storage or "device", not storage)

    def _ids_per_bag(self, table: ShardedTable) -> tuple[float, ...]:
        given = self._options.ids_per_bag.items()
        of_table = next((count for name, count in given if is_named(table, name)), 1.0)
        return tuple(
            float(
                next(
                    (count for name, count in given if name == feature or fnmatch.fnmatchcase(feature, name)), of_table
                )
            )
            for feature in table.features
        )
