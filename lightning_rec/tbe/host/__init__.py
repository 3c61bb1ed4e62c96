"""The CPU backend of the ops in ``tbe/ops.py``: checks their tensors, and passes them to C++ as in abi.h."""

import ctypes
from array import array
from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

from lightning_rec.tbe.host.memory import empty, output
from lightning_rec.tbe.spec import Coefficients, Rule

__all__ = ["empty", "forward", "instruction_set", "output", "squared_norms", "sweep", "update"]

_STORAGE = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_UNPOOLED = 2
_BAD_OFFSETS, _OUT_OF_MEMORY, _TOO_MANY_IDS = 2, 3, 4
_STATES = dict(zip(Rule, (0, 1, 1, 1, 2, 3, 1, 2), strict=True))


@cache
def instruction_set() -> str:
    """The build of the kernels that runs here. It follows torch, so ``ATEN_CPU_CAPABILITY`` lowers it."""
    return {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "portable")


@cache
def _library(name: str) -> ctypes.CDLL:
    spec = find_spec(f"{__name__}._{name}")
    if spec is None:
        raise ImportError(f"The {name} host kernels are not built. Install lightning-rec again with pip.")
    library = ctypes.CDLL(spec.origin)
    for function, arguments in (("forward", 7), ("update", 13), ("sweep", 9), ("squared_norms", 7)):
        getattr(library, f"rec_{function}").argtypes = [ctypes.c_int64] * arguments
    return library


def _call(function: str, *arguments: "int | array[int] | array[float]") -> int:
    words = [value.buffer_info()[0] if isinstance(value, array) else value for value in arguments]
    result: int = getattr(_library(instruction_set()), function)(*words)
    if result == _OUT_OF_MEMORY:
        raise MemoryError("There is no memory left for the embedding kernel's scratch. Use a smaller batch.")
    if result == _TOO_MANY_IDS:
        raise ValueError("One step looks up too many ids in one table (2^31 or more). Use a smaller batch.")
    return result


def forward(
    tables: Sequence[Tensor],
    feature_tables: Sequence[int],
    means: Sequence[bool],
    pooled: bool,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    status: Tensor,
) -> Tensor:
    described = _describe_tables(tables)
    widths = [described[3 * table + 2] for table in feature_tables]
    batch = _batch(offsets, len(widths))
    features: list[int] = []
    if pooled:
        for table, mean, column in zip(feature_tables, means, accumulate(widths, initial=0), strict=False):
            features += (0, table, mean, column)
        result = output((batch, sum(widths)))
    else:
        if len(set(widths)) > 1:
            raise ValueError(f"The tables of an unpooled lookup must share a width, but have {widths}.")
        for table in feature_tables:
            features += (0, table, _UNPOOLED, 0)
        result = output((ids.numel(), widths[0]))
    _call(
        "rec_forward",
        array("q", _describe_lookup(ids, offsets, weights, result, batch)),
        described,
        _STORAGE[tables[0].dtype],
        array("q", features),
        len(features) // 4,
        _address(status, "status", torch.int64, 3),
        torch.get_num_threads(),
    )
    return result


def update(
    tables: Sequence[Tensor],
    states: Sequence[Tensor],
    rule: int,
    coefficients: Sequence[float],
    noise: Sequence[int],
    scales: Tensor | None,
    sources: Sequence[int],
    ids: Sequence[Tensor],
    offsets: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    grads: Sequence[Tensor],
    status: Tensor,
    *,
    idle: Sequence[Tensor] | None = None,
    clocks: Sequence[int] | None = None,
) -> None:
    if not tables or status.tolist()[0]:
        return
    described = _describe_tables(tables)
    _reduce(
        "rec_update",
        described,
        sources,
        list(zip(ids, offsets, weights, grads, strict=True)),
        _STORAGE[tables[0].dtype],
        *_describe_steps(described, states, rule, coefficients, noise),
        0 if idle is None or clocks is None else _describe_idle(described, idle, clocks),
        0 if scales is None else _address(scales, "scales", torch.float32, len(tables)),
    )


def sweep(
    tables: Sequence[Tensor],
    states: Sequence[Tensor],
    rule: int,
    coefficients: Sequence[float],
    noise: Sequence[int],
    idle: Sequence[Tensor],
    clocks: Sequence[int],
    status: Tensor,
) -> None:
    if not tables or status.tolist()[0]:
        return
    described = _describe_tables(tables)
    _call(
        "rec_sweep",
        described,
        len(tables),
        torch.get_num_threads(),
        _STORAGE[tables[0].dtype],
        *_describe_steps(described, states, rule, coefficients, noise),
        _describe_idle(described, idle, clocks),
    )


def squared_norms(
    tables: Sequence[Tensor],
    sources: Sequence[int],
    ids: Sequence[Tensor],
    offsets: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    grads: Sequence[Tensor],
) -> Tensor:
    norms = torch.zeros(len(tables), dtype=torch.float64, device="cpu")
    lookups = list(zip(ids, offsets, weights, grads, strict=True))
    _reduce("rec_squared_norms", _describe_tables(tables), sources, lookups, norms.data_ptr())
    return norms


