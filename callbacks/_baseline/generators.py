"""Finds the user's own random generators, so that the reference model draws what the run is about to draw."""

import gc
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

GENERATORS = random.Random, np.random.RandomState, np.random.Generator, torch.Generator

_HOLDERS = list, tuple, dict, partial, property, staticmethod, classmethod, CellType, MethodType, BuiltinMethodType
_LIBRARIES = sys.stdlib_module_names | {
    *("lightning", "lightning_rec", "pytorch_lightning"),
    *("numpy", "pandas", "torch", "torchmetrics", "torchrec"),
}
_MOST_ITEMS = 1000


@contextmanager
def wound_back(generators: Sequence[Any]) -> Iterator[None]:
    """After the block, the generators go on as if it had drawn nothing."""
    with ExitStack() as undo:
        for generator in generators:
            if isinstance(generator, np.random.Generator):
                undo.callback(setattr, generator.bit_generator, "state", generator.bit_generator.state)
            elif isinstance(generator, random.Random):
                undo.callback(generator.setstate, generator.getstate())
            else:
                undo.callback(generator.set_state, generator.get_state())
        yield


def generators_in_reach(roots: Iterable[Any]) -> list[Any]:
    """Those that the user's code reaches through globals, closures and classes, which no copy can replace.

    Not all in the process, since one that a loader's thread is drawing from must not be wound back.
    """
    seen: dict[int, Any] = {}
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            waiting += _reached_from(value)
    found = (value for value in seen.values() if issubclass(type(value), GENERATORS))
    return [generator for generator in found if not isinstance(generator, random.SystemRandom)]


def _reached_from(value: Any) -> list[Any]:
    kind = type(value)
    if kind in _HOLDERS:
        return [] if kind in (list, tuple, dict) and len(value) > _MOST_ITEMS else gc.get_referents(value)
    if _in_library((value if issubclass(kind, type | FunctionType) else kind).__module__):
        return []
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__]
    if kind is not FunctionType:
        return [kind, *gc.get_referents(value)]
    names, scopes = set(_names(value.__code__)), [value.__globals__]
    reached = [value.__closure__, value.__defaults__, value.__kwdefaults__]
    for scope in scopes:
        named = [scope[name] for name in names & scope.keys()]
        reached += named
        modules = (vars(each) for each in named if type(each) is ModuleType and not _in_library(each.__name__))
        scopes += [module for module in modules if all(module is not known for known in scopes)]
    return reached


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _in_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
