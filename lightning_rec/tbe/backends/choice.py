"""Chooses between our kernels and FBGEMM's, which is imported only if it is asked for."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lightning_rec._compat.environment import require_matched_set
from lightning_rec.tbe.backends.protocol import Backend
from lightning_rec.tbe.spec import Layout, Rule, Step

_SWITCH = "FBGEMM_EXPERIMENTAL_TBE"


class Choice(NamedTuple):
    """A table's kernel. Tables can share a call if their `key` is the same."""

    ours: bool = True
    reason: str | None = None
    """Why the preferred kernel was passed over, if it was."""
    rule: Rule = Rule.SGD
    eps: float = 0.0
    """FBGEMM's kernel is built for a rule and an eps."""

    @property
    def name(self) -> str:
        return "lightning_rec" if self.ours else "fbgemm"

    def key(self, mean: bool) -> object:
        return None if self.ours else (self.rule, self.eps, mean)

    def build(self, layout: Layout, device: torch.device) -> Backend | None:
        """A backend that is tied to this layout, or None where our kernel serves."""
        if self.ours:
            return None
        from lightning_rec.tbe.backends.fbgemm import FbgemmKernel

        return FbgemmKernel(layout, device, self.rule, self.eps)


def prefers_fbgemm(use_experimental_tbe: bool | None) -> bool:
    """What the argument or, failing that, the environment asks for."""
    if use_experimental_tbe is not None:
        return not use_experimental_tbe
    value = os.environ.get(_SWITCH, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{_SWITCH} is {value!r}. Set it to 1 for our kernels or 0 for FBGEMM's, or unset it.")
    return value == "0"


def choose_kernel(
    use_experimental_tbe: bool | None,
    device: torch.device,
    dtype: torch.dtype,
    width: int,
    steps: Sequence[Step],
    on_device: bool = True,
) -> Choice:
    """Pick a table's kernel. ``steps`` has a step of each optimizer that will update the table."""
    if not prefers_fbgemm(use_experimental_tbe):
        return Choice()
    if not on_device:
        return Choice(reason="FBGEMM: keeps its tables in memory of its own")
    require_matched_set()
    from lightning_rec.tbe.backends import fbgemm

    lack = fbgemm.lacks_for_table(dtype, width, device) or fbgemm.lacks_for_steps(steps)
    if lack:
        return Choice(reason=f"FBGEMM: {lack}")
    return Choice(False, None, steps[0].rule, steps[0].coefficients.eps) if steps else Choice(ours=False)
