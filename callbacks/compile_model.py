"""Compiles the training step."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from inspect import signature
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torchrec import KeyedJaggedTensor
from typing_extensions import override

from lightning_rec.callbacks._compile.compilation import Compilation, check_backend
from lightning_rec.callbacks._compile.hoisting import Hoisting
from lightning_rec.callbacks._compile.step_parts import mark_jagged, replacements
from lightning_rec.callbacks._patching import Around, replaced
from lightning_rec.strategies.pipeline.batch_parts import leaves
from lightning_rec.strategies.pipeline.loops import is_new_training_batch

_DYNAMO_CONFIG = {
    # Code on jagged tensors reads sizes from lengths all the time.
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    # Otherwise a counter on the module is a constant, and each of its values a graph.
    "allow_unspec_int_on_nn_module": True,
}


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
        hoist_lookups: Make the lookups of plain tables before the step, if the eager steps took their ids
            straight from the batch. They then break no graph.
    """

    def __init__(
        self,
        backend: Callable[..., Any] | str = "inductor",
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
        check_backend(backend, mode)
        if compile_on_step < 0:
            raise ValueError(f"`compile_on_step` got {compile_on_step}. Give 0 or more.")
        for name in dynamo_config or ():
            if not hasattr(torch._dynamo.config, name):
                raise ValueError(f"`dynamo_config` names '{name}', but torch._dynamo.config has no such setting.")
        if backend == "inductor":
            of_mode = torch._inductor.list_mode_options(mode, dynamic) if mode else {}
            mode, options = None, {**of_mode, "fallback_random": True, **(options or {})}
        self._arguments: dict[str, Any] = {"backend": backend, "dynamic": dynamic, "mode": mode, "options": options}
        # Or the fits of a sweep would use up one limit on recompiles between them. Older torch lacks it.
        if "isolate_recompiles" in signature(torch.compile).parameters:
            self._arguments["isolate_recompiles"] = True
        self._fullgraph, self._compile_on_step = fullgraph, compile_on_step
        self._dynamo_config = {**_DYNAMO_CONFIG, **(dynamo_config or {})}
        self._pre_compile_fn, self._post_compile_fn = pre_compile_fn, post_compile_fn
        self._input_transformer, self._hoist_lookups = input_transformer, hoist_lookups
        self._batches = 0
        self._compilation = Compilation("CompileModel")
        self._installed = ExitStack()

    @property
    def _due(self) -> bool:
        """Whether the present batch, or between batches the next, is compiled."""
        return self._batches >= self._compile_on_step

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batches, self._compilation = 0, Compilation("CompileModel")
        compiled_step: Callable[..., Any] | None = None
        hoisting = Hoisting(pl_module)
        # Under manual optimization, a step may update the tables between two lookups.
        hoists = self._hoist_lookups and pl_module.automatic_optimization

        def step(strategy_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal compiled_step
            if not self._due:
                with hoisting.learning(dict(leaves(args[0]))) if hoists else nullcontext():
                    return strategy_step(*args, **kwargs)
            compiled_step = compiled_step or self._compile(pl_module, hoisting)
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
        if self._due:
            self._compilation.end_step()
        self._batches += 1

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._compilation.log_once()
        self._installed.close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._installed.close()

    def _compile(self, model: LightningModule, hoisting: Hoisting) -> Callable[..., Any]:
        if self._pre_compile_fn is not None:
            self._pre_compile_fn(model)
        compiled = torch.compile(model.training_step, **self._arguments)
        logged: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []

        def postponed(method: str) -> Callable[..., None]:
            return lambda *args, **kwargs: logged.append((method, args, kwargs))

        swaps = [*replacements(model, hoisting), *((model, name, postponed(name)) for name in ("log", "log_dict"))]

        def training_step(*args: Any, **kwargs: Any) -> Any:
            batch = dict(leaves(args[0]))
            for leaf in batch.values():
                if isinstance(leaf, KeyedJaggedTensor):
                    mark_jagged(leaf)
            logged.clear()
            with (
                hoisting.hoisted(batch),
                replaced(swaps),
                torch._dynamo.config.patch(self._dynamo_config),
                torch._dynamo.error_on_graph_break(self._fullgraph),
                self._compilation.watch(strict=self._fullgraph),
            ):
                output = compiled(*args, **kwargs)
            for method, log_args, log_kwargs in logged:
                getattr(model, method)(*log_args, **log_kwargs)
            logged.clear()
            return output

        return training_step
