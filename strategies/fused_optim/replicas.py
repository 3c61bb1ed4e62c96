"""Averages the gradients of replicated tables over the ranks, and keeps track of which rows were looked up."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from lightning_rec._common.ranks import Ranks
from lightning_rec.tbe.backends.native import NativeKernel
from lightning_rec.tbe.rows import lookup_of_rows, per_id
from lightning_rec.tbe.spec import Coefficients, Gradient, Layout, Lookup, Rule, Step, Table


def average_over_ranks(gradients: Sequence[Gradient], kernel: NativeKernel, ranks: Ranks) -> list[Lookup]:
    """For each table, one lookup with the mean gradient of the rows that any rank looked up.

    One all-reduce carries every table's dense gradient and a mark for each row. Replicated tables are small, which
    makes that cheaper than sending each rank's lookups to all the others.
    """
    tables = [gradient.table for gradient in gradients]
    sizes, rows = [table.weight.numel() for table in tables], [len(table.weight) for table in tables]
    # The last mark takes the ids that are left out.
    flat = torch.zeros(sum(sizes) + sum(rows) + 1, device=tables[0].weight.device)
    values, marks = flat.split([sum(sizes), sum(rows) + 1])
    dense = {
        table: Table(table.name, part.view_as(table.weight))
        for table, part in zip(tables, values.split(sizes), strict=True)
    }
    first_marks = dict(zip(tables, accumulate(rows, initial=0), strict=False))
    redirected: dict[Lookup, Lookup] = {}
    owners_of: dict[Lookup, set[Table]] = defaultdict(set)
    for gradient in gradients:
        for lookup in gradient.lookups:
            owners_of[lookup].add(gradient.table)
    for lookup, owners in owners_of.items():
        _mark(marks, lookup, [first_marks[f.table] if f.table in owners else -1 for f in lookup.layout.features])
        features = [
            feature._replace(table=dense.get(feature.table, feature.table)) for feature in lookup.layout.features
        ]
        redirected[lookup] = replace(lookup, layout=Layout(features, lookup.layout.pooled), prepared=None)
    # A step of SGD on a table of zeros leaves the gradient there.
    mean = Step(Rule.SGD, Coefficients(lr=-1 / ranks.size))
    kernel.update(
        [(Gradient(dense[g.table], [redirected[k] for k in g.lookups]), mean) for g in gradients if g.lookups]
    )
    ranks.sum(flat)
    return [
        lookup_of_rows(table, torch.arange(len(seen), device=seen.device).where(seen > 0, -1), dense[table].weight)
        for table, seen in zip(tables, marks[:-1].split(rows), strict=True)
    ]


def _mark(marks: Tensor, lookup: Lookup, first_marks: list[int]) -> None:
    first = per_id(lookup.ids, lookup.offsets, first_marks)
    marks.index_fill_(0, (first + lookup.ids).where((lookup.ids >= 0) & (first >= 0), len(marks) - 1), 1.0)
