"""The global random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


class RandomState:
    """Those of Python, NumPy, torch and the device, as they were when this was made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), [torch.get_rng_state()]
        if device.type != "cpu":
            self._torch.append(torch.get_device_module(device).get_rng_state(device))

    def matches(self, other: "RandomState") -> bool:
        same_numpy = all(map(np.array_equal, self._numpy, other._numpy))
        return self._python == other._python and same_numpy and all(map(torch.equal, self._torch, other._torch))

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw from this state within the block, and go on afterwards as if nothing had been drawn."""
        present = RandomState(self._device)
        self._apply()
        try:
            yield
        finally:
            present._apply()

    def _apply(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch[0])
        for state in self._torch[1:]:
            torch.get_device_module(self._device).set_rng_state(state, self._device)
