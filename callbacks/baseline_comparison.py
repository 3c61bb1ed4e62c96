"""Checks a run against plain PyTorch, step by step."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_rec._common.ranks import Ranks
from lightning_rec._compat.namespaces import Callback
from lightning_rec.callbacks._baseline import record, refusals, report
from lightning_rec.callbacks._baseline.batches import LoadedBatches
from lightning_rec.callbacks._baseline.checks import Tolerances, tolerances_of
from lightning_rec.callbacks._baseline.reference import ReferenceModel, overrides
from lightning_rec.callbacks._baseline.report import StepResult
from lightning_rec.callbacks._baseline.step import ComparedStep
from lightning_rec.callbacks._baseline.tables import row_tables
from lightning_rec.callbacks._patching import Around
from lightning_rec.callbacks.compile_model import CompileModel
from lightning_rec.strategies import RecShardedStrategy


class BaselineComparison(Callback):
    """Repeats a fit's first steps on an eager, unsharded, unpipelined reference model with plain torch optimizers.

    It compares the loss, the outputs, the dense weights, the table rows that were looked up, and the
    optimizer's state. The run itself goes exactly as it would without the callback.

    Args:
        steps: How many optimizer steps to compare, from the start of the fit.
        on_mismatch: ``"raise"`` stops the run, and ``"warn"`` lets it go on.
        steps_after_compile: How many steps to compare from the one at which `CompileModel` starts.
        output_tolerance: For the loss and the outputs, relative to their largest value. By default it follows
            the precision, as the next does.
        update_tolerance: For weights and state, relative to the norm of their change in the step.
        report_path: Where the JSON report goes. By default, ``baseline_comparison.json`` in the Trainer's
            log_dir.
        save_record: A file in which to keep the record of this run.
        compare_with: The record of an earlier run, which this one must match too.
        max_table_copy_mb: The reference model copies tables whole up to this total, and keeps only rows of the rest.
        share: Attributes of the model that the reference model uses as they are, because they are big or cannot be
            copied.
    """

    report: dict[str, Any] | None = None
    """The JSON report's content, once the comparison has ended."""

    def __init__(
        self,
        steps: int = 10,
        on_mismatch: Literal["raise", "warn"] = "raise",
        steps_after_compile: int = 3,
        output_tolerance: float | None = None,
        update_tolerance: float | None = None,
        report_path: str | os.PathLike[str] | None = None,
        save_record: str | os.PathLike[str] | None = None,
        compare_with: str | os.PathLike[str] | None = None,
        max_table_copy_mb: float = 64.0,
        share: list[str] | None = None,
    ) -> None:
        if on_mismatch not in ("raise", "warn"):
            raise ValueError(f"`on_mismatch` got {on_mismatch!r}. Use 'raise' or 'warn'.")
        if steps < 1:
            raise ValueError(f"`steps` got {steps}. Give 1 or more, or remove the callback.")
        for name, value in {"steps_after_compile": steps_after_compile, "max_table_copy_mb": max_table_copy_mb}.items():
            if not value >= 0:
                raise ValueError(f"`{name}` got {value}. Give 0 or more.")
        self._overrides = {
            name: value
            for name, value in [("output", output_tolerance), ("update", update_tolerance)]
            if value is not None
        }
        for name, value in self._overrides.items():
            if not value > 0:
                raise ValueError(f"`{name}_tolerance` got {value}. Give a positive number, or None for the default.")
        paths = [None if path is None else os.fspath(path) for path in (report_path, save_record, compare_with)]
        given = [os.path.realpath(path) for path in paths if path is not None]
        if len(set(given)) < len(given):
            raise ValueError(
                "Two of `report_path`, `save_record` and `compare_with` are the same file, so one would "
                "overwrite the other. Give each its own."
            )
        self._report_path, self._save_record, self._compare_with = paths
        self._steps, self._on_mismatch, self._steps_after_compile = steps, on_mismatch, steps_after_compile
        self._copy_bytes, self._share = (max_table_copy_mb * 2**20, [share] if isinstance(share, str) else share or [])
        self._installed = ExitStack()
        self._active = False
        self._step: ComparedStep | None = None

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            refusals.refuse_unfit_loop(trainer, pl_module)
            self._recorded = {} if self._compare_with is None else record.load(self._compare_with)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refusals.refuse_unfit_optimizers(trainer)
        refusals.refuse_unfit_sharing(pl_module, self._share)
        strategy, optimizer = trainer.strategy, trainer.optimizers[0]
        self._ranks = Ranks(strategy.root_device, trainer.global_rank, trainer.world_size)
        self._tables = row_tables(pl_module, strategy, trainer.optimizers, self._ranks, self._copy_bytes)
        self._tolerances: Tolerances = tolerances_of(pl_module, self._tables)._replace(**self._overrides)
        self._report_file = self._report_path or os.path.join(trainer.log_dir or "", "baseline_comparison.json")
        self._compiler = next((c for c in getattr(trainer, "callbacks", ()) if isinstance(c, CompileModel)), None)
        self._results: list[StepResult] = []
        self._entries: dict[int, record.Entry] = {}
        self._loaded = LoadedBatches(trainer, self._may_compare_soon)
        self._begun = -1
        self.report, self._active = None, True

        def after_update(*_: Any) -> None:
            if self._step is not None:
                self._step.compare(optimizer)

        if isinstance(strategy, RecShardedStrategy):
            self._installed.callback(Around(strategy, "batch_to_device", self._loaded.transfer).remove)
        self._installed.callback(self._loaded.clear)
        self._installed.callback(Around(strategy, "training_step", self._training_step).remove)
        self._installed.callback(optimizer.register_step_post_hook(after_update).remove)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._active:
            self._loaded.clear()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self._active:
            return
        # An epoch that ends early can leave gradients behind, which Lightning drops at the next batch.
        if trainer.global_step != self._begun or batch_idx % trainer.accumulate_grad_batches == 0:
            self._begun, self._step = trainer.global_step, None
            if len(self._results) < self._steps or (self._compiling and self._awaits_compiled_steps):
                reference = ReferenceModel(pl_module, self._tables, self._ranks, self._share)
                recording = self._save_record is not None or self._compare_with is not None
                self._step = ComparedStep(trainer.global_step, reference, self._tolerances, recording)
        if self._step is not None:
            self._step.stopwatch.switch(True)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._step is not None:
            self._step.before_backward(loss)

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._step is not None:
            self._step.after_backward()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._step is not None:
            self._step.predict(trainer.optimizers[0])

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        step = self._step
        if step is None:
            return
        step.stopwatch.switch(False)
        if trainer.global_step == step.number:
            return
        # If the optimizer has not stepped, only the model's own `optimizer_step` or the loss scaler may be
        # the cause.
        if not step.predicted and not overrides(pl_module, "optimizer_step"):
            step.predict(trainer.optimizers[0])
        step.compare(trainer.optimizers[0])
        result, self._entries[step.number] = step.finish(self._recorded.get(step.number))
        self._step = None
        self._conclude_step(trainer, result)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._active:
            self._end(trainer, complete=True)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._uninstall()

    @property
    def _compiling(self) -> bool:
        return self._compiler is not None and not self._compiler.eager_batches_left

    @property
    def _awaits_compiled_steps(self) -> bool:
        compared = sum(result.compiled for result in self._results)
        return self._compiler is not None and compared < self._steps_after_compile

    def _may_compare_soon(self) -> bool:
        # The pipeline holds the present batch and the next.
        near_compiling = self._compiler is not None and self._compiler.eager_batches_left <= 2
        return len(self._results) < self._steps or near_compiling

    def _training_step(self, run: Callable[..., Any], *args: Any) -> Any:
        if self._step is None:
            return run(*args)
        return self._step.training_step(run, args, self._loaded.missed, self._compiling)

    def _conclude_step(self, trainer: Trainer, result: StepResult) -> None:
        first_mismatch = result.failures and not any(earlier.failures for earlier in self._results)
        self._results.append(result)
        for logger in trainer.loggers:
            logger.log_metrics(report.metrics(result), step=result.step)
        if first_mismatch and self._on_mismatch == "raise":
            self._end(trainer, complete=False)
            raise RuntimeError(f"{report.mismatch_message(result)} Every check is in {self._report_file}.")
        if first_mismatch:
            rank_zero_warn(report.mismatch_message(result))
        if len(self._results) >= self._steps and not self._awaits_compiled_steps:
            self._end(trainer, complete=True)

    def _end(self, trainer: Trainer, complete: bool) -> None:
        self._uninstall()
        if not self._results:
            rank_zero_warn(
                "BaselineComparison compared nothing, because the fit ended before its first optimizer step."
            )
            return
        self.report = report.as_json(self._results)
        rank_zero_info(report.as_table(self._results))
        if trainer.is_global_zero:
            record.write_json(self._report_file, self.report)
            if complete and self._save_record is not None:
                record.save(self._save_record, self._entries)
        # A rank that raised first would have the launcher end the one that is writing.
        self._ranks.gather(None)
        if complete and self._compare_with is not None and not self._recorded.keys() & self._entries.keys():
            message = (
                f"{self._compare_with} has steps {list(self._recorded)}, and this run compared "
                f"{list(self._entries)}, so nothing was checked against it. Start both runs from the same "
                "step."
            )
            if self._on_mismatch == "raise":
                raise ValueError(message)
            rank_zero_warn(message)

    def _uninstall(self) -> None:
        self._installed.close()
        self._active, self._step = False, None
        self._tables = []
