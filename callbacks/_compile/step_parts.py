"""Divides a training step into what is compiled and what must stay eager."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch._dynamo.eval_frame import skip_code
from torchmetrics import Metric, MetricCollection
from torchrec import EmbeddingBagCollection, EmbeddingCollection, JaggedTensor, KeyedJaggedTensor

from lightning_rec.callbacks._compile.compilation import INTENDED_BREAK, with_own_cache
from lightning_rec.callbacks._compile.hoisting import Hoisting
from lightning_rec.strategies.lookup.modules import attachment_of

Replacement = tuple[object, str, Callable[..., Any]]

_MANUAL_OPTIMIZATION = ("manual_backward", "clip_gradients", "toggle_optimizer", "untoggle_optimizer")


def replacements(model: LightningModule, hoisting: Hoisting) -> Iterator[Replacement]:
    """The methods to swap while the compiled step runs."""
    yield from _of_module(model, hoisting)
    if not model.automatic_optimization:
        optimizers, schedulers = model.optimizers(), model.trainer.lr_scheduler_configs
        calls: list[tuple[object, str]] = [(model, name) for name in _MANUAL_OPTIMIZATION]
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            calls += [(optimizer, "step"), (optimizer, "zero_grad")]
        calls += [(config.scheduler, "step") for config in schedulers]
        yield from ((owner, name, _eagerly(getattr(owner, name))) for owner, name in calls)


def mark_jagged(jagged: JaggedTensor | KeyedJaggedTensor) -> None:
    """Tell the compiler that the number of ids varies, which spares it a first graph for one fixed number."""
    for tensor in (jagged.values(), jagged.weights_or_none()):
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)


def _of_module(module: nn.Module, hoisting: Hoisting) -> Iterator[Replacement]:
    if _stays_eager(module):
        for name in ("forward", "update") if isinstance(module, Metric | MetricCollection) else ("forward",):
            yield module, name, hoisting.forward_of(module, _eagerly(getattr(module, name)))
    elif _is_stock_block(module):
        yield module, "forward", _as_own_frame(module.forward)
    else:
        for child in module.children():
            yield from _of_module(child, hoisting)


def _stays_eager(module: nn.Module) -> bool:
    # Collections split their ids by sizes that change with each batch, and metrics count their calls in
    # Python.
    by_kind = isinstance(module, EmbeddingBagCollection | EmbeddingCollection | Metric | MetricCollection)
    sparse_gradient = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    return by_kind or sparse_gradient or attachment_of(module) is not None


def _is_stock_block(module: nn.Module) -> bool:
    blocks = nn.Sequential | nn.TransformerEncoder | nn.TransformerEncoderLayer | nn.TransformerDecoder
    return isinstance(module, blocks) and not any(map(_stays_eager, module.modules()))


def _as_own_frame(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo gives up a function with a lookup in a loop, and starts no graph in torch's own modules."""

    def block(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    return with_own_cache(block)


def _eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable(reason=INTENDED_BREAK)  # type: ignore[untyped-decorator]
    def outside_graph(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        for value in result.values() if isinstance(result, dict) else ():
            if isinstance(value, JaggedTensor):
                mark_jagged(value)
        return result

    def eager_call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return outside_graph(*args, **kwargs)
        with torch._dynamo.error_on_graph_break(False):
            return outside_graph(*args, **kwargs)

    # Callers still trace into it. As a frame of its own, it would be compiled again for every module.
    skip_code(eager_call.__code__)
    return eager_call
