"""Launches dense.cu."""

import struct
from collections.abc import Sequence
from functools import lru_cache

from torch import Tensor

from lightning_rec._common import devices
from lightning_rec._common.descriptors import STATES
from lightning_rec.cuda_ext.geometry import ELEMENTS_PER_BLOCK, ceil_div, dense_program
from lightning_rec.cuda_ext.runtime import driver


def step_dense(tensors: Sequence[Tensor], rows: Sequence[int], rule: int, scalars: Tensor, status: Tensor) -> None:
    """``tensors`` has each parameter, its gradient and its state in turn: contiguous fp32, and alike in size.

    ``rows`` has each parameter's row in the scalars.
    """
    sizes = tuple(map(Tensor.numel, tensors[:: 2 + STATES[rule]]))
    described, blocks = _describe(tuple(map(Tensor.data_ptr, tensors)), sizes, tuple(rows))
    if blocks:
        buffers = devices.constant(described, status.device), status, scalars
        fields = *map(Tensor.data_ptr, buffers), len(rows)
        driver.launch(status.device, dense_program(rule), {"step_dense": (blocks, 1)}, *fields)


@lru_cache(maxsize=64)
def _describe(starts: tuple[int, ...], sizes: tuple[int, ...], rows: tuple[int, ...]) -> tuple[bytes, int]:
    each, parameters, blocks = len(starts) // len(sizes), [], 0
    for index, (size, row) in enumerate(zip(sizes, rows, strict=True)):
        addresses = (*starts[index * each : (index + 1) * each], 0, 0, 0)[:5]
        parameters.append(struct.pack("8q", *addresses, size, blocks, row))
        blocks += ceil_div(size, ELEMENTS_PER_BLOCK)
    return b"".join(parameters), blocks
