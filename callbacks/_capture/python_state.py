"""The Python values that a step can reach by the names in its code.

If the step changes one, a replay would drop that change. If anything else does, the graph is out of date.
"""

import pickle
import random
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum
from itertools import chain
from operator import getitem, is_
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_rec.callbacks._capture.graphs import Uncapturable
from lightning_rec.callbacks._capture.probe import Probe, is_users_module
from lightning_rec.nn.id_map import IdMap
from lightning_rec.strategies.pipeline.batch_parts import attributes
from lightning_rec.tbe.hash_index import HashIndex

_MOST_VALUES, _MOST_BYTES = 200_000, 2**16
_SCALARS = (str, bytes, int, float, complex, type(None), Enum, np.generic, torch.dtype, torch.device)
_OF_MODULES = frozenset({"_modules", "_parameters", "_buffers"})
_STATES: dict[type, Callable[[Any], object]] = {
    random.Random: random.Random.getstate,
    np.random.Generator: lambda generator: repr(generator.bit_generator.state),
    np.random.RandomState: lambda generator: pickle.dumps(generator.get_state()),
    torch.Generator: lambda generator: generator.get_state().numpy().tobytes(),
    np.ndarray: lambda array: array.flat[: _MOST_BYTES // max(array.itemsize, 1)].tobytes(),
    set: frozenset,
}


class PythonState:
    """As it was when this was made. Asking whether it still is makes no call in Python for each value."""

    def __init__(self, roots: Mapping[str, object], probe: Probe, device: torch.device) -> None:
        self._names, self._any_name = probe.names, not probe.users_names.isdisjoint({"getattr", "vars", "__dict__"})
        self._device, self._seen = device, dict[int, object]()
        self._slots: dict[Callable[[Any, Any], Any], tuple[list[Any], list[Any]]] = {
            getitem: ([], []),
            getattr: ([], []),
        }
        self._labels: dict[Callable[[Any, Any], Any], list[str]] = {getitem: [], getattr: []}
        self._holders: dict[str, Collection[Any]] = {}
        self._opaque: dict[str, tuple[Callable[[Any], object], Any]] = {}
        self.tensors: dict[str, Tensor] = {}
        """Those on the device, whose values a graph reads and writes by address."""
        self._waiting = deque([*roots.items(), *((type(o).__name__, o) for o in probe.owners.values())])
        for code, names in probe.codes.items():
            self._take_items(names, code.co_names, str)
        for function in probe.closures:
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                self._take(getattr, cell, "cell_contents", name)
        while self._waiting:
            self._visit(*self._waiting.popleft())
            if len(self._labels[getitem]) > _MOST_VALUES:
                raise Uncapturable(f"it can reach more than {_MOST_VALUES:,} Python values, too many to watch")
        self._values, self._marks = self._read(), self._mark()

    def change(self) -> str | None:
        """The name of something that has changed, if anything has."""
        marks = self._mark()
        if marks != self._marks:
            labels = [*self._holders, *self._opaque, *self.tensors, *self.tensors]
            return next(label for label, now, then in zip(labels, marks, self._marks, strict=True) if now != then)
        try:
            values = self._read()
        except (LookupError, AttributeError, ValueError) as error:
            return str(error)
        if all(map(is_, values, self._values)):
            return None
        each = zip(chain(*self._labels.values()), values, self._values, strict=True)
        return next((label for label, now, then in each if not _are_same(now, then)), None)

    def _read(self) -> list[Any]:
        return [value for get, (owners, keys) in self._slots.items() for value in map(get, owners, keys)]

    def _mark(self) -> list[object]:
        return [
            *map(len, self._holders.values()),
            *[state(value) for state, value in self._opaque.values()],
            *map(Tensor.data_ptr, self.tensors.values()),
            *[tensor.requires_grad for tensor in self.tensors.values()],
        ]

    def _take(self, get: Callable[[Any, Any], Any], owner: Any, key: Any, label: str) -> None:
        try:
            self._waiting.append((label, get(owner, key)))
        except ValueError:  # A cell that is still empty.
            return
        self._slots[get][0].append(owner)
        self._slots[get][1].append(key)
        self._labels[get].append(label)

    def _take_items(self, mapping: Mapping[Any, Any], keys: Iterable[Any], label: Callable[[Any], str]) -> None:
        for key in [key for key in keys if key in mapping]:
            self._take(getitem, mapping, key, label(key))

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, _SCALARS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        label += "'" * (label in self._holders or label in self.tensors or label in self._opaque)
        if isinstance(value, Tensor):
            if value.device != self._device:
                self._opaque[label] = (lambda tensor: tensor._version), value
            elif value.layout == torch.strided:
                self.tensors[label] = value
        elif state := next((state for kind, state in _STATES.items() if isinstance(value, kind)), None):
            self._opaque[label] = state, value
        elif isinstance(value, dict):
            self._holders[label] = value
            path, _, name = label.rpartition(".")
            self._take_items(value, value, lambda key: f"{path}.{key}" if name in _OF_MODULES else f"{label}[{key!r}]")
        elif isinstance(value, list | tuple | deque):
            self._holders[label] = value
            for index in range(min(len(value), _MOST_VALUES + 1)):
                self._take(getitem, value, index, f"{label}[{index}]")
        elif isinstance(value, MethodType):
            self._waiting.append((label, value.__self__))
        elif isinstance(value, type | ModuleType):
            if is_users_module(value.__module__ if isinstance(value, type) else value.__name__):
                self._take_items(vars(value), self._names, lambda name: f"{label}.{name}")
        elif not isinstance(value, Metric | MetricCollection | FunctionType):
            self._visit_object(label, value)

    def _visit_object(self, label: str, value: Any) -> None:
        package = type(value).__module__.partition(".")[0]
        is_layer = isinstance(value, nn.Module)
        is_layer |= type(value).__module__ in (IdMap.__module__, HashIndex.__module__)
        if not (is_layer or is_users_module(package) or package in ("types", "argparse", "torchrec")):
            return
        own = getattr(value, "__dict__", None)
        for name in attributes(value):
            if name in self._names or name in _OF_MODULES or (self._any_name and not name.startswith("_")):
                in_dict = own and name in own
                self._take(getitem if in_dict else getattr, own if in_dict else value, name, f"{label}.{name}")
        if own is not None and is_users_module(package):
            self._holders[f"the attributes of {label}"] = own
        self._waiting += [(cls.__name__, cls) for cls in type(value).__mro__]


def _are_same(now: Any, then: Any) -> bool:
    return now is then or (isinstance(now, _SCALARS) and type(now) is type(then) and bool(now == then))
