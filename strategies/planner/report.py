"""The plan and the tables, as people want to read them."""

from collections import defaultdict
from collections.abc import Sequence

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from tabulate import tabulate

from lightning_rec._common.progress import format_bytes
from lightning_rec._common.ranks import Ranks
from lightning_rec.nn.dynamic import DynamicTable
from lightning_rec.strategies.planner.choices import PlanEntry

_LAZY = (
    "A lazy table's rows change only in steps that look them up, as under torch.optim.SparseAdam. "
    "With Adam, momentum or weight decay, that differs from a dense update."
)


def describe_plan(rows: Sequence[PlanEntry], ranks: Ranks) -> str:
    heading = f"Embedding tables on {ranks.size} {ranks.device.type} rank{'s' if ranks.size > 1 else ''}"
    if not rows:
        return f"{heading}: the model has none."
    cells = [_cells(row) for row in rows]
    shown = [name for name in cells[0] if any(line[name] for line in cells)]
    table = tabulate(
        [[line[name] for name in shown] for line in cells],
        shown,
        disable_numparse=True,
        colalign=["right" if name in ("Rows", "Width", "Memory") else "left" for name in shown],
    )
    lazy = any(row.lazy and row.rule_matters for row in rows)
    return "\n".join(
        [f"{heading} (memory includes optimizer state):", table, *_totals(rows, ranks), *([_LAZY] if lazy else [])]
    )


def _totals(rows: Sequence[PlanEntry], ranks: Ranks) -> list[str]:
    totals: dict[str, list[int]] = defaultdict(lambda: [0] * ranks.size)
    for need, placement, *_ in rows:
        for shard in placement.shards:
            totals[need.storage][shard.rank] += need.bytes_in(shard)
    titles = {"device": "Memory", "host": "Host memory", "disk": "Disk"}
    return [
        f"{title} of tables, by rank: "
        + ", ".join(f"{rank}: {format_bytes(size)}" for rank, size in enumerate(totals[storage]))
        for storage, title in titles.items()
        if storage in totals
    ]


def _cells(row: PlanEntry) -> dict[str, str]:
    need, placement, kernel, optimizers, _, lazy = row
    holders = [shard.rank for shard in placement.shards]
    unbroken = len(holders) > 2 and holders == list(range(holders[0], holders[-1] + 1))
    return {
        "Table": need.table.name,
        "Rows": f"{need.table.rows:,}",
        "Width": str(need.table.width),
        "Type": str(need.table.dtype).removeprefix("torch."),
        "Kind": placement.kind,
        "Ranks": f"{holders[0]}-{holders[-1]}" if unbroken else ",".join(map(str, holders)),
        "Memory": format_bytes(sum(need.bytes_in(shard) for shard in placement.shards)),
        "Storage": "" if need.storage == "device" else need.storage + " (the GPUs are full)" * need.may_move,
        "Kernel": "torch" if kernel is None else kernel.name,
        "Optimizer": ", ".join(optimizers),
        "Rule": ("lazy" if lazy else "exact") if optimizers else "",
        "Note": need.unfused or (kernel and kernel.reason) or "",
    }


def report_occupancy(trainer: Trainer) -> None:
    """Say how full each table of raw ids is, on the console and to the loggers."""
    modules = trainer.lightning_module.named_modules()
    tables = {path: module for path, module in modules if isinstance(module, DynamicTable)}
    if not tables or not trainer.is_global_zero:
        return
    shares, lines = {}, []
    for path, table in tables.items():
        used, refused = table.rows_used, int(table.id_map.refused)
        table.warn_if_full(refused)
        shares[f"rows_used/{path}"] = used / table.max_rows
        lines.append(f"'{path}' {used:,} of {table.max_rows:,} ({used / table.max_rows:.0%})")
        lines[-1] += f", and {refused:,} ids refused" * bool(refused)
    rank_zero_info(f"Rows in use: {'; '.join(lines)}.")
    for logger in trainer.loggers:
        logger.log_metrics(shares, trainer.global_step)
