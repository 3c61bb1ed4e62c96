"""A gradient as explicit rows, in plain torch ops, for the rare steps that no kernel covers."""

from itertools import accumulate

import torch
from torch import Tensor

from lightning_rec._common import devices
from lightning_rec.tbe.spec import Feature, Gradient, Layout, Lookup, Table


def lookup_of_rows(table: Table, rows: Tensor, values: Tensor) -> Lookup:
    """A lookup whose gradient is ``values[i]`` for row ``rows[i]``."""
    offsets = torch.arange(2, device=rows.device) * len(rows)
    return Lookup(Layout([Feature(table.name, table)], pooled=False), rows, offsets, grad=values)


def per_id(ids: Tensor, offsets: Tensor, per_feature: list[int]) -> Tensor | int:
    """Each feature's number, for every one of its ids."""
    batch = (len(offsets) - 1) // len(per_feature)
    if not batch or len(set(per_feature)) == 1:
        return per_feature[0]
    numbers = devices.integers(per_feature, ids.device)
    if not devices.runs_ahead(ids.device):
        return numbers.repeat_interleave(offsets[::batch].diff(), output_size=len(ids))
    # The offsets may not have been checked yet, and that would end the process on bad ones.
    places = torch.arange(len(ids), device=ids.device)
    return numbers[torch.searchsorted(offsets[batch:-1:batch].contiguous(), places, right=True)]


def sum_per_row(gradient: Gradient) -> tuple[Tensor, Tensor]:
    """The distinct rows of a gradient and their values, scaled and clipped."""
    weight = gradient.table.weight
    ids = [weight.new_empty(0, dtype=torch.int64)]
    values = [weight.new_empty(0, weight.shape[1], dtype=torch.float32)]
    for lookup in gradient.lookups:
        columns = accumulate(lookup.layout.widths, initial=0)
        for index, (feature, column) in enumerate(zip(lookup.layout.features, columns, strict=False)):
            if feature.table is gradient.table:
                feature_ids, feature_values = _gradient_of_each_id(lookup, index, column)
                inside = (feature_ids >= 0) & (feature_ids < len(weight))
                ids.append(feature_ids[inside])
                values.append(feature_values[inside])
    rows, positions = torch.cat(ids).unique(return_inverse=True)
    sums = values[0].new_zeros(len(rows), weight.shape[1]).index_add_(0, positions, torch.cat(values))
    if gradient.scale is not None:
        sums *= gradient.scale
    return rows, sums.clamp_(-gradient.clip, gradient.clip)


def _gradient_of_each_id(lookup: Lookup, index: int, column: int) -> tuple[Tensor, Tensor]:
    layout, grad = lookup.layout, lookup.grad
    assert grad is not None
    batch = (len(lookup.offsets) - 1) // len(layout.features)
    offsets = lookup.offsets[index * batch : (index + 1) * batch + 1]
    span = slice(int(offsets[0]), int(offsets[-1]))
    if not layout.pooled:
        return lookup.ids[span], grad[span]
    lengths = offsets.diff()
    per_bag = grad[:, column : column + layout.widths[index]]
    if layout.means[index]:
        per_bag = per_bag / lengths.clamp(min=1)[:, None]
    values = per_bag.repeat_interleave(lengths, dim=0)
    return lookup.ids[span], values if lookup.weights is None else values * lookup.weights[span, None]
