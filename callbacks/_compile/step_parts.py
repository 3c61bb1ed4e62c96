"""Divides a training step into what is compiled and what must stay eager."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code
from torchmetrics import Metric, MetricCollection

from lightning_rec._common.tables import TableModule, is_collection
from lightning_rec._compat.torch import eagerly
from lightning_rec._compat.torchrec import is_a
from lightning_rec.callbacks._compile.compilation import with_own_cache
from lightning_rec.callbacks._compile.hoisting import hoistable
from lightning_rec.strategies.lookup.modules import attachment_of

Replacement = tuple[object, str, Callable[..., Any]]

_MANUAL_OPTIMIZATION = ("manual_backward", "clip_gradients", "toggle_optimizer", "untoggle_optimizer")


class PostponedLogs:
    """Keeps the calls of ``self.log``, which Dynamo cannot trace, with the values that they had."""

    def __init__(self, model: LightningModule) -> None:
        self._methods: dict[tuple[int, str], tuple[nn.Module, Callable[..., Any]]] = {}
        self._loggers = {name: self.as_outside(model, name) for name in ("log", "log_dict")}
        self._calls: list[tuple[str, Any, Any]] = []

    def as_outside(self, owner: nn.Module, name: str) -> Callable[..., Any]:
        """Calls the method that is there before each step swaps it. `CaptureStep` may have swapped it first."""
        self._methods[id(owner), name] = owner, getattr(owner, name)
        return lambda *args, **kwargs: self._methods[id(owner), name][1](*args, **kwargs)

    def start_step(self) -> None:
        self._methods = {key: (owner, getattr(owner, key[1])) for key, (owner, _) in self._methods.items()}
        self._calls.clear()

    def postponed(self, method: str) -> Callable[..., None]:
        calls = self._calls

        def log(*args: Any, **kwargs: Any) -> None:
            graph = kwargs.get("enable_graph", False)
            calls.append((method, [_as_it_is_now(arg, graph) for arg in args], _as_it_is_now(kwargs, graph)))

        skip_code(log.__code__)
        return log

    def flush(self) -> None:
        calls, self._calls[:] = list(self._calls), []
        for method, args, kwargs in calls:
            self._loggers[method](*args, **kwargs)
            self.flush()  # Within the step, `log_dict` calls the postponed `log`.


def _as_it_is_now(value: Any, graph: bool) -> Any:
    if isinstance(value, Tensor):
        # An output that could have a gradient gets one of zeros, and zero times an infinite slope is NaN.
        return (value if graph else value.detach()).clone()
    if isinstance(value, Mapping):
        return {key: _as_it_is_now(item, graph) for key, item in value.items()}
    return value


skip_code(_as_it_is_now.__code__)


def replacements(model: LightningModule, hoist: bool, logs: PostponedLogs) -> Iterator[Replacement]:
    """The methods to swap while the compiled step runs."""
    yield from ((model, name, logs.postponed(name)) for name in ("log", "log_dict"))
    yield from _of_module(model, hoist, logs)
    if not model.automatic_optimization:
        optimizers, schedulers = model.optimizers(), model.trainer.lr_scheduler_configs
        calls: list[tuple[object, str]] = [(model, name) for name in _MANUAL_OPTIMIZATION]
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            calls += [(optimizer, "step"), (optimizer, "zero_grad")]
        calls += [(config.scheduler, "step") for config in schedulers]
        yield from ((owner, name, _eagerly(getattr(owner, name))) for owner, name in calls)


def mark_jagged(jagged: Any) -> None:
    """Tell the compiler that the number of ids varies, which spares it a first graph for one fixed number."""
    for tensor in (jagged.values(), jagged.weights_or_none()):
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)


def _of_module(module: nn.Module, hoist: bool, logs: PostponedLogs) -> Iterator[Replacement]:
    if isinstance(module, Metric | MetricCollection):
        # A metric is logged as an object, so its log cannot wait until it has changed.
        for name in ("forward", "update", "reset"):
            yield module, name, _eagerly(logs.as_outside(module, name), first=logs.flush)
    elif _stays_eager(module):
        eager = _eagerly(module.forward)
        yield module, "forward", hoistable(module, eager) if hoist else eager
    elif _is_stock_block(module):
        yield module, "forward", _as_own_frame(module.forward)
    else:
        for child in module.children():
            yield from _of_module(child, hoist, logs)


def _stays_eager(module: nn.Module) -> bool:
    # Collections split their ids by sizes that change with each batch, and metrics count their calls in
    # Python.
    by_kind = isinstance(module, Metric | MetricCollection) or is_collection(module)
    sparse_gradient = isinstance(module, TableModule) and module.sparse
    return by_kind or sparse_gradient or attachment_of(module) is not None


def _is_stock_block(module: nn.Module) -> bool:
    blocks = nn.Sequential | nn.TransformerEncoder | nn.TransformerEncoderLayer | nn.TransformerDecoder
    return isinstance(module, blocks) and not any(map(_stays_eager, module.modules()))


def _as_own_frame(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo gives up a function with a lookup in a loop, and starts no graph in torch's own modules."""

    def block(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    return with_own_cache(block)


def _eagerly(function: Callable[..., Any], first: Callable[[], None] = lambda: None) -> Callable[..., Any]:
    def outside_graph(*args: Any, **kwargs: Any) -> Any:
        first()
        result = function(*args, **kwargs)
        for value in result.values() if isinstance(result, dict) else ():
            if is_a(value, "JaggedTensor"):
                mark_jagged(value)
        return result

    return eagerly(outside_graph)
