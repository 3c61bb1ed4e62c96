"""Walks batches and results. torch's pytree does not serve, since it takes an unregistered dataclass for a leaf."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

Path = tuple[Hashable, ...]
Children = Callable[[Any], Mapping[Any, Any] | None]


def children(value: Any) -> Mapping[Any, Any] | None:
    """What a mapping, dataclass, named tuple, tuple or list holds, by key, name or index. None for anything else."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "__match_args__", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def leaves(value: Any, children: Children = children, path: Path = (), deepest: int = 64) -> Iterator[tuple[Path, Any]]:
    """Everything in ``value`` that has no children, or lies at the greatest depth, with its path."""
    inside = children(value) if len(path) < deepest else None
    if inside is None:
        yield path, value
    else:
        for step, child in inside.items():
            yield from leaves(child, children, (*path, step), deepest)
