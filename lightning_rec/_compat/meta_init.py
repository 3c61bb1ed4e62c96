"""Remembers what is done to the weight of an embedding module on the meta device, where torch forgets it.

So ``nn.init.normal_(table.weight, std=0.01)`` means the same for a table that gets its memory later.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Write(NamedTuple):
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rows: range | None
    """None if it went to anything but a range of whole rows."""


class _Log(NamedTuple):
    storage: torch.UntypedStorage
    width: int
    writes: list[Write]

    def covers(self, tensor: object) -> bool:
        return (
            isinstance(tensor, Tensor) and tensor.layout == torch.strided and tensor.untyped_storage() is self.storage
        )

    def add(self, target: Tensor, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        (first, rest), (count, more) = (
            divmod(int(target.storage_offset()), self.width),
            divmod(target.numel(), self.width),
        )
        is_rows = not (rest or more) and target.is_contiguous()
        self.writes.append(Write(func, args, kwargs, range(first, first + count) if is_rows else None))


class _Recorder(TorchDispatchMode):
    def __init__(self, log: _Log) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._log = log

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable and args and self._log.covers(args[0]):
            self._log.add(args[0], func, args[1:], kwargs or {})
        return func(*args, **kwargs or {})


class _Remembering(Tensor):
    """The weight, or a view of it."""

    history: _Log

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Remembering))
        log = own.history

        def remembering(result: Tensor) -> Tensor:
            if type(result) is Tensor and log.covers(result):
                result = result.as_subclass(_Remembering)
                result.history = log
            return result

        with torch._C.DisableTorchFunctionSubclass():
            if func.__name__ == "__get__" and func.__self__.__name__ == "is_meta":
                _note_skipped_initializer(own)
            with _Recorder(log):
                result = func(*args, **kwargs or {})
            return tree_map_only(Tensor, remembering, result) if isinstance(result, Tensor | tuple | list) else result


class _MetaWeight(_Remembering, nn.Parameter):
    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True, **attributes: Any) -> Any:
        """Loaders make the real parameter by calling the class of the one on meta, with its attributes."""
        return nn.Parameter(torch.empty(0) if data is None else data, requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = nn.Parameter(torch.empty(self.shape, dtype=self.dtype, device="meta"), self.requires_grad)
        _remember(copy, list(self.history.writes))
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(torch.empty(self.shape, dtype=self.dtype, device="meta"), self.requires_grad).__reduce_ex__(
            protocol
        )


def _note_skipped_initializer(tensor: _Remembering) -> None:
    """Some of torch's initializers only ask whether the tensor is on meta, and return."""
    frame = sys._getframe(2)
    if frame.f_globals["__name__"] == "torch.nn.init":
        code = frame.f_code
        given = {name: frame.f_locals[name] for name in code.co_varnames[1 : code.co_argcount]}
        tensor.history.add(tensor, frame.f_globals[code.co_name], (), given)


def _remember(weight: Tensor, writes: list[Write]) -> None:
    vars(weight)["history"] = _Log(weight.untyped_storage(), max(weight.shape[1], 1), writes)
    weight.__class__ = _MetaWeight


def _on_new_parameter(module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
    is_table = name == "weight" and isinstance(module, nn.Embedding | nn.EmbeddingBag)
    if is_table and type(weight) is nn.Parameter and weight.is_meta and weight.dim() == 2:
        _remember(weight, [])


def take_writes(weight: Tensor) -> list[Write]:
    """What was done to the weight on meta, which from here on is an ordinary parameter."""
    if type(weight) is _MetaWeight:
        weight.__class__ = nn.Parameter  # type: ignore[assignment]
        vars(weight)["_meta_writes"] = vars(weight).pop("history").writes
    writes: list[Write] = vars(weight).get("_meta_writes", []) if weight.is_meta else []
    return writes


def install() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_on_new_parameter)
