"""Walks the nested arguments and results of a model, and rebuilds results without the user's classes."""

import copy
import dataclasses
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, cast

from torch import Tensor

from lightning_rec._common import trees
from lightning_rec._compat.torchrec import is_a
from lightning_rec.inference.format.errors import ExportError

Path = tuple[int | str, ...]
Template = dict[str, Any]
CONSTANTS = (bool, int, float, str, type(None))


def _child_name(name: str, parent: Any, step: int | str) -> str:
    return f"{name}[{step!r}]" if isinstance(parent, Mapping) or isinstance(step, int) else f"{name}.{step}"


def leaves(value: Any, name: str, path: Path) -> Iterator[tuple[str, Path, Any]]:
    """Everything in ``value`` that is no container, with its name as Python would write it and its path."""
    children = trees.children(value)
    if children is None:
        yield name, path, value
    else:
        for step, child in children.items():
            yield from leaves(child, _child_name(name, value, step), (*path, step))


def replace_leaves(value: Any, new: Mapping[Path, Any], path: Path = ()) -> Any:
    """A copy of ``value``, in the same classes, with the leaves at the given paths replaced."""
    children = trees.children(value)
    if children is None:
        return new.get(path, value)
    children = {step: replace_leaves(child, new, (*path, step)) for step, child in children.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(children.values())
    if isinstance(value, Mapping):
        return children
    result = copy.copy(value)
    for field, child in children.items():
        object.__setattr__(result, field, child)
    return result


def follow(values: list[Any], path: Path) -> list[Any]:
    """What each of ``values`` holds at ``path``. A dict may stand in for a dataclass, and the reverse."""
    for step in path:
        if isinstance(step, int):
            values = [value[step] for value in values]
        else:
            values = [value[step] if isinstance(value, Mapping) else getattr(value, step) for value in values]
    return values


def flatten_result(value: Any, tensors: dict[str, Tensor], name: str = "result") -> Template:
    """Add the tensors of a model's result to ``tensors``, and return the JSON from which to rebuild it."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"kind": "tensor", "name": name}
    if isinstance(value, CONSTANTS):
        return {"kind": "constant", "value": value}

    template: Template
    children: Mapping[Any, Any] | None
    if is_a(value, "JaggedTensor"):
        template = {"kind": "jagged"}
        children = {"values": value.values(), "lengths": value.lengths(), "weights": value.weights_or_none()}
    elif is_a(value, "KeyedTensor"):
        template = {"kind": "keyed", "keys": list(value.keys()), "widths": list(value.length_per_key())}
        children = {"values": value.values(), "key_dim": value.key_dim()}
    else:
        template = {"kind": _container_kind(value)}
        children = trees.children(value)
    if children is None or not all(isinstance(step, int | str) for step in children):
        raise ExportError(
            f"The model's {name} is a {type(value).__name__}, which cannot be exported. Return tensors, "
            "JaggedTensors or KeyedTensors, alone or in tuples, lists, dataclasses or dicts with text keys."
        )
    template["items"] = [
        [step, flatten_result(child, tensors, _child_name(name, value, step))] for step, child in children.items()
    ]
    return template


def _container_kind(value: Any) -> str:
    if isinstance(value, Mapping):
        return "dict"
    if dataclasses.is_dataclass(value) or hasattr(value, "__match_args__"):
        return "record"
    return "list" if isinstance(value, list) else "tuple"


Rebuild = Callable[[Mapping[str, Sequence[Tensor]], int], Iterable[Any]]


def result_builder(template: Template) -> Rebuild:
    """A function from each tensor's share per request, and the number of requests, to their results."""
    if template["kind"] == "tensor":
        return lambda shares, _: shares[template["name"]]
    if template["kind"] == "constant":
        return lambda _, count: repeat(template["value"], count)

    steps = [step for step, _ in template["items"]]
    builders = [result_builder(child) for _, child in template["items"]]
    makers: dict[str, Callable[[Any], Any]] = {
        "tuple": tuple,
        "list": list,
        "dict": lambda items: dict(zip(steps, items, strict=True)),
    }
    if template["kind"] in ("jagged", "keyed"):
        # Only now, as TorchRec loads Dynamo.
        from torchrec import JaggedTensor, KeyedTensor

        makers["jagged"] = lambda items: JaggedTensor(**dict(zip(steps, items, strict=True)))
        makers["keyed"] = lambda items: KeyedTensor(list(template["keys"]), list(template["widths"]), *items)
    if template["kind"] == "record":
        makers["record"] = cast(Any, namedtuple("Result", steps, rename=True))._make
    make = makers[template["kind"]]
    if not builders:
        return lambda _, count: [make(()) for _ in range(count)]
    return lambda shares, count: map(make, zip(*(build(shares, count) for build in builders), strict=True))
