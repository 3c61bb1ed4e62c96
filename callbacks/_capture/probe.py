"""Watches one eager step, to learn what its Python code can depend on and what it does with the batch."""

import dis
import gc
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lightning_rec.strategies.lookup.adapters import ModuleAdapter

_LIGHTNING = frozenset({"lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"})
_LIBRARIES = _LIGHTNING | sys.stdlib_module_names | {"torch", "torchrec", "torchmetrics", "fbgemm_gpu", "numpy"}
_LIBRARIES |= {"wrapt", "typing_extensions", "sympy", "cuda", "triton", ""}
_OUR_MODELS = ("lightning_rec.ranker", "lightning_rec._piecewise")
_LAYERS = ("torch.nn.modules.", "torchrec.", "lightning_rec.nn.", "lightning_rec.tbe.hash_index")
_OF_TABLES = ("padding_idx", "mode", "max_norm", "scale_grad_by_freq", "include_last_offset", "sparse", "training")
_PROGRESS = frozenset(
    {"global_step", "total_batch_idx", "is_last_batch", "fit_loop", "get_last_lr", "last_epoch", "should_stop"}
    | {"callback_metrics", "logged_metrics", "progress_bar_metrics", "experiment", "log_metrics"}
)
_SAME_WHEN_PADDED = frozenset({"device", "dtype", "is_cuda", "requires_grad", "layout", "grad"})


def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    return name in _OUR_MODELS if package == "lightning_rec" else package not in _LIBRARIES


def is_users(frame: FrameType) -> bool:
    return is_users_module(frame.f_globals.get("__name__") or "")


class BatchIndex(int):
    """Has an identity, by which it can be followed from call to call."""


class Probe(TorchFunctionMode):
    """Everything here errs on the side of caution: code that has run counts with all of its branches."""

    def __init__(self) -> None:
        super().__init__()
        self.names = set(_OF_TABLES)
        """The attributes and globals that the step's code mentions."""
        self.users_names: set[str] = set()
        self.owners: dict[int, object] = {}
        """The objects whose methods, of the user's writing, ran."""
        self.touched: set[int] = set()
        """The identities of the tensors that were used other than as the ids or weights of a pooled lookup."""
        self.used_by_user: set[int] = set()
        """Those that the user's own code has handed to torch."""
        self.lookups: list[list[int]] = []
        """Those of such ids, each with its weights."""
        self.effect: str | None = None
        self.codes: dict[CodeType, dict[str, Any]] = {}
        """The user's, each with its globals."""
        self.closures: list[FunctionType] = []
        self._index_names: dict[CodeType, str] = {}
        self._index_passed: set[tuple[CodeType, int]] = set()
        self._kept: list[Tensor] = []
        self._paused = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = sys.getprofile()
        with torch.compiler.set_stance("force_eager"), self:
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                # cProfile's is no callable.
                before.enable() if hasattr(before, "enable") else sys.setprofile(before)  # type: ignore[union-attr]

    def unwatched(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For a call that is made again after each replay."""
        self._touch((args, kwargs))
        return self._call_paused(function, *args, **kwargs)

    def look_up(self, call: Callable[..., Any], adapter: ModuleAdapter, *args: Any) -> Any:
        """Goes around the dispatcher's ``call``."""
        result = self._call_paused(call, adapter, *args)
        per_id, others = self._call_paused(adapter.paddable, *args)
        self._touch(others)
        self._kept += per_id
        self.lookups.append(list(map(id, per_id)))
        return result

    def _call_paused(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, self._paused = self._paused, True
        try:
            return function(*args, **kwargs)
        finally:
            self._paused = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(func, "__self__", None), "__name__", None)
        if not self._paused and name not in _SAME_WHEN_PADDED:
            touched = self._call_paused(self._touch, (args, kwargs))
            caller = sys._getframe(1)
            if is_users(caller) or caller.f_globals.get("__name__", "").startswith("torch.nn."):
                self.used_by_user |= touched
        return func(*args, **kwargs or {})

    def _touch(self, values: Any) -> set[int]:
        touched = {id(value) for value in tree_leaves(values) if isinstance(value, Tensor)}
        self.touched |= touched
        return touched

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if self._paused:
            return
        if event == "c_call" and is_users(frame):
            home, name = getattr(function, "__module__", None), function.__name__
            if home in ("time", "posix", "io", "_io") or name in ("print", "write", "next", "now"):
                self._note(f"it calls {name}() at {_place(frame)}")
        elif event == "call":
            self._on_call(frame)

    def _on_call(self, frame: FrameType) -> None:
        code, module, caller = frame.f_code, frame.f_globals.get("__name__") or "", frame.f_back
        if module.startswith(_LAYERS):
            self.names.update(code.co_names)
        by_user = caller is not None and is_users(caller)
        if caller is not None and by_user and module == "logging":
            self._note(f"it writes to a log at {_place(caller)}")
        if not (is_users(frame) or (by_user and module.partition(".")[0] in _LIGHTNING)):
            return
        arguments = frame.f_locals
        indices = [name for name, value in arguments.items() if _has_index(value)]
        if indices and caller is not None:
            self._index_passed.add((caller.f_code, caller.f_lasti))
        if is_users(frame):
            self.codes[code] = frame.f_globals
            if indices:
                self._index_names[code] = indices[0]
            if "self" in arguments:
                self.owners[id(arguments["self"])] = arguments["self"]

    def _note(self, effect: str) -> None:
        self.effect = self.effect or effect

    def conclude(self) -> None:
        """Read the code that has run."""
        passed = Counter(code for code, _ in self._index_passed)
        for code in self.codes:
            instructions, where = list(dis.get_instructions(code)), f"{code.co_qualname}()"
            self.users_names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
            for name in sorted(_PROGRESS.intersection(code.co_names)):
                self._note(f"{where} uses `{name}`")
            for each in instructions:
                if each.opname == "STORE_GLOBAL" or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars):
                    self._note(f"{where} sets `{each.argval}`")
            index = self._index_names.get(code)
            loads = [each for each in instructions if any(kind in each.opname for kind in ("LOAD_FAST", "LOAD_DEREF"))]
            if sum(_names_of(each).count(index) for each in loads) > passed[code] or index in code.co_cellvars:
                self._note(f"{where} uses `{index}`")
            if any("epoch" in _names_of(each) for each in loads):
                self.users_names.add("current_epoch")
        self.names |= self.users_names | ({"_hparams"} if "hparams" in self.users_names else set())
        # A frame does not show its cells, nor its function.
        closed = [code for code in self.codes if set(code.co_freevars) - {"__class__"}]
        closed = [code for code in closed if not code.co_name.endswith(("comp>", "expr>"))]
        referrers = gc.get_referrers(*closed) if closed else []
        self.closures = [each for each in referrers if isinstance(each, FunctionType) and each.__code__ in closed]
        for code in set(closed) - {function.__code__ for function in self.closures} if gc.get_freeze_count() else ():
            self._note(f"gc.freeze() may hide the variables of {code.co_qualname}()")


def _has_index(value: object) -> bool:
    """It may be among ``*args`` or ``**kwargs``."""
    values = value.values() if type(value) is dict else value if type(value) is tuple else [value]
    return BatchIndex in map(type, values)


def _names_of(instruction: dis.Instruction) -> tuple[Any, ...]:
    """Python 3.13 loads two variables in one instruction."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
