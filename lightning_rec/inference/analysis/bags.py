"""Follows lengths, offsets and positions, which span the batch and yet may be used without mixing samples."""

from dataclasses import replace
from typing import Any

from lightning_rec.inference.analysis.axes import Axes, Offsets, Owners, Positions, Split, quotient, require
from lightning_rec.inference.analysis.rules import END, Call, Known, is_whole_slice

_COPIES = frozenset({"to", "_to_copy", "clone", "contiguous", "alias", "detach"})
_RESHAPES = frozenset({"view", "reshape", "flatten", "squeeze", "unsqueeze", "select"})
_SUMS = {
    "cumsum": (False, True),
    "asynchronous_inclusive_cumsum": (False, True),
    "asynchronous_exclusive_cumsum": (True, False),
    "asynchronous_complete_cumsum": (True, True),
}


def keeps_values(call: Call) -> bool:
    """Whether the result is the first operand's integers, all of them and in their order."""
    source = call.tensors()[0].tensor
    if call.name in _COPIES:
        return not call.result.is_floating_point() and call.result.dtype.itemsize >= min(source.dtype.itemsize, 4)
    whole = call.name in _RESHAPES or (call.name == "slice" and is_whole_slice(call.args))
    return whole and call.axes.read(source.numel()) == call.axes.read(call.result.numel())


def layout_of(call: Call) -> Any:
    """The layout of a result that is made of lengths, offsets or positions, and None for any other."""
    operands = call.tensors()
    if call.name == "arange":
        start, end, step = (call.axes.read(call.args.get(*pair)) for pair in (("start", 0), ("end", 0), ("step", 1)))
        require(start == 0 and not call.axes.grows(step) and (size := quotient(end, step)) is not None)
        return Positions(size, step)
    if call.name in ("jagged_to_padded_dense", "jagged_1d_to_dense", "jagged_2d_to_dense"):
        require(len(operands) == 2)
        return pooled(call.axes, operands[0], operands[1], None, closed=True)
    if call.name == "embedding_bag":
        require(call.args["weight"].layout is None)
        bags = (call.args[name] for name in ("indices", "offsets", "per_sample_weights", "include_last_offset"))
        return pooled(call.axes, *bags)

    if call.name == "repeat_interleave" and call.tensors("repeats"):
        return _for_each_id(call)
    if any(isinstance(known.layout, Owners) for known in operands):
        return _through_owners(call, operands)

    layout = operands[0].layout if operands else None
    if isinstance(layout, Split) and layout.bags is not None and call.name in _SUMS and operands[0].tensor.dim() == 1:
        return Offsets(layout, *_SUMS[call.name])
    if isinstance(layout, Positions) and len(operands) == 1:
        if call.name == "mul" and not call.axes.grows(factor := call.axes.read(call.args["other"])):
            return replace(layout, step=layout.step * factor)
        require(keeps_values(call) or call.name == "expand")
        require(call.axes.read(call.result.shape[call.axes.find(call.result).dim]) == layout.size)
        return layout
    return _of_offsets(call, operands) if any(isinstance(known.layout, Offsets) for known in operands) else None


def _for_each_id(call: Call) -> Any:
    """What each bag holds, repeated for each of its ids."""
    source, repeats = call.args.get("self"), call.args["repeats"]
    lengths = repeats.layout
    require(isinstance(lengths, Split) and lengths.bags is not None)
    dim = (call.args.get("dim") or 0) % call.result.dim()
    call.axes.add(call.result.shape[dim], lengths.bags)
    if source is None or source.layout == Positions(call.size(repeats)):
        require(call.result.dim() == 1)
        return Owners(lengths)
    if source.layout == Offsets(lengths, True, False):
        return Owners(lengths, starts=True)
    require(call.result.dim() == source.tensor.dim())
    _require_one_per_bag(call, source, dim, lengths)
    return Split(dim, lengths.bags)


