"""Chooses how each kernel is specialised, and so how its work maps to threads. See common.cuh.

``rows`` is the rows that a group keeps in flight, and ``blocks`` the blocks that must fit on one
multiprocessor, which caps the registers. The values were tuned on an H100.
The sweep and staging borrow theirs, and have not been tuned.
"""

from enum import IntEnum
from functools import cache
from itertools import accumulate
from math import gcd
from typing import NamedTuple

import torch

from lightning_rec._common.descriptors import ROW_WISE_ADAGRAD, STATES
from lightning_rec.cuda_ext.runtime.compiler import Program
from lightning_rec.cuda_ext.runtime.driver import THREADS

KEYS_PER_BLOCK = ELEMENTS_PER_BLOCK = 4 * THREADS
MAX_IDS = 2**31 - 2**16
"""Kernels count a call's ids and bags in 32 bits, with room for the last block to overshoot."""

_STORED = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_KEYS = {torch.int32: "int", torch.int64: "i64"}
_WARP = 32
_MAX_ELEMENTS_PER_LANE = 8


class Task(IntEnum):
    """The tasks of row.cuh."""

    STEP = 0
    MEASURE_FOR_STEP = 1
    MEASURE_NORM = 2


class RowShape(NamedTuple):
    """How a group of threads holds a row."""

    stored: str
    width: int
    vector: int
    activation_vector: int
    lanes: int
    per_lane: int

    @property
    def elements(self) -> int:
        return self.per_lane * self.vector

    @property
    def heavy(self) -> bool:
        """Whether a lane's share of a row takes so many registers that less of something else fits."""
        return self.elements > 4

    @property
    def groups(self) -> int:
        return THREADS // self.lanes

    @property
    def slices(self) -> int:
        return ceil_div(self.width, self.lanes * self.elements)


class SortPass(NamedTuple):
    program: Program
    shift: int
    digits: int


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def check_count(count: int) -> None:
    if count > MAX_IDS:
        raise ValueError(
            f"One call of the CUDA kernels takes at most {MAX_IDS} ids and as many bags, but got {count}. "
            "Use smaller batches, or accumulate fewer of them."
        )


@cache
def row_shape(dtype: torch.dtype, width: int, alignment: int, activation_alignment: int) -> RowShape:
    """The widest accesses that the width allows, and the alignments (in bytes) of tables and activations."""
    vector = gcd(width, gcd(alignment, 16) // dtype.itemsize)
    vectors = width // vector
    lanes = min(_WARP, 1 << (vectors - 1).bit_length())
    slices = ceil_div(width, lanes * _MAX_ELEMENTS_PER_LANE)
    activation_vector = gcd(vector, gcd(activation_alignment, 16) // 4)
    return RowShape(_STORED[dtype], width, vector, activation_vector, lanes, ceil_div(vectors, lanes * slices))


@cache
def forward_program(shape: RowShape, short_bags: bool, weighted: bool, staged: bool = False) -> tuple[Program, int]:
    """The program, and how many bags (or unpooled ids) one block takes."""
    bags, rows = (4, 1) if short_bags else (1, 4)
    blocks = 2 if shape.heavy else 3 if (short_bags and weighted) or staged else 4
    macros = {"bags": bags, "rows": rows, "weighted": int(weighted), "staged": int(staged), "blocks": blocks}
    return Program.of("forward.cu", threads=THREADS, **shape._asdict(), **macros), shape.groups * bags


@cache
def stage_program(shape: RowShape, key: torch.dtype) -> tuple[Program, int]:
    """The program, and how many sorted ids one block takes."""
    rows = 4
    return Program.of("stage.cu", threads=THREADS, key=_KEYS[key], rows=rows, **shape._asdict()), shape.groups * rows


@cache
def update_program(shape: RowShape, key: torch.dtype, rule: int, task: Task) -> tuple[Program, int]:
    """The program, and how many sorted ids one group takes."""
    chunk = max(4, min(32, 2 * shape.lanes))
    macros = {"chunk": chunk, **_step_macros(shape, rule, task)}
    return Program.of("update.cu", threads=THREADS, key=_KEYS[key], **shape._asdict(), **macros), chunk


def sweep_tile(width: int) -> int:
    """How many rows one block of a sweep takes: about 32 KiB of fp32 weights, and a stamp for each thread."""
    return THREADS * min(8, ceil_div(32, width))


@cache
def sweep_program(shape: RowShape, rule: int, task: Task) -> Program:
    macros = {"tile": sweep_tile(shape.width), **_step_macros(shape, rule, task)}
    return Program.of("sweep.cu", threads=THREADS, **shape._asdict(), **macros)


def _step_macros(shape: RowShape, rule: int, task: Task) -> dict[str, int]:
    states = 0 if rule == ROW_WISE_ADAGRAD else STATES[rule]
    rows = 1 if (shape.heavy and states) or states > 2 else 2
    blocks = 4 if not shape.heavy else 2 if states > 2 else 3
    return {"rule": int(rule), "task": int(task), "rows": rows, "blocks": blocks}


@cache
def dense_program(rule: int) -> Program:
    return Program.of("dense.cu", threads=THREADS, rule=int(rule), items=ELEMENTS_PER_BLOCK // THREADS)


@cache
def keys_program(key: torch.dtype) -> Program:
    return Program.of("keys.cu", threads=THREADS, key=_KEYS[key], items=KEYS_PER_BLOCK // THREADS)


@cache
def sort_passes(key: torch.dtype, bits: int) -> tuple[int, list[SortPass]]:
    """The pairs in a tile, and the passes."""
    # A ninth bit makes a pass a third slower, so only as many passes take one as it needs to save a pass.
    passes, items = ceil_div(bits, 9), 64 // key.itemsize
    widths = [8 + (index < bits - 8 * passes) for index in range(passes)]
    return THREADS * items, [
        SortPass(Program.of("sort.cu", threads=THREADS, key=_KEYS[key], items=items, bits=width), shift, 2**width)
        for width, shift in zip(widths, accumulate(widths, initial=0), strict=False)
    ]
