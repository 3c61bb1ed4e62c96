"""Shards a model: finds its tables, plans them for their optimizers, moves them, and attaches the kernels."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, cast
from weakref import WeakSet

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rec._common.ranks import Ranks
from lightning_rec.optim.split import parts_of
from lightning_rec.strategies.fused_optim.finding import held_optimizers
from lightning_rec.strategies.fused_optim.gradients import Gradients
from lightning_rec.strategies.fused_optim.updates import FusedUpdates, steps_taken, uses
from lightning_rec.strategies.lookup import modules
from lightning_rec.strategies.lookup.dispatcher import Dispatcher
from lightning_rec.strategies.planner import attaching, spilling
from lightning_rec.strategies.planner.choices import Choices, PlanEntry
from lightning_rec.strategies.planner.newcomers import Newcomers
from lightning_rec.strategies.planner.options import Options
from lightning_rec.strategies.tables.discovery import find_tables, named
from lightning_rec.strategies.tables.kernels import Kernels
from lightning_rec.strategies.tables.table import ShardedTable
from lightning_rec.strategies.weights.collectives import Collectives

_went_on_lazily = WeakSet[nn.Module]()
"""Tables whose last fit took the lazy rule from a checkpoint. A later ``test()`` may save that fit's optimizer."""


class ShardedModel:
    """One model's tables under one Trainer call. In order: `held_in_place`, `plan`, `place_unfused`, `build`."""

    dispatcher: Dispatcher
    newcomers: Newcomers
    updates: FusedUpdates | None = None

    def __init__(self, model: nn.Module, options: Options, ranks: Ranks) -> None:
        self._model, self.ranks, self._storage_dir = model, ranks, options.storage_dir
        attachments = {module: modules.attachment_of(module) for module in model.modules()}
        placed = {module: found.table for module, found in attachments.items() if found and found.table}
        for module, table in list(placed.items()):
            table.follow_parameter()
            if table.is_released or module.weight is not table.parameter:
                modules.detach(module)
                del placed[module]
                if table.held is not None:
                    table.held.disown()
        self._found = find_tables(model, options.selection, placed)
        elsewhere = [t for t in self._found.tables if t.ranks and not t.replicated and t.ranks.size != ranks.size]
        if elsewhere:
            raise RuntimeError(
                f"{named(elsewhere, 'is', 'are')} sharded over {cast(Ranks, elsewhere[0].ranks).size} ranks, but this "
                f"Trainer has {ranks.size}. Save a checkpoint, and pass it as ckpt_path with a new model."
            )
        for table in self._found.tables:
            table.most_gather_bytes = int(options.max_gather_mb * 2**20)
        self.tables, self.unfused = self._found.tables, self._found.unfused
        self._choices = Choices(self._found, ranks, options)
        self._seed = ranks.gather(torch.initial_seed())[0]
        self._plan: dict[ShardedTable, PlanEntry] = {}
        self._lazy: set[ShardedTable] = set()

    @property
    def fused(self) -> list[ShardedTable]:
        return [table for table in self.tables if table not in self.unfused]

    def non_fused_parameters(self) -> list[Tensor]:
        """The tables that are non-fused whatever the planner and the optimizers are."""
        forced = self._choices.forced_kind
        return [t.module.weight for t in self.tables if t in self.unfused or forced(t) == "data_parallel"]

    def held_in_place(self) -> AbstractContextManager[None]:
        """Keep ``model.to()`` from tables on meta, and from moving whole tables to where only their shards fit."""
        held = {
            id(t.parameter) for t in self.tables if t.parameter.is_meta or not t.replicated or t not in self.unfused
        }
        return attaching.held(self._model, lambda tensor: id(tensor) in held)

    def making_optimizers(self) -> AbstractContextManager[Any]:
        mode = spilling.StateBesideWeights(self.tables, self.ranks.device)
        return mode if mode.spilled else nullcontext()

    def plan(self, optimizers: Sequence[Optimizer]) -> list[PlanEntry]:
        """Choose each table's place, kernel and rule, or refuse. Nothing is allocated yet."""
        self._plan = self._choices.make(optimizers, held_optimizers(self._model) if optimizers else [])
        self._lazy = set(filter(self._choices.asks_for_lazy, self.fused))
        for table, entry in self._plan.items():
            if optimizers:
                _went_on_lazily.discard(table.module)
            table.lazy = entry.lazy or table.module in _went_on_lazily
        return list(self._plan.values())

    def place_unfused(self) -> bool:
        """Make ordinary parameters of the tables that are not fused. Says whether optimizers must be built again."""
        rebuilt = False
        for table in self.unfused:
            if table.local.weight.is_meta or not table.replicated:
                table.place(self._plan[table].placement, self.ranks, self._seed)
                rebuilt = True
            attaching.release(table)
            table.module.to(self.ranks.device)
        return rebuilt

    def build(self, optimizers: Sequence[Optimizer], root_dir: str) -> None:
        """Move the fused tables to their places, and route the model's lookups and the optimizers' steps to them."""
        fused = self.fused
        for optimizer, _, table in uses([*optimizers, *held_optimizers(self._model)] if optimizers else [], fused):
            # Adagrad makes state for the whole table as soon as it is built.
            if not steps_taken(optimizer.state.get(table.parameter, {})):
                optimizer.state.pop(table.parameter, None)
        kernels = Kernels(self.ranks, {table: entry.kernel for table, entry in self._plan.items() if entry.kernel})
        on_disk = spilling.bytes_on_disk(self._plan.values(), self.ranks)
        with ExitStack() as filled_at_the_end:
            for table in reversed(fused):
                entry = self._plan[table]
                storage = spilling.storage_for(entry, self._storage_dir or root_dir, on_disk)
                placing = table.placing(entry.placement, self.ranks, self._seed, kernels.allocate, storage)
                filled_at_the_end.enter_context(placing)
            self.dispatcher = Dispatcher(self.tables, kernels, Gradients(fused, self.ranks, kernels.native))
            adapters = attaching.adapters_of(self._model, self._found)
            attaching.build_lookups(adapters, self._found, self.dispatcher)
        attaching.attach(adapters, self._found, self.dispatcher)
        self.newcomers = Newcomers(self._model, fused, self.ranks)
        self.follow(optimizers)
        for table in fused:
            spilling.reserve_for_first_step(self._plan[table])

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Let these optimizers update the fused tables. Users and Lightning's tuner may replace them mid-run."""
        if self.updates is not None:
            if self.updates.serves(optimizers):
                return
            self.updates.remove()
        self.updates = FusedUpdates(
            optimizers, self.fused, self.dispatcher.kernels, self.dispatcher.gradients, self._lazy
        )

    def start_batch(self, optimizers: Sequence[Optimizer], trainer: Trainer) -> None:
        """Call before each training step."""
        batch = f"training batch {trainer.fit_loop.batch_idx} of epoch {trainer.current_epoch}"
        self.dispatcher.kernels.native.faults.start(batch)
        self.newcomers.admit(optimizers)
        if self.updates is not None:
            self.updates.compact_stray_gradients()

    def record(self) -> dict[str, Any]:
        """What a checkpoint must keep of the tables, beside their weights and optimizer state."""
        return {
            "seeds": {table.path: table.local.seed for table in self.fused},
            "rules": {table.path: "lazy" if table.lazy else "exact" for table in self.fused},
        }

    def restore(self, record: Mapping[str, Any] | None) -> None:
        """``record`` is None for a checkpoint that another strategy saved."""
        seeds = (record or {}).get("seeds", {})
        for table in self.tables:
            table.local.seed = seeds.get(table.path, table.local.seed)
        # Before there was a choice, every fused table was lazy.
        rules = (record or {}).get("rules", dict.fromkeys(seeds, "lazy"))
        # Their idle rows hold stale momentum, which a sweep would apply all at once.
        stay_lazy = [table for table in self.fused if rules.get(table.path) == "lazy" and not table.lazy]
        self._lazy.update(stay_lazy)
        for table in stay_lazy:
            table.lazy = True
            _went_on_lazily.add(table.module)
        if names := ", ".join(repr(table.name) for table in stay_lazy if self._plan[table].rule_matters):
            rank_zero_warn(
                f"The checkpoint was trained with lazy updates of {names}, so this run goes on lazily: their rows "
                "change only in steps that look them up. Pass lazy_updates=True to say that you want this. For torch's "
                "rule, load the weights alone and start a new run."
            )

    def release(self, optimizers: Sequence[Optimizer]) -> None:
        """End the run. A model that this rank holds in full becomes a plain model again."""
        if self.ranks.size > 1:
            Collectives.of(self.ranks).sums.clear()
        if self.updates is not None:
            self.updates.remove()
        for table in self.tables:
            if table.ranks is not None:
                table.parameter.grad = None
        if all(table.replicated for table in self.tables):
            for collection in self._found.collections:
                modules.detach(collection)
            for table in self.tables:
                attaching.release(table)
        spilling.hand_to_host(self.tables, list(parts_of(optimizers)))