def _through_owners(call: Call, operands: list[Known]) -> Any:
    if len(operands) == 1:
        require(keeps_values(call) and call.result.dim() == 1)
        return operands[0].layout
    source, owners, *added = operands
    require(isinstance(owners.layout, Owners))
    lengths = owners.layout.lengths
    if owners.layout.starts:
        # Each id's place in its own bag.
        require(call.name == "sub" and call.args["alpha"] == 1 and source.layout == Positions(lengths.bags))
        return call.axes.find(call.result)
    dim = len(call.args["indices"]) - 1 if call.name == "index" else call.args.get("dim", 0) % source.tensor.dim()
    if call.name == "index_add":
        _require_one_per_bag(call, source, dim, lengths)
        require(
            isinstance(added[0].layout, Split) and added[0].layout.dim == dim and call.size(added[0]) == lengths.bags
        )
        return Split(dim, lengths.axis, lengths.outer)
    require(call.name in ("index", "index_select") and not added)
    if isinstance(source.layout, Offsets):
        require(source.layout.first and source.layout.lengths == lengths)
        return Owners(lengths, starts=True)
    _require_one_per_bag(call, source, dim, lengths)
    return Split(dim, lengths.bags)


def _require_one_per_bag(call: Call, known: Known, dim: int, lengths: Split) -> None:
    layout = known.layout
    require(isinstance(layout, Split) and not layout.squeezed)
    require((layout.dim, layout.outer, call.size(known)) == (dim, lengths.outer, lengths.outer * lengths.axis))


def _of_offsets(call: Call, operands: list[Known]) -> Any:
    offsets, args = next(known.layout for known in operands if isinstance(known.layout, Offsets)), call.args
    lengths, layouts = offsets.lengths, [known.layout for known in operands]
    starts, ends = Offsets(lengths, True, False), Offsets(lengths, False, True)
    require(call.result.dim() == 1)
    if call.name == "sub" and args["alpha"] == 1 and layouts in ([ends, lengths], [ends, starts]):
        return starts if layouts[1] == lengths else lengths
    if call.name == "cat":
        require(len(operands) == 2 and operands[0].zero and not offsets.first)
        return replace(offsets, first=True)
    require(len(operands) == 1)
    if call.name == "diff":
        require(offsets.first and offsets.last and args["n"] == 1)
        return lengths
    if call.name in ("pad", "constant_pad_nd"):
        require(args["pad"] == [1, 0] and args.get("mode", "constant") == "constant")
        require(not args["value"] and not offsets.first)
        return replace(offsets, first=True)
    if call.name == "slice":
        start, end = args["start"] or 0, END if args["end"] is None else args["end"]
        require(isinstance(start, int) and isinstance(end, int) and args["step"] == 1)
        require((start == 0 or (start == 1 and offsets.first)) and (end >= END or (end == -1 and offsets.last)))
        return Offsets(lengths, offsets.first and start == 0, offsets.last and end != -1)
    require(keeps_values(call))
    return offsets


def pooled(axes: Axes, ids: Known, offsets: Known, weights: Known | None, closed: bool) -> Split:
    """The layout of one row for each bag, if no bag holds ids of two requests."""
    _require_flat(axes, ids, weights)
    size, cuts = axes.read(ids.tensor.shape[0]), offsets.layout
    if isinstance(cuts, Positions):
        require(not closed and size == cuts.size * cuts.step)
        require(quotient(cuts.size, ids.layout.outer * ids.layout.axis) is not None)
        return Split(0, ids.layout.axis, ids.layout.outer)
    require(isinstance(cuts, Offsets) and cuts.first and cuts.last == closed and size == cuts.lengths.bags)
    return Split(0, cuts.lengths.axis, cuts.lengths.outer)


def require_features(axes: Axes, lengths: Known, ids: Known, weights: Known | None) -> None:
    """``[features, samples]`` lengths must cut the ids so that each bag holds those of its own sample."""
    _require_flat(axes, ids, weights)
    cuts, size = lengths.layout, axes.read(ids.tensor.shape[0])
    require(isinstance(cuts, Split) and cuts.dim == 1 and cuts.outer == 1)
    if cuts.fill is None:
        require(cuts.bags == size)
    else:
        features, samples = axes.shape(lengths.tensor)
        require(ids.layout.outer == features and size == features * samples * cuts.fill)


def _require_flat(axes: Axes, ids: Known, weights: Known | None) -> None:
    require(isinstance(ids.layout, Split) and ids.layout.dim == 0 and not ids.layout.squeezed)
    if weights is not None:
        require(isinstance(weights.layout, Split) and axes.shape(weights.tensor) == axes.shape(ids.tensor))
        require(weights.layout.fill is not None or weights.layout.outer == ids.layout.outer)
