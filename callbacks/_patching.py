"""Puts code around methods of single objects, and takes it away again.

Lightning gives a callback no hook around ``training_step``, and none for a batch that is fetched ahead. The nearest,
``on_train_batch_start``, comes before the model's own and before later callbacks', which may change model and batch.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


class Around:
    """Makes ``owner.name(...)`` call ``wrapper(method, ...)``. Several can be removed in any order."""

    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._attributes, self._name = vars(owner), name
        self._wrapper: Callable[..., Any] | None = wrapper
        self._method, self._shadowed = getattr(owner, name), vars(owner).get(name, _ABSENT)
        self._attributes[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._wrapper is None:
            return self._method(*args, **kwargs)
        return self._wrapper(self._method, *args, **kwargs)

    def remove(self) -> None:
        self._wrapper = None
        while isinstance(top := self._attributes.get(self._name), Around) and top._wrapper is None:
            _restore(self._attributes, self._name, top._shadowed)


@contextmanager
def replaced(replacements: Iterable[tuple[object, str, Any]]) -> Iterator[None]:
    """Give each owner that attribute for the length of the block."""
    shadowed = []
    for owner, name, value in replacements:
        shadowed.append((vars(owner), name, vars(owner).get(name, _ABSENT)))
        vars(owner)[name] = value
    try:
        yield
    finally:
        for entry in reversed(shadowed):
            _restore(*entry)


def _restore(attributes: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        del attributes[name]
    else:
        attributes[name] = value
