"""Shards a model: finds its tables, plans them for their optimizers, moves them, and attaches the kernels."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rec._common.ranks import Ranks
from lightning_rec._compat.torchrec import set_collection_device
from lightning_rec.optim import SplitOptimizer
from lightning_rec.strategies.fused_optim.gradients import Gradients
from lightning_rec.strategies.fused_optim.rules import Group, fused_step, no_fused_form
from lightning_rec.strategies.fused_optim.updates import FusedUpdates, steps_taken, uses
from lightning_rec.strategies.lookup import modules
from lightning_rec.strategies.lookup.adapters import CollectionAdapter, EmbeddingAdapter, EmbeddingBagAdapter
from lightning_rec.strategies.lookup.dispatcher import Dispatcher
from lightning_rec.strategies.planner.planner import TableConstraints, plan
from lightning_rec.strategies.planner.report import PlanEntry
from lightning_rec.strategies.tables.discovery import Selection, find_tables, is_named, require_known
from lightning_rec.strategies.tables.kernels import Kernels
from lightning_rec.strategies.tables.placement import KINDS, Kind, Placement
from lightning_rec.strategies.tables.table import ShardedTable, direct_use_error
from lightning_rec.tbe.backends.choice import Choice, choose_kernel, prefers_fbgemm
from lightning_rec.tbe.spec import Rule, Step


@dataclass(frozen=True)
class Options:
    sharding: str | Mapping[str, str]
    use_experimental_tbe: bool | None
    selection: Selection
    lazy_updates: bool | tuple[str, ...] = False


class ShardedModel:
    """One model's tables under one Trainer call. In order: `held_in_place`, `plan`, `place_unfused`, `build`."""

    dispatcher: Dispatcher
    updates: FusedUpdates | None = None

    def __init__(self, model: nn.Module, options: Options, ranks: Ranks) -> None:
        self._model, self._options, self.ranks = model, options, ranks
        attachments = {module: modules.attachment_of(module) for module in model.modules()}
        placed = {module: found.table for module, found in attachments.items() if found and found.table}
        for table in placed.values():
            if table.ranks is not None and not table.replicated and table.ranks.size != ranks.size:
                raise RuntimeError(
                    f"Table '{table.name}' is sharded over {table.ranks.size} ranks, but this Trainer has "
                    f"{ranks.size}. Save a checkpoint, and pass it as ckpt_path with a new model."
                )
        self._found = find_tables(model, options.selection, placed)
        self.tables, self.unfused = self._found.tables, self._found.unfused
        if not isinstance(options.sharding, str):
            require_known("sharding", options.sharding, self.tables)
        self._seed = ranks.gather(torch.initial_seed())[0]
        self._rows: dict[ShardedTable, PlanEntry] = {}

    @property
    def fused(self) -> list[ShardedTable]:
        return [table for table in self.tables if table not in self.unfused]

    def non_fused_parameters(self) -> list[Tensor]:
        """The tables that are non-fused whatever the planner and the optimizers are."""
        return [t.module.weight for t in self.tables if t in self.unfused or self._forced(t) == "data_parallel"]

    @contextmanager
    def held_in_place(self, fused_too: bool = True) -> Iterator[None]:
        """Keep ``model.to()`` from tables on meta, and from moving whole tables to where only their shards fit."""
        fused = self.fused if fused_too else ()
        held = [t.module for t in self.tables if t.parameter.is_meta or not t.replicated or t in fused]
        for module in held:
            vars(module)["_apply"] = partial(_unchanged, module)
        try:
            yield
        finally:
            for module in held:
                del vars(module)["_apply"]

    def plan(self, optimizers: Sequence[Optimizer]) -> list[PlanEntry]:
        """Choose each table's place and kernel, or refuse. Nothing is allocated yet."""
        groups: dict[ShardedTable, list[tuple[Optimizer, Group]]] = defaultdict(list)
        for optimizer, group, table in uses(optimizers, self.tables):
            groups[table].append((optimizer, group))
        self._unfuse(groups)
        steps = {table: [fused_step(*use) for use in groups[table]] for table in self.fused}
        may_replicate = not any(isinstance(o, SplitOptimizer) and o.separates_non_fused for o in optimizers)
        needs = [self._need(table, steps.get(table, []), bool(groups[table]), may_replicate) for table in self.tables]
        settled = all(n.unfused or (n.table.ranks is not None and n.table.placement.kind in n.kinds) for n in needs)
        if settled and not optimizers:
            placements = {need.table: self._present_placement(need) for need in needs}
        else:
            placements = plan(needs, self.ranks)
        for need in needs:
            table, placement = need.table, placements[need.table]
            choice = None if need.unfused else self._kernel(table, placement, steps[table], bool(optimizers))
            names = [type(optimizer).__name__ for optimizer, _ in groups[table]]
            self._rows[table] = PlanEntry(need, placement, choice, names, steps.get(table, []))
        return list(self._rows.values())

    def _present_placement(self, need: TableConstraints) -> Placement:
        everywhere = Placement.over("data_parallel", range(self.ranks.size), need.table.rows, need.table.width)
        return everywhere if need.unfused else need.table.placement

    def _forced(self, table: ShardedTable) -> Kind | None:
        sharding = self._options.sharding
        if not isinstance(sharding, str):
            sharding = next((kind for name, kind in sharding.items() if is_named(table, name)), "auto")
        return next((kind for kind in KINDS if kind == sharding), None)

    def _unfuse(self, groups: Mapping[ShardedTable, list[tuple[Optimizer, Group]]]) -> None:
        obstacles = {table: why for table in self.fused for use in groups[table] if (why := no_fused_form(*use))}
        self.unfused.update({table: f"{why} has no fused form" for table, why in obstacles.items()})
        if obstacles:
            rank_zero_warn(
                f"{' and '.join(dict.fromkeys(obstacles.values()))} has no fused form, so "
                f"{', '.join(repr(table.name) for table in obstacles)} will not be sharded or fused: every rank holds "
                "them in full, and they train as ordinary parameters. SGD, Adagrad, RowWiseAdagrad, Adam, AdamW and "
                "SparseAdam are fused, and SplitOptimizer gives one of them to the tables alone."
            )

    def _need(self, table: ShardedTable, steps: list[Step], trained: bool, may_replicate: bool) -> TableConstraints:
        forced, reason = self._forced(table), self.unfused.get(table)
        if reason:
            asked_by_name = not isinstance(self._options.sharding, str)
            if forced not in (None, "data_parallel") and (asked_by_name or reason.endswith("no fused form")):
                raise ValueError(
                    f"Table '{table.name}' cannot be sharded {forced}, because it is not fused ({reason}). Remove that "
                    "cause, or leave the table's sharding at 'auto', which replicates it."
                )
            # Its optimizer may be any, so allow for as much state as Adam has.
            return TableConstraints(table, ("data_parallel",), (Rule.ADAM,) if trained else (), reason)
        row_wise_state = any(step.rule is Rule.ROW_WISE_ADAGRAD for step in steps)
        if forced == "column_wise" and row_wise_state and self.ranks.size > 1:
            raise ValueError(
                f"Table '{table.name}' cannot be column_wise under RowWiseAdagrad, which needs each row whole. "
                "Shard it row_wise or table_wise, or use Adagrad."
            )
        unfit = {
            "column_wise": row_wise_state,
            "table_row_wise": self.ranks.per_node in (1, self.ranks.size),
            "data_parallel": not may_replicate,
        }
        kinds = (forced,) if forced else tuple(kind for kind in KINDS if not unfit.get(kind))
        rules = tuple(step.rule for step in steps) if table.parameter.requires_grad else ()
        fbgemm = prefers_fbgemm(self._options.use_experimental_tbe, self.ranks.device)
        return TableConstraints(table, kinds, rules, column_multiple=4 if fbgemm else 1)

    def _kernel(self, table: ShardedTable, placement: Placement, steps: list[Step], fitting: bool) -> Choice:
        in_collection = any(table in tables for tables in self._found.collections.values())
        rather_not = "its optimizer is fixed in advance" if fitting and not steps else None
        rather_not = rather_not if in_collection else "one call for each separate module"
        switch, width = self._options.use_experimental_tbe, placement.shards[0].width
        return choose_kernel(switch, self.ranks.device, table.name, table.dtype, width, steps, rather_not)

    def place_unfused(self) -> bool:
        """Make ordinary parameters of the tables that are not fused. Says whether optimizers must be built again."""
        rebuilt = False
        for table in self.unfused:
            if table.local.weight.is_meta or not table.replicated:
                table.place(self._rows[table].placement, self.ranks, self._seed)
                rebuilt = True
            self._release(table)
            table.module.to(self.ranks.device)
        return rebuilt

    def build(self, optimizers: Sequence[Optimizer]) -> None:
        """Move the fused tables to their places, and route the model's lookups and the optimizers' steps to them."""
        fused = self.fused
        for optimizer, _, table in uses(optimizers, fused):
            # Adagrad makes state for the whole table as soon as it is built.
            if not steps_taken(optimizer.state.get(table.parameter, {})):
                optimizer.state.pop(table.parameter, None)
        on_fbgemm: dict[ShardedTable, tuple[Rule, float]] = {}
        for table in fused:
            _, placement, choice, _, steps = self._rows[table]
            table.place(placement, self.ranks, self._seed)
            if choice and not choice.ours:
                on_fbgemm[table] = (steps[0].rule, steps[0].coefficients.eps) if steps else (Rule.SGD, 0.0)
        kernels = Kernels(self.ranks, on_fbgemm)
        gradients = Gradients(fused, self.ranks, kernels.native)
        self.dispatcher = Dispatcher(self.tables, kernels, gradients)
        self._attach()
        self.follow(optimizers)

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Let these optimizers update the fused tables. Users and Lightning's tuner may replace them mid-run."""
        if self.updates is not None:
            if self.updates.serves(optimizers):
                return
            self.updates.remove()
        self.updates = FusedUpdates(optimizers, self.fused, self.dispatcher.kernels, self.dispatcher.gradients)

    def _attach(self) -> None:
        paths = {module: path for path, module in self._model.named_modules()}
        in_collections = {table for tables in self._found.collections.values() for table in tables}
        for collection, tables in self._found.collections.items():
            set_collection_device(collection, self.ranks.device)
            modules.detach(collection)
            if not all(table in self.unfused for table in tables):
                collection_adapter = CollectionAdapter(paths[collection], collection, tables)
                self.dispatcher.lookups(collection_adapter.spec)
                modules.attach(collection, collection_adapter, self.dispatcher)
        for table in self.fused:
            module = table.module
            adapter = (
                EmbeddingBagAdapter(table, module) if isinstance(module, nn.EmbeddingBag) else EmbeddingAdapter(table)
            )
            if table not in in_collections:
                self.dispatcher.lookups(adapter.spec)
            modules.attach(module, adapter, self.dispatcher, table)
            _guard(table)

    def record(self) -> dict[str, Any]:
        """What a checkpoint must keep of the tables, beside their weights and optimizer state."""
        return {"seeds": {table.path: table.local.seed for table in self.fused}}

    def restore(self, record: Mapping[str, Any] | None) -> None:
        """``record`` is None for a checkpoint that another strategy saved."""
        seeds = (record or {}).get("seeds", {})
        for table in self.tables:
            table.local.seed = seeds.get(table.path, table.local.seed)

    def release(self) -> None:
        """End the run. A model that this rank holds in full becomes a plain model again."""
        if self.updates is not None:
            self.updates.remove()
        for table in self.tables:
            if table.ranks is not None:
                table.parameter.grad = None
        if all(table.replicated for table in self.tables):
            for collection in self._found.collections:
                modules.detach(collection)
            for table in self.tables:
                self._release(table)

    def _release(self, table: ShardedTable) -> None:
        modules.detach(table.module)
        if table.ranks is not None:
            table.parameter.grad = None
            table.parameter.grad_dtype = table.parameter.dtype
            table.parameter._backward_hooks = None
        # Dropped, so that the old storage does not outlive a move of the parameter.
        table.ranks, table.local.weight = None, torch.empty(0)


def _unchanged(module: nn.Module, *args: object, **kwargs: object) -> nn.Module:
    return module


def _guard(table: ShardedTable) -> None:
    """Let the parameter take its recorded gradient, and no other."""

    def refuse(grad: Tensor) -> NoReturn:
        raise direct_use_error(table.name)

    parameter, trainable = table.parameter, table.parameter.requires_grad
    parameter.grad = None
    parameter.grad_dtype = torch.float32
    if table.replicated and not parameter._backward_hooks:
        parameter.requires_grad_().register_hook(refuse)
        parameter.requires_grad_(trainable)
