"""Rewrites lookups as the single call that FBGEMM's kernel needs for one update.

``layout`` is the one that FBGEMM was built for. ``order`` gives its features' places in the lookups.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lightning_rec.tbe.spec import Layout, Lookup, Table


def batch_of(lookup: Lookup) -> int:
    return (len(lookup.offsets) - 1) // len(lookup.layout.features)


def reorder(lookup: Lookup, layout: Layout, order: Sequence[int]) -> tuple[Lookup, Tensor]:
    """The same lookup in ``layout``, and where each column (or unpooled row) of its output belongs."""
    device = lookup.ids.device
    lengths = lookup.offsets.diff().view(len(order), -1)
    features = torch.tensor(order, device=device)
    offsets = _offsets(lengths[features])
    moves = lookup.offsets[:-1].view_as(lengths)[features].flatten() - offsets[:-1]
    count = len(lookup.ids)
    places = torch.arange(count, device=device) + moves.repeat_interleave(offsets.diff(), output_size=count)
    moved = Lookup(layout, lookup.ids[places], offsets, None if lookup.weights is None else lookup.weights[places])
    if not layout.pooled:
        return moved, places
    columns = torch.arange(sum(layout.widths), device=device).split(lookup.layout.widths)
    return moved, torch.cat([columns[index] for index in order])


def join(factors: Mapping[Lookup, Mapping[Table, Tensor | float]], layout: Layout, order: Sequence[int]) -> Lookup:
    """The lookups as one batch, with only the given tables' ids, and each gradient times its factor."""
    bounds = {lookup: lookup.offsets[:: batch_of(lookup)].tolist() for lookup in factors if len(lookup.ids)}
    weighted = any(lookup.weights is not None for lookup in bounds)
    ids, lengths, weights, strips = [], [], [], []
    for index, (_, table, mean) in zip(order, layout.features, strict=True):
        grads = []
        for lookup, bound in bounds.items():
            assert lookup.grad is not None
            batch, span = batch_of(lookup), slice(bound[index], bound[index + 1])
            offsets = lookup.offsets[index * batch : (index + 1) * batch + 1] - span.start
            kept = (lookup.ids[span] >= 0) & (lookup.ids[span] < len(table.weight)) & (table in factors[lookup])
            ids.append(lookup.ids[span][kept])
            lengths.append(_offsets(kept)[offsets].diff())
            if weighted:
                given = lookup.weights
                weights.append(lookup.grad.new_ones(len(ids[-1])) if given is None else given[span][kept])
            if layout.pooled:
                grad = lookup.grad.narrow(1, sum(lookup.layout.widths[:index]), table.weight.shape[1])
            else:
                grad = lookup.grad[span][kept]
            if mean:
                # FBGEMM will divide by the ids that are left, but the mean was over all of them.
                grad = grad * (lengths[-1] / offsets.diff().clamp(min=1))[:, None]
            grads.append(grad * factors[lookup].get(table, 0.0))
        strips += [torch.cat(grads)] if grads else []
    if not ids:
        return next(iter(factors))
    grad = torch.cat(strips, dim=int(layout.pooled))
    return Lookup(layout, torch.cat(ids), _offsets(torch.cat(lengths)), torch.cat(weights) if weighted else None, grad)


def of_rows(layout: Layout, rows: Mapping[Table, tuple[Tensor, Tensor]]) -> Lookup:
    """A lookup with these rows and their gradients: one row to each bag of its table's first feature."""
    batch = max(len(ids) for ids, _ in rows.values())
    left = dict(rows)
    ids, lengths, strips = [], [], []
    for _, table, _ in layout.features:
        weight = table.weight
        nothing = weight.new_empty(0, dtype=torch.int64), weight.new_empty(0, weight.shape[1])
        feature_ids, values = left.pop(table, nothing)
        ids.append(feature_ids)
        lengths.append(torch.arange(batch, device=weight.device) < len(feature_ids))
        strips.append(functional.pad(values, (0, 0, 0, batch - len(values))) if layout.pooled else values)
    grad = torch.cat(strips, dim=int(layout.pooled))
    return Lookup(layout, torch.cat(ids), _offsets(torch.cat(lengths)), grad=grad)


def _offsets(lengths: Tensor) -> Tensor:
    return functional.pad(lengths.flatten().cumsum(0), (1, 0))
