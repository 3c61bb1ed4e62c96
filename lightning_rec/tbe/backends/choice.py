"""Chooses between our kernels and FBGEMM's."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lightning_rec.tbe.backends import fbgemm
from lightning_rec.tbe.spec import Step

_SWITCH = "FBGEMM_EXPERIMENTAL_TBE"


class Choice(NamedTuple):
    ours: bool
    reason: str | None = None
    """Why the preferred kernel was passed over, if it was."""


def wants_ours(use_experimental_tbe: bool | None) -> bool | None:
    """What the argument or, failing that, the environment asks for. None leaves the choice to us."""
    if use_experimental_tbe is not None:
        return use_experimental_tbe
    value = os.environ.get(_SWITCH, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{_SWITCH} is {value!r}. Set it to 1 for our kernels or 0 for FBGEMM's, or unset it.")
    return value == "1" if value else None


def prefers_fbgemm(use_experimental_tbe: bool | None, device: torch.device) -> bool:
    wanted = wants_ours(use_experimental_tbe)
    return device.type == "cuda" if wanted is None else not wanted


def choose_kernel(
    use_experimental_tbe: bool | None,
    device: torch.device,
    name: str,
    dtype: torch.dtype,
    width: int,
    steps: Sequence[Step],
    rather_not: str | None = None,
) -> Choice:
    """Pick a table's kernel.

    Args:
        steps: A step of each optimizer that will update the table.
        rather_not: A reason to pass FBGEMM over unless it is asked for.
    """
    if not prefers_fbgemm(use_experimental_tbe, device):
        return Choice(ours=True)
    rule, coefficients = steps[0][:2] if steps else (None, None)
    lack = "no second optimizer" if len(steps) > 1 else fbgemm.lacks(dtype, width, device, rule, coefficients)
    if wants_ours(use_experimental_tbe) is None:
        lack = lack or rather_not
        return Choice(ours=lack is not None, reason=lack and f"FBGEMM: {lack}")
    if lack:
        raise ValueError(
            f"Table '{name}' cannot run on FBGEMM's kernel ({lack}), which use_experimental_tbe=False or {_SWITCH}=0 "
            "asks for. Leave both unset to run it on ours."
        )
    return Choice(ours=False)