def _reduce(
    function: str,
    tables: "array[int]",
    sources: Sequence[int],
    lookups: Sequence[tuple[Tensor, Tensor, Tensor | None, Tensor]],
    *arguments: "int | array[int] | array[float]",
) -> None:
    widths = tables[2::3]
    owners, positions, poolings, columns = (sources[field::4] for field in range(4))
    words: list[int] = []
    first, features = 0, Counter(owners)
    for index, (ids, offsets, weights, grad) in enumerate(lookups):
        end = first + features[index]
        batch = _batch(offsets, end - first)
        rows = ids.numel() if poolings[first] == _UNPOOLED else batch
        used = [columns[f] + widths[positions[f]] for f in range(first, end) if positions[f] >= 0]
        width = max(used, default=0)
        if grad.dim() != 2 or grad.shape[0] != rows or grad.shape[1] < width:
            raise ValueError(f"Expected a gradient of {rows} rows and {width} columns, but got {list(grad.shape)}.")
        words += _describe_lookup(ids, offsets, weights, grad, batch)
        first = end
    common = tables, len(widths), array("q", words), array("q", sources), first, torch.get_num_threads()
    if _call(function, *common, *arguments) == _BAD_OFFSETS:
        raise ValueError("The offsets of a lookup do not fit its ids. Do not change a batch before the step.")


def _address(tensor: Tensor, name: str, dtype: torch.dtype, size: int | None = None) -> int:
    if tensor.dtype is not dtype or not tensor.is_contiguous() or (size is not None and size != tensor.numel()):
        count = "" if size is None else f" of {size} elements"
        raise ValueError(
            f"Expected the {name} as a contiguous {dtype} tensor{count}, but got {tensor.dtype} "
            f"with shape {list(tensor.shape)} and strides {list(tensor.stride())}."
        )
    return tensor.data_ptr()


def _describe_tables(tables: Sequence[Tensor]) -> "array[int]":
    words: list[int] = []
    dtype = tables[0].dtype if tables else torch.float32
    if dtype not in _STORAGE:
        raise ValueError(f"A table is {dtype}. Store tables as float32, float16 or bfloat16.")
    for table in tables:
        # Spelled out, since a call for each table is felt beside a kernel of a millisecond.
        if table.dtype is not dtype or not table.is_contiguous():
            raise ValueError(f"The tables of one call must be contiguous and all {dtype}, but one is not.")
        rows, width = table.shape
        words += (table.data_ptr(), rows, width)
    return array("q", words)


def _describe_steps(
    tables: "array[int]", states: Sequence[Tensor], rule: int, coefficients: Sequence[float], noise: Sequence[int]
) -> "tuple[int, array[int], array[float], array[int]]":
    rows, widths, per_table = tables[1::3], tables[2::3], _STATES[Rule(rule)]
    expected = [len(rows) * count for count in (per_table, len(Coefficients._fields) + 1, 3)]
    if (given := [len(states), len(coefficients), len(noise)]) != expected:
        raise ValueError(f"Expected {expected} states, coefficients and noise values, but got {given}.")
    sizes = rows if rule == Rule.ROW_WISE_ADAGRAD else list(map(mul, rows, widths))
    addresses = [0] * (3 * len(rows))
    for slot in range(per_table):
        own = zip(states[slot::per_table], sizes, strict=True)
        addresses[slot::3] = [_address(state, "optimizer state", torch.float32, size) for state, size in own]
    return rule, array("q", addresses), array("f", coefficients), array("q", noise)


def _describe_idle(tables: "array[int]", idle: Sequence[Tensor], clocks: Sequence[int]) -> "array[int]":
    words: list[int] = []
    each = zip(tables[1::3], idle[::2], idle[1::2], clocks[::3], clocks[1::3], clocks[2::3], strict=True)
    for rows, stamps, decays, now, horizon, missed in each:
        if decays.numel() < 2 * (missed + 1):
            raise ValueError(f"Expected the decays of {missed} missed steps, but got the shape {list(decays.shape)}.")
        words += _address(stamps, "stamps", torch.int32, rows), _address(decays, "decays", torch.float64)
        words += now, horizon, missed
    return array("q", words)


def _describe_lookup(
    ids: Tensor, offsets: Tensor, weights: Tensor | None, values: Tensor, batch: int
) -> tuple[int, ...]:
    if values.dtype is not torch.float32 or (values.stride(1) != 1 and not values.is_contiguous()):
        raise ValueError(
            f"Expected the gradient as {torch.float32} with contiguous rows, but got {values.dtype} with shape "
            f"{list(values.shape)} and strides {list(values.stride())}."
        )
    return (
        _address(ids, "ids", torch.int64),
        _address(offsets, "offsets", torch.int64),
        0 if weights is None else _address(weights, "per-id weights", torch.float32, ids.numel()),
        values.data_ptr(),
        ids.numel(),
        batch,
        values.stride(0),
    )


def _batch(offsets: Tensor, features: int) -> int:
    batch, extra = divmod(offsets.numel() - 1, features)
    if extra or batch < 0:
        raise ValueError(f"Expected {features} * batch + 1 offsets for {features} features, but got {offsets.numel()}.")
    return batch
