"""For each ATen operator, when it keeps samples apart. One that is not named here is taken not to."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_rec.inference.analysis.axes import Axes, Positions, Size, Split, quotient, require

END = 2**62


@dataclass(frozen=True)
class Known:
    """A tensor of the graph."""

    tensor: Tensor
    layout: Any = None
    """None if it is the same whichever requests share the call."""
    zero: bool = False


@dataclass(frozen=True)
class Call:
    name: str
    """The operator, without namespace, overload or the mark of working in place."""
    args: dict[str, Any]
    result: Tensor
    axes: Axes

    def tensors(self, *names: str) -> list[Known]:
        values = [self.args.get(name) for name in names] if names else list(self.args.values())
        return [value for value in tree_leaves(values) if isinstance(value, Known)]

    def split(self, *names: str) -> list[Known]:
        found = [known for known in self.tensors(*names) if known.layout is not None]
        require(all(isinstance(known.layout, Split) for known in found))
        return found

    def size(self, known: Known) -> Size:
        return self.axes.read(known.tensor.shape[known.layout.dim])

    def dims(self, known: Known) -> set[int]:
        """The dimensions along which the operator works."""
        dims = next((self.args[name] for name in ("dim", "dims", "dimension") if name in self.args), None)
        rank = known.tensor.dim()
        return set(range(rank)) if dims in (None, []) else {dim % max(rank, 1) for dim in tree_leaves(dims)}


Rule = Callable[[Call], Split]
RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


_ELEMENTWISE = frozenset(
    """to _to_copy type_as clone contiguous alias detach copy fill zero where masked_fill clip rsub floor_divide
    multiply divide subtract negative absolute __and__ __or__ __xor__ __iand__ __ior__ __ixor__ __lshift__ __rshift__
    not_equal greater greater_equal less less_equal isfinite isclose relu6 elu selu celu gelu leaky_relu hardtanh
    hardsigmoid hardswish softplus mish log_sigmoid threshold hardshrink softshrink special_expit zeros_like ones_like
    full_like empty_like dropout feature_dropout alpha_dropout feature_alpha_dropout real imag complex""".split()  # noqa: SIM905
)


@cache
def is_elementwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return name in _ELEMENTWISE or (name not in RULES and any(torch.Tag.pointwise in op.tags for op in overloads))


@_rule(
    """t transpose permute movedim moveaxis swapaxes swapdims numpy_T mT unsqueeze squeeze stack expand expand_as
    broadcast_to broadcast_tensors one_hot view_as_real view_as_complex sum nansum mean nanmean prod amax amin aminmax
    max min argmax argmin all any var std var_mean std_mean logsumexp median kthvalue count_nonzero norm
    linalg_norm linalg_vector_norm cdist matmul mm bmm mv addmm
    baddbmm outer tensordot linear bilinear"""
)
def by_shape(call: Call) -> Split:
    """For operators that cannot combine along a dimension without losing it, or pair two without keeping both."""
    require(not call.args.get("train"))
    return _carried(call, call.split())


@_rule("linalg_vecdot cosine_similarity pairwise_distance")
def _broadcast_and_reduce(call: Call) -> Split:
    require(len({known.tensor.dim() - known.layout.dim for known in call.split()}) == 1)
    return by_shape(call)


def _carried(call: Call, operands: list[Known]) -> Split:
    """The layout that the operands share, in the one dimension of the result that grows."""
    found = call.axes.find(call.result)
    require(all(call.size(known) == call.axes.read(call.result.shape[found.dim]) for known in operands))
    outers = {known.layout.outer for known in operands if known.layout.fill is None}
    require(len(outers) <= 1)
    return replace(found, outer=outers.pop()) if outers else found


@_rule(
    """softmax log_softmax _softmax _log_softmax cumsum cumprod cummax cummin logcumsumexp sort argsort topk flip roll
    diff select narrow unbind split split_with_sizes chunk tensor_split unfold glu
    fft_rfft fft_irfft fft_fft fft_ifft"""
)
def _along(call: Call) -> Split:
    require(all(known.layout.dim not in call.dims(known) for known in call.split("self", "prepend", "append")))
    require(len(call.split()) == len(call.split("self", "prepend", "append")))
    return by_shape(call)


def is_whole_slice(args: dict[str, Any]) -> bool:
    end = args["end"]
    return args["start"] in (0, None) and (end is None or (isinstance(end, int) and end >= END)) and args["step"] == 1


@_rule("slice")
def _slice(call: Call) -> Split:
    return by_shape(call) if is_whole_slice(call.args) else _along(call)


@_rule("cat concat concatenate")
def _cat(call: Call) -> Split:
    parts, found = call.split(), call.axes.find(call.result)
    if found.dim not in call.dims(parts[0]):
        return by_shape(call)
    require(len(parts) == len(call.tensors()) and len({call.size(part) / part.layout.outer for part in parts}) == 1)
    return replace(found, outer=sum(part.layout.outer for part in parts))


@_rule("view _unsafe_view reshape flatten unflatten ravel view_as reshape_as")
def _reshape(call: Call) -> Split:
    known, found = call.args["self"], call.axes.find(call.result)
    require(call.split("self") and known.layout.axis == found.axis)
    if known.layout.fill is not None:
        return replace(found, fill=known.layout.fill)
    # Elements keep their order, so as many must come before the axis as did.
    before = math.prod(call.axes.shape(known.tensor)[: known.layout.dim]) * known.layout.outer
    shape = call.axes.shape(call.result)
    outer = quotient(before, math.prod(shape[: found.dim]))
    require(outer is not None and quotient(shape[found.dim], outer * found.axis) is not None)
    return replace(found, outer=outer)


@_rule("repeat tile repeat_interleave")
def _repeat(call: Call) -> Split:
    found, operands = call.axes.find(call.result), call.split("self")
    if call.name == "repeat_interleave":
        require(operands and (call.args["dim"] is not None or operands[0].tensor.dim() == 1))
        return replace(found, outer=operands[0].layout.outer)
    if not operands:
        return found
    copies = quotient(call.axes.read(call.result.shape[found.dim]), call.size(operands[0]))
    require(copies is not None)
    return replace(found, outer=operands[0].layout.outer * copies)


@_rule("zeros ones full empty new_zeros new_ones new_full new_empty")
def _filled(call: Call) -> Split:
    fill = call.args.get("fill_value", int("ones" in call.name))
    return replace(call.axes.find(call.result), fill=fill if isinstance(fill, int | float) else None)


def _only(call: Call, *names: str) -> list[Known]:
    """The operands under these names. All others, such as weights, must be the same for every sample."""
    require(len(call.split(*names)) == len(call.split()))
    return call.split()


@_rule("embedding bucketize isin prelu")
def _each_against_a_table(call: Call) -> Split:
    return _carried(call, _only(call, "indices", "self", "elements"))


@_rule("layer_norm rms_norm tril triu scaled_dot_product_attention pad constant_pad_nd")
def _last_dims(call: Call) -> Split:
    require(not call.args.get("dropout_p"))
    pad = call.args.get("pad")
    if pad is None:
        touched = set(range(1, 1 + (len(call.args["normalized_shape"]) if "norm" in call.name else 2)))
    else:
        touched = {index // 2 + 1 for index, width in enumerate(pad) if not isinstance(width, int) or width}
    require(all(known.tensor.dim() - known.layout.dim not in touched for known in call.split()))
    return by_shape(call)


@_rule(
    """conv1d conv2d conv_transpose1d conv_transpose2d convolution max_pool1d max_pool2d avg_pool1d avg_pool2d
    max_pool1d_with_indices adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d
    group_norm instance_norm batch_norm gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell"""
)
def _batch_first(call: Call) -> Split:
    require(not call.args.get("training"))
    require(all(known.layout.dim == 0 for known in _only(call, "input", "self", "hx")))
    return by_shape(call)


@_rule("gru lstm rnn_tanh rnn_relu")
def _recurrent(call: Call) -> Split:
    _only(call, "input", "hx")
    require(not call.args["train"] and all(known.layout.dim == 1 for known in call.split("hx")))
    require(all(known.layout.dim == int(not call.args["batch_first"]) for known in call.split("input")))
    return _carried(call, call.split())


@_rule("einsum")
def _einsum(call: Call) -> Split:
    terms, arrow, result = call.args["equation"].replace(" ", "").replace("...", ".").partition("->")
    for term, known in zip(terms.split(","), call.args["tensors"], strict=True):
        if known.layout is not None:
            letter = term.replace(".", "." * (known.tensor.dim() - len(term) + 1))[known.layout.dim]
            require(letter in result if arrow else letter == "." or terms.count(letter) == 1)
    return by_shape(call)


@_rule("gather take_along_dim index_select scatter scatter_add scatter_reduce")
def _gather(call: Call) -> Split:
    source, (index,) = call.args["self"], call.tensors("index", "indices")
    if source.layout is None:
        require("scatter" not in call.name and call.split())
        require(call.name == "index_select" or call.dims(index) == {index.layout.dim})
    else:
        require(len(call.split()) == (1 if call.name == "index_select" else len(call.tensors())))
        require({known.layout.dim for known in call.split()} == {source.layout.dim} - call.dims(source))
    return by_shape(call)


@_rule("index index_put")
def _index(call: Call) -> Split:
    source, dim, picks_own, others = call.args["self"], 0, False, call.split("values")
    for index in call.args["indices"]:
        masks = index is not None and index.tensor.dtype in (torch.bool, torch.uint8)
        covered = range(dim, dim := dim + (index.tensor.dim() if masks else 1))
        if index is None:
            continue
        if source.layout is not None and source.layout.dim in covered:
            if masks:
                # x[mask] = value, which is masked_fill.
                require(len(call.tensors("indices")) == 1 and not others and isinstance(index.layout, Split))
                require(call.name == "index_put" and call.args["values"].tensor.dim() == 0)
                return _carried(call, [source, index])
            require(index.layout == Positions(call.size(source)))
            picks_own = True
        elif index.layout is not None:
            require(isinstance(index.layout, Split) and not masks)
            others.append(index)
    if source.layout is not None:
        require(isinstance(source.layout, Split) and (picks_own or len(others) == len(call.split("values"))))
        # Positions and other indices that grow along different dimensions would pair all samples with all.
        growing = [index for index in call.tensors("indices") if index.layout is not None]
        require(len({index.tensor.dim() - call.axes.find(index.tensor).dim for index in growing}) <= 1)
        others.append(source)
    return _carried(call, others)
