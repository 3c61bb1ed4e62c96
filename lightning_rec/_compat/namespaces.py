"""Lets classes written on ``lightning.pytorch`` serve ``pytorch_lightning``, a second copy of the same code."""

from functools import cache, partial
from importlib import import_module
from typing import Any, TypeVar

from lightning.pytorch import Callback as LightningCallback
from wrapt import register_post_import_hook

T = TypeVar("T")

_COPIES = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def _lightning_base(cls: type) -> type:
    """The nearest class that Lightning defines, in either copy."""
    return next(c for c in cls.__mro__ if c.__module__.startswith((*_COPIES, *_COPIES.values())))


def _copy_of(value: T) -> T:
    module, name = value.__module__, value.__name__  # type: ignore[attr-defined]
    package = next(package for package in _COPIES if module.startswith(package))
    copy: T = getattr(import_module(module.replace(package, _COPIES[package], 1)), name)
    return copy


def as_for(value: T, peer: object) -> T:
    """One of ``lightning``'s classes, from the copy that ``peer`` belongs to: a Trainer, or any part of one."""
    return value if _lightning_base(type(peer)).__module__.startswith(tuple(_COPIES)) else _copy_of(value)


def rebased(cls: type[T], peer: object) -> type[T]:
    """``cls``, whose ``super()`` calls reach the copy of its base that ``peer`` belongs to."""
    base = _lightning_base(cls)
    own: type = cls
    result: type[T] = _rebased(own, base, as_for(base, peer))
    return result


@cache
def _rebased(cls: type, base: type, wanted: type) -> Any:
    if wanted is base:
        return cls
    # This comes between `cls` and its base in the method resolution order.
    bridge = type(wanted.__name__, (wanted, base), {"__module__": wanted.__module__})
    return type(cls.__name__, (cls, bridge), {"__module__": cls.__module__, "__qualname__": cls.__qualname__})


def accept_in_both(cls: type) -> None:
    """Make a subclass of one of Lightning's abstract classes pass the other copy's type checks too."""
    register_post_import_hook(lambda _: _copy_of(_lightning_base(cls)).register(cls), "pytorch_lightning")  # type: ignore[attr-defined]


class Callback(LightningCallback):
    """A callback for the Trainer of either copy."""


def _serve_both(_: object) -> None:
    Callback.__bases__ = (LightningCallback, _copy_of(LightningCallback))
    # A Trainer refuses a module of the other copy before it calls its strategy, and says why only for a bare one.
    for package in ("lightning.pytorch", "pytorch_lightning"):
        for name in ("compile", "model_helpers"):
            names = vars(import_module(f"{package}.utilities.{name}"))
            names["_check_mixed_imports"] = partial(_refuse_other_copy, package)


def _refuse_other_copy(package: str, instance: object) -> None:
    other = "pytorch_lightning" if package == "lightning.pytorch" else "lightning.pytorch"
    if any(base.__module__.startswith(f"{other}.") for base in type(instance).__mro__):
        raise TypeError(
            f"{type(instance).__qualname__} is built on `{other}`, but the Trainer is from `{package}`. The two "
            "namespaces cannot be mixed: import the Trainer, the module and the callbacks from one of them."
        )


register_post_import_hook(_serve_both, "pytorch_lightning")
