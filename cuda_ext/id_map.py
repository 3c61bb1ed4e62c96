"""Launches id_map.cu."""

import struct

import torch

from lightning_rec.cuda_ext.geometry import ceil_div
from lightning_rec.cuda_ext.runtime import driver
from lightning_rec.cuda_ext.runtime.compiler import Program

PROGRAM = Program.of("id_map.cu", threads=driver.THREADS)


def launch(name: str, device: torch.device, threads: int, *arguments: int | bytes) -> None:
    """Bytes stand for a struct of 8-byte fields."""
    parts = [struct.unpack(f"{len(a) // 8}q", a) if isinstance(a, bytes) else (a,) for a in arguments]
    driver.launch(device, PROGRAM, {name: (ceil_div(threads, driver.THREADS), 1)}, *(f for part in parts for f in part))
