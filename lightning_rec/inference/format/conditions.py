"""Conditions on the sizes of a request, as JSON.

A term is a number, ``{"size": [input, dim]}`` or ``{"op": name, "args": [terms]}``, with an operator of ``python.*``.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning_rec.inference.format.graph import SIZE_ARITHMETIC

Term = Any
Place = tuple[str, int]
"""One dimension of one input of the graph."""


def evaluate(term: Term, sizes: Mapping[Place, int]) -> Any:
    if not isinstance(term, dict):
        return term
    if "size" in term:
        return sizes[tuple(term["size"])]
    return SIZE_ARITHMETIC[term["op"]](*(evaluate(argument, sizes) for argument in term["args"]))


def holds(term: Term, sizes: Mapping[Place, int]) -> bool:
    try:
        return bool(evaluate(term, sizes))
    except ZeroDivisionError:
        return False


def places_in(term: Term) -> Iterator[Place]:
    if isinstance(term, dict):
        if "size" in term:
            yield tuple(term["size"])
        for argument in term.get("args", ()):
            yield from places_in(argument)


def place_text(place: Place) -> str:
    return f"{place[0]}.shape[{place[1]}]"
