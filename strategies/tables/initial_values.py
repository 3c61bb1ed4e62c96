"""Values for tables on the meta device, made on their own device, and the same on every plan and world size."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_rec._common.ranks import digest
from lightning_rec._compat.meta_init import Write
from lightning_rec.strategies.weights.operators import RANDOM_FILLS, is_elementwise

Initializer = Callable[[Tensor], object]

_CHUNK_ELEMENTS = 1 << 20
_RESHAPES_NOTHING = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


def chunk_rows(width: int) -> int:
    """How many rows are made or sent at a time. Changing this changes the values of every meta table."""
    return max(1, _CHUNK_ELEMENTS // width)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _RESHAPES_NOTHING:
            self.calls.append((func, args[1:], kwargs or {}))
        return func(*args, **kwargs or {})


class InitialValues:
    """Makes a table chunk by chunk, each from its own seed, so that a rank makes only the rows that it holds."""

    def __init__(
        self,
        name: str,
        rows: int,
        width: int,
        initializer: Initializer,
        writes: Sequence[Write],
        seed: int,
        device: torch.device,
    ):
        """``writes`` are those to the weight on meta. ``initializer`` replaces the first, the constructor's."""
        self._rows, self._width, self._seed = rows, width, seed
        # A table of one chunk is quick to make anywhere, and its initializer may be any function.
        self._device = device if rows > chunk_rows(width) else torch.device("cpu")
        self._fill = initializer if rows <= chunk_rows(width) else _for_chunks(initializer, name, rows, width)
        self._writes = writes[1:] if writes and writes[0][:2] == (torch.ops.aten.normal_.default, ()) else writes
        for func, args, kwargs, span in self._writes:
            reads_tensors = any(
                isinstance(arg, Tensor) and (arg.dim() or arg.is_meta) for arg in (*args, *kwargs.values())
            )
            if span is None or reads_tensors or not (rows <= chunk_rows(width) or _treats_rows_alike(func)):
                raise ValueError(
                    f"Table '{name}' is on the meta device, so it is built a few rows at a time, but it was "
                    f"initialized by {func.__name__}, which does not treat whole rows alike. Use an initializer "
                    "such as uniform_ or normal_, set its weight in on_fit_start(), or build the table on the CPU."
                )

    def chunk(self, first_row: int) -> Tensor:
        values = torch.empty(min(chunk_rows(self._width), self._rows - first_row), self._width, device=self._device)
        with _seeded(self._device, digest(self._seed, first_row)), torch.no_grad():
            self._fill(values)
            for func, args, kwargs, span in self._writes:
                assert span is not None
                part = values[max(span.start - first_row, 0) : max(span.stop - first_row, 0)]
                func(part, *args, **_without_generator(kwargs))
        return values


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


def _without_generator(kwargs: dict[str, Any]) -> dict[str, Any]:
    """One of the user's would give each rank's first rows the same values."""
    return {name: value for name, value in kwargs.items() if name != "generator"}


def _treats_rows_alike(func: Any) -> bool:
    name: str = getattr(func, "overloadpacket", func).__name__
    return name.endswith("trunc_normal_") or name in RANDOM_FILLS or is_elementwise(name)


def _for_chunks(initializer: Initializer, name: str, rows: int, width: int) -> Initializer:
    """Replay on a chunk what ``initializer`` does to the whole table, since Xavier and its like read the shape."""
    whole = torch.empty(rows, width, device="meta")
    with _Recorder() as recorder:
        initializer(whole)
    if not recorder.calls:  # Some initializers, such as the truncated normal, skip meta tensors.
        return initializer
    for func, args, _ in recorder.calls:
        if not func.overloadpacket.__name__.endswith("_") or any(isinstance(arg, Tensor) for arg in args):
            raise ValueError(
                f"Table '{name}' is on the meta device, so it is built a few rows at a time, but its init_fn calls "
                f"{func}, which does not treat all rows alike. Use an init_fn such as uniform_ or normal_, or build "
                "the table on the CPU."
            )

    def replay(values: Tensor) -> None:
        for func, args, kwargs in recorder.calls:
            func(values, *args, **_without_generator(kwargs))

    return replay
