"""Chooses how each kernel is specialised for a width, and so how its work maps to threads. See common.cuh."""

from enum import IntEnum
from functools import cache
from math import gcd
from typing import NamedTuple

import torch

from lightning_rec.cuda_ext.compiler import Program

THREADS = 256
MAX_IDS = 2**31 - 2**16
"""Kernels count a call's ids and bags in 32 bits, with room for the last block to overshoot."""

_STORED = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_KEYS = {torch.int32: "int", torch.int64: "i64"}
_WARP = 32
_MAX_ELEMENTS_PER_LANE = 8
STATES = (0, 1, 1, 1, 2)
"""How many state tensors each rule of row_update.h has."""
ROW_WISE_ADAGRAD = 3
TUNE: dict[str, int] = {}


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
    def groups(self) -> int:
        return THREADS // self.lanes

    @property
    def slices(self) -> int:
        return ceil_div(self.width, self.lanes * self.elements)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@cache
def row_shape(dtype: torch.dtype, width: int, alignment: int, activation_alignment: int) -> RowShape:
    """The widest accesses that the width allows, and the alignments (in bytes) of tables and activations."""
    if dtype not in _STORED:
        raise TypeError(f"A table is {dtype}, but the CUDA kernels take float32, float16 or bfloat16.")
    vector = gcd(width, gcd(alignment, 16) // dtype.itemsize)
    vectors = width // vector
    lanes = min(_WARP, 1 << (vectors - 1).bit_length())
    slices = ceil_div(width, lanes * _MAX_ELEMENTS_PER_LANE)
    activation_vector = gcd(vector, gcd(activation_alignment, 16) // 4)
    return RowShape(
        _STORED[dtype], width, vector, activation_vector, lanes, ceil_div(vectors, lanes * slices)
    )


@cache
def forward_program(shape: RowShape, short_bags: bool, weighted: bool) -> tuple[Program, int]:
    """The program, and how many bags (or unpooled ids) one block takes."""
    bags, rows = (1, TUNE.get("f_rows", 4)) if not short_bags else (TUNE.get("f_bags", 4), 1)
    if shape.elements > 4:
        bags = max(min(bags, 2), bags // 2)
        if shape.vector < 8:
            rows = max(1, rows // 2)
    macros = {
        "bags": bags,
        "rows": rows,
        "weighted": int(weighted),
        "blocks": TUNE.get("f_blocks", 4),
        "hints": TUNE.get("f_hints", 3),
    }
    return Program.of("forward.cu", threads=THREADS, **shape._asdict(), **macros), shape.groups * bags


@cache
def update_program(shape: RowShape, key: torch.dtype, rule: int, task: Task) -> tuple[Program, int]:
    """The program, and how many sorted ids one group takes."""
    chunk = max(4, min(TUNE.get("u_chunk", 32), TUNE.get("u_per_thread", 2) * shape.lanes))
    # Rows in flight cost registers, and so do wide pieces and per-element state.
    rows = (
        TUNE.get("u_rows", 4)
        // (1 if shape.elements <= 4 else 2)
        // (1 if rule in (0, ROW_WISE_ADAGRAD) else 2)
        or 1
    )
    macros = {
        "rule": rule,
        "task": int(task),
        "chunk": chunk,
        "rows": min(rows, chunk),
        "blocks": TUNE.get("u_blocks", 4),
        "join_blocks": TUNE.get("j_blocks", 3),
        "join_rows": TUNE.get("j_rows", 8) // (1 if shape.elements <= 4 else 2),
        "hints": TUNE.get("u_hints", 3),
    }
    return Program.of("update.cu", threads=THREADS, key=_KEYS[key], **shape._asdict(), **macros), chunk


@cache
def keys_program(key: torch.dtype) -> Program:
    return Program.of("keys.cu", threads=THREADS, key=_KEYS[key])


@cache
def sort_plan(key: torch.dtype, bits: int) -> tuple[Program, int, int, range]:
    """The program, the pairs in a tile, the number of digits, and each pass's shift."""
    # A ninth bit makes a pass slower, so it is used only where it saves one.
    digit_bits = 9 if ceil_div(bits, 9) < ceil_div(bits, 8) and TUNE.get("s_nine", 1) else 8
    items = TUNE.get("s_items", 16) * 4 // key.itemsize
    macros = {"items": items, "bits": digit_bits, "blocks": TUNE.get("s_blocks", 4)}
    program = Program.of("sort.cu", threads=THREADS, key=_KEYS[key], **macros)
    return program, THREADS * items, 2**digit_bits, range(0, bits, digit_bits)
