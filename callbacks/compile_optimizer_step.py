"""Compiles the optimizer's update."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_rec._common.tables import find_tables
from lightning_rec._compat.namespaces import Callback
from lightning_rec.callbacks._compile.compilation import Compilation, resolve_backend, with_own_cache
from lightning_rec.callbacks._compile.dense_updates import Bucket, next_buckets, update, why_eager
from lightning_rec.optim.split import parts_of
from lightning_rec.strategies.fused_optim.updates import after_closure
from lightning_rec.strategies.lookup.modules import attachment_of


class CompileOptimizerStep(Callback):
    """Compiles the update of SGD, Adagrad, Adam and AdamW, alone or as parts of a ``SplitOptimizer``.

    The closure, clipping and the loss scaler run eagerly before it. The optimizer keeps its class, its groups
    and its state, so schedulers and checkpoints are as without this callback. Fused tables keep their own
    kernel.

    Args:
        backend: As for ``torch.compile``.
        fullgraph: As for ``torch.compile``.
        dynamic: As for ``torch.compile``. None means static, since parameters keep their shapes.
        mode: As for ``torch.compile``.
    """

    def __init__(
        self,
        backend: str | Callable[..., Any] = "inductor",
        fullgraph: bool = False,
        dynamic: bool | None = None,
        mode: str | None = None,
    ) -> None:
        self._arguments: dict[str, Any] = {
            "backend": resolve_backend(backend, mode),
            "fullgraph": fullgraph,
            "dynamic": bool(dynamic),
            "mode": mode,
        }
        self._compilation = Compilation("CompileOptimizerStep")
        self._installed = ExitStack()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._compilation = Compilation("CompileOptimizerStep")
        parts = list(parts_of(trainer.optimizers))
        reasons = [why_eager(part, group) for part in parts for group in part.param_groups]
        eager = " and ".join(dict.fromkeys(filter(None, reasons)))
        if all(reasons):
            raise ValueError(
                "CompileOptimizerStep has nothing to compile: the model's optimizer is "
                f"{eager or 'missing'}. It compiles SGD, Adagrad, Adam and AdamW, without fused, capturable "
                "or differentiable. Use one of those, or remove the callback."
            )
        if eager:
            self._compilation.remarks.append(f"{eager} is not compiled")
        fused: set[Tensor] = {table.module.weight for table in find_tables(pl_module) if attachment_of(table.module)}
        for part in parts:
            step = _CompiledStep(torch.compile(with_own_cache(update), **self._arguments), self._compilation, fused)
            self._installed.callback(part.register_step_pre_hook(step.before).remove)
            self._installed.callback(part.register_step_post_hook(step.after).remove)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if self._compilation.graphs:
            self._compilation.end_step()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._compilation.end_step()
        self._compilation.log_once()
        self._installed.close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._installed.close()


class _CompiledStep:
    """Step hooks that update the parameters, and hide their gradients from torch's own step."""

    def __init__(self, compiled: Callable[[list[Bucket]], None], compilation: Compilation, fused: set[Tensor]) -> None:
        self._compiled, self._compilation, self._fused = compiled, compilation, fused
        self._hidden: list[tuple[Tensor, Tensor]] = []

    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return after_closure(lambda: self._update(optimizer), args, kwargs)

    def after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for weight, grad in self._hidden:
            weight.grad = grad
        self._hidden = []

    @torch.no_grad()
    def _update(self, optimizer: Optimizer) -> None:
        buckets = list(next_buckets(optimizer, self._fused))
        if buckets:
            with self._compilation.watch():
                self._compiled(buckets)
        self._hidden = [pair for bucket in buckets for pair in zip(bucket.weights, bucket.grads, strict=True)]
        for weight, _ in self._hidden:
            weight.grad = None
