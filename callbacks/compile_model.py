"""Compiles the training step."""

from collections.abc import Callable
from contextlib import ExitStack
from inspect import signature
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_rec._compat.namespaces import Callback
from lightning_rec._compat.torchrec import is_a
from lightning_rec.callbacks._compile import dynamo
from lightning_rec.callbacks._compile.compilation import Compilation, resolve_backend
from lightning_rec.callbacks._compile.hoisting import hoisting
from lightning_rec.callbacks._compile.step_parts import PostponedLogs, mark_jagged, replacements
from lightning_rec.callbacks._patching import Around, replaced
from lightning_rec.strategies.pipeline.batch_parts import leaves
from lightning_rec.strategies.pipeline.training_loops import is_new_training_batch


class CompileModel(Callback):
    """Runs ``training_step`` eagerly at first, and then through ``torch.compile``.

    Lookups and metrics stay eager, between the graphs, and ``self.log`` takes effect when the step returns.
    The model is changed only while a step runs, so checkpoints, copies and evaluation see the plain model.

    Args:
        backend: As for ``torch.compile``.
        fullgraph: Make any graph break an error, other than those at lookups, metrics and manual optimizer
            calls.
        dynamic: As for ``torch.compile``.
        compile_on_step: How many batches of each fit run eagerly first.
        mode: As for ``torch.compile``.
        options: As for ``torch.compile``, but allowed beside ``mode``. Inductor gets ``fallback_random=True``
            unless this says otherwise, so that dropout draws what it would draw eagerly.
        dynamo_config: Settings of ``torch._dynamo.config`` that hold during the step.
        pre_compile_fn: Called with the model before the first compiled step.
        post_compile_fn: Called with the model after the first compiled step.
        input_transformer: Maps each training batch, eager steps' too, once it is on the device.
        hoist_lookups: Make the lookups of fused plain tables before the graph that calls them, where that changes
            no result. They then break no graph.
    """

    def __init__(
        self,
        backend: str | Callable[..., Any] = "inductor",
        fullgraph: bool = False,
        dynamic: bool | None = None,
        compile_on_step: int = 3,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        dynamo_config: dict[str, Any] | None = None,
        pre_compile_fn: Callable[[LightningModule], Any] | None = None,
        post_compile_fn: Callable[[LightningModule], Any] | None = None,
        input_transformer: Callable[[Any], Any] | None = None,
        hoist_lookups: bool = True,
    ) -> None:
        backend = resolve_backend(backend, mode)
        if compile_on_step < 0:
            raise ValueError(f"`compile_on_step` got {compile_on_step}. Give 0 or more.")
        for name in dynamo_config or ():
            if not hasattr(torch._dynamo.config, name):
                raise ValueError(f"`dynamo_config` names '{name}', but torch._dynamo.config has no such setting.")
        if backend == "inductor":
            of_mode = torch._inductor.list_mode_options(mode, dynamic) if mode else {}
            mode, options = None, {**of_mode, "fallback_random": True, **(options or {})}
        self._backend = _inductor if backend == "inductor" else torch._dynamo.lookup_backend(backend)
        self._arguments: dict[str, Any] = {"dynamic": dynamic, "mode": mode, "options": options}
        # Or the fits of a sweep would use up one limit on recompiles between them. Older torch lacks it.
        if "isolate_recompiles" in signature(torch.compile).parameters:
            self._arguments["isolate_recompiles"] = True
        self._fullgraph, self._compile_on_step = fullgraph, compile_on_step
        self._dynamo_config = dynamo_config or {}
        self._pre_compile_fn, self._post_compile_fn = pre_compile_fn, post_compile_fn
        self._input_transformer, self._hoist_lookups = input_transformer, hoist_lookups
        self._batches = 0
        self._compilation = Compilation("CompileModel")
        self._installed = ExitStack()

    @property
    def eager_batches_left(self) -> int:
        """Including the present one, if a batch is running."""
        return max(self._compile_on_step - self._batches, 0)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batches, self._compilation = 0, Compilation("CompileModel")
        compiled_step: Callable[..., Any] | None = None

        def step(strategy_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal compiled_step
            if self.eager_batches_left:
                return strategy_step(*args, **kwargs)
            compiled_step = compiled_step or self._compile(pl_module)
            with replaced([(pl_module, "training_step", compiled_step)]):
                return strategy_step(*args, **kwargs)

        self._installed.callback(Around(trainer.strategy, "training_step", step).remove)
        transform = self._input_transformer
        if transform is None:
            return

        # The pipeline knows ids by their identity, so it must get the batch that the step will get.
        def transfer(to_device: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
            fresh, moved = is_new_training_batch(trainer, batch), to_device(batch, *args, **kwargs)
            transformed = transform(moved) if fresh else moved
            if fresh and transformed is None:
                raise TypeError("CompileModel's `input_transformer` returned None. Make it return the batch.")
            return transformed

        self._installed.callback(Around(trainer.strategy, "batch_to_device", transfer).remove)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if self._batches == self._compile_on_step and self._post_compile_fn is not None:
            self._post_compile_fn(pl_module)
        if not self.eager_batches_left:
            self._compilation.end_step()
        self._batches += 1

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._compilation.log_once()
        self._installed.close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._installed.close()

    def _compile(self, model: LightningModule) -> Callable[..., Any]:
        if self._pre_compile_fn is not None:
            self._pre_compile_fn(model)
        compiled = torch.compile(model.training_step, backend=hoisting(self._backend), **self._arguments)
        logs = PostponedLogs(model)
        swaps = list(replacements(model, self._hoist_lookups, logs))

        def training_step(*args: Any, **kwargs: Any) -> Any:
            logs.start_step()
            for _, leaf in leaves(args[0]):
                if is_a(leaf, "KeyedJaggedTensor"):
                    mark_jagged(leaf)
            with (
                replaced(swaps),
                dynamo.configured(self._dynamo_config, self._fullgraph),
                self._compilation.watch(strict=self._fullgraph),
            ):
                output = compiled(*args, **kwargs)
            logs.flush()
            return output

        return training_step


def _inductor(graph: torch.fx.GraphModule, example_inputs: list[Any], options: dict[str, Any]) -> Any:
    return torch._inductor.compile(graph, example_inputs, {k.replace("-", "_"): v for k, v in options.items()})
