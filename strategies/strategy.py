"""The Lightning strategy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from typing_extensions import override

from lightning_rec._common import profiling
from lightning_rec._common.ranks import Ranks, own_groups
from lightning_rec._common.rendezvous import Rendezvous
from lightning_rec._common.sharded import SpreadTensor
from lightning_rec._compat import lightning as _lightning
from lightning_rec._compat import namespaces
from lightning_rec._compat.torchrec import is_a
from lightning_rec.optim.split import declare_non_fused, parts_of, reconnect_wrappers
from lightning_rec.strategies.checkpoints.checkpointer import Checkpointer
from lightning_rec.strategies.failures.restarts import fresh_store
from lightning_rec.strategies.failures.watchdog import Watchdog
from lightning_rec.strategies.fused_optim.finding import with_in_backward_optimizers
from lightning_rec.strategies.pipeline import loops
from lightning_rec.strategies.pipeline.batch_parts import leaves
from lightning_rec.strategies.pipeline.pipeline import Pipeline
from lightning_rec.strategies.pipeline.training_loops import Transferred
from lightning_rec.strategies.planner.attaching import held
from lightning_rec.strategies.planner.dense_layers import gather_copies, replicate_dense_layers
from lightning_rec.strategies.planner.options import Options
from lightning_rec.strategies.planner.report import describe_plan
from lightning_rec.strategies.planner.sharded_model import ShardedModel
from lightning_rec.strategies.tables.discovery import Selection
from lightning_rec.strategies.tables.table import MOST_GATHER_MB

T = TypeVar("T")


class RecShardedStrategy(DDPStrategy):
    """Shards a model's embedding tables onto fused kernels, replicates the rest with DDP, and pipelines the loop.

    Args:
        sharding: ``"auto"``, one kind for all tables, or ``{table name: kind}``, which leaves the rest automatic.
            The kinds are ``table_wise``, ``row_wise``, ``column_wise``, ``table_row_wise`` and ``data_parallel``.
        pipeline: Copy the next batch to the device and exchange its ids while this step computes.
        use_experimental_tbe: False for FBGEMM's kernel wherever it can do the job. None follows
            ``FBGEMM_EXPERIMENTAL_TBE``, and without that takes ours.
        include: Take over only the tables with these names. Names may hold wildcards, as in ``"user_*"``.
        exclude: Leave the tables with these names as ordinary parameters.
        min_rows: Leave tables with fewer rows as ordinary parameters.
        lazy_updates: True, or names as for ``exclude``: those tables' rows change only in steps that look them up.
            That is faster for very large tables under Adam, momentum or weight decay, but is not torch's rule.
        max_gather_mb: The most of one sharded table that a use of its ``weight`` may gather on each rank, in MiB.
        ids_per_bag: For the planner: ``{feature or table name: the mean number of ids in a sample}``, where that is
            not 1. Names may hold wildcards.
        storage: ``{table name: "host" or "disk"}``, for tables that are larger than the device's memory. ``"device"``
            keeps the planner from moving a table to the host. Names may hold wildcards.
        storage_dir: The folder for the scratch files of tables on disk. By default the Trainer's ``default_root_dir``.
        torchrec_names: For a ``ckpt_path`` that TorchRec saved: ``{part of a name there: the same part here}``, where
            the names differ by more than a prefix.
        kwargs: For :class:`~lightning.pytorch.strategies.DDPStrategy`, such as ``find_unused_parameters``.
    """

    strategy_name = "rec_sharded"

    _ranks: Ranks
    _batches: Pipeline

    def __init__(
        self,
        sharding: str | dict[str, str] = "auto",
        pipeline: bool = True,
        use_experimental_tbe: bool | None = None,
        include: list[str] | None = None,
        exclude: list[str] | None = None,
        min_rows: int = 0,
        lazy_updates: bool | list[str] = False,
        max_gather_mb: float = MOST_GATHER_MB,
        ids_per_bag: dict[str, float] | None = None,
        storage: dict[str, str] | None = None,
        storage_dir: str | Path | None = None,
        torchrec_names: dict[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("start_method", "popen") != "popen":
            raise ValueError(
                f"RecShardedStrategy cannot use start_method={kwargs['start_method']!r}, which hands only rank 0's "
                "weights back. Leave it out, and start several ranks from a script or with torchrun."
            )
        super().__init__(**kwargs)
        selection = Selection(None if include is None else _names(include), _names(exclude or []), min_rows)
        lazy = lazy_updates if isinstance(lazy_updates, bool) else _names(lazy_updates)
        self._options = Options(
            sharding,
            use_experimental_tbe,
            selection,
            lazy,
            max_gather_mb,
            ids_per_bag or {},
            storage or {},
            storage_dir,
        )
        self._rendezvous = Rendezvous(Ranks(torch.device("cpu")))
        self._syncs_backward, self._steps = True, 0
        self._look_ahead = pipeline
        self._sharded: ShardedModel | None = None
        self._shown_plan: str | None = None
        self._watchdog = Watchdog()
        self._checkpointer = Checkpointer(self, self._watchdog, torchrec_names or {})

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        """The first thing that a Trainer gives its strategy, and so the first sign of which Lightning it is."""
        self._accelerator = accelerator
        self.__class__ = namespaces.rebased(vars(self).setdefault("_own_class", type(self)), accelerator)

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @override
    def _configure_launcher(self) -> None:
        if self.num_processes * self.num_nodes > 1:
            super()._configure_launcher()
            if _lightning.in_notebook() and self.launcher and not self.launcher.is_interactive_compatible:
                raise MisconfigurationException(
                    "rec_sharded cannot start several ranks in a notebook or an interactive session. Use devices=1 "
                    "there, or run a script. Lightning's notebook strategy would not shard any table."
                )

    @override
    def setup_environment(self) -> None:
        self._watchdog.reset()
        super().setup_environment()
        self._watchdog.start(self._module.trainer, self._ranks, _lightning.process_group_timeout(self))
        self._checkpointer.before_setup()

    @override
    def setup_distributed(self) -> None:
        self.set_world_ranks()
        groups: tuple[Any, ...] = ()
        if self.world_size > 1:
            assert self.cluster_environment is not None
            timeout = _lightning.process_group_timeout(self)
            with fresh_store(self.cluster_environment, timeout):
                super().setup_distributed()
            groups = own_groups(dist.group.WORLD, timeout)
        self._ranks = Ranks(self.root_device, self.global_rank, self.world_size, self.num_processes, *groups)
        self._rendezvous = Rendezvous.of(self._ranks)

    @override
    def setup(self, trainer: Trainer) -> None:
        module, fitting = self._module, trainer.state.fn == TrainerFn.FITTING
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        loops.install_loops(trainer)
        profiling.report_to(_lightning.profile_of(trainer))
        module.allow_zero_length_dataloader_with_multiple_devices = True
        if fitting and self.world_size > 1:
            _lightning.sync_batch_norm(self, module)
        self.precision_plugin.convert_module(module)

        sharded = self._sharded = self._checkpointer.sharded = ShardedModel(module, self._options, self._ranks)
        with sharded.held_in_place():
            self.model_to_device()
        # The plan depends on the optimizers, so they come first.
        if fitting:
            self.setup_optimizers(trainer)
        plan = describe_plan(sharded.plan(self.optimizers if fitting else []), self._ranks)
        if plan != self._shown_plan and (fitting or self._shown_plan is None):
            rank_zero_info(plan)
            self._shown_plan = plan
        if sharded.place_unfused() and fitting:
            self.setup_optimizers(trainer)
        sharded.build(self.optimizers if fitting else [], trainer.default_root_dir)
        if self.root_device.type == "cuda":
            from lightning_rec.cuda_ext import jagged

            jagged.register()
        self._batches, self._steps = Pipeline(sharded.dispatcher, self._look_ahead), 0

        if self.world_size > 1:
            replicate_dense_layers(self, sharded, fitting)
        self.setup_precision_plugin()
        if fitting:
            _lightning.move_state_to_device(self.optimizers, self.root_device)
        self._checkpointer.after_setup()

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        assert self._sharded is not None
        with declare_non_fused(self._sharded.non_fused_parameters()), self._sharded.making_optimizers():
            super().setup_optimizers(trainer)
        self.optimizers = with_in_backward_optimizers(self._module, self.optimizers)
        reconnect_wrappers(self.optimizers)

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if isinstance(batch, Transferred):
            return batch.batch
        return super().batch_to_device(batch, device, dataloader_idx)

    def begin_batch(self, *args: Any) -> None:
        """Comes before each training step, or the replay of one."""
        assert self._sharded is not None
        self._note_batch_size(args)
        self._sharded.start_batch(self.optimizers, self._module.trainer)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        self.begin_batch(*args)
        self._steps += 1
        # DDP's forward is a collective if it broadcasts buffers, and when it sorts its buckets in the first steps.
        is_early = self._steps <= 2 * self._module.trainer.accumulate_grad_batches + 1
        if not self._before_buffers_are_sent() and is_early:
            self._rendezvous.meet("the forward pass of DDP")
        with self._batches.step():
            return super().training_step(*args, **kwargs)

    @override
    def on_validation_start(self) -> None:
        if self._before_buffers_are_sent():
            cast(DistributedDataParallel, self.model)._sync_buffers()

    def _before_buffers_are_sent(self) -> bool:
        if not (isinstance(self.model, DistributedDataParallel) and self.model.will_sync_module_buffers()):
            return False
        gather_copies(self._module.buffers())
        self._rendezvous.meet("DDP's broadcast of buffers")
        return True

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._evaluate(super().validation_step, args, kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._evaluate(super().test_step, args, kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().predict_step, args, kwargs)

    def _evaluate(self, step: Callable[..., T], args: Sequence[Any], kwargs: dict[str, Any]) -> T:
        self._note_batch_size(args)
        faults = self._batches.faults
        faults.start(None)
        # DDP may broadcast buffers in its forward, which a rank with no batch would never join.
        wrapped, self.model = self.model, self._module
        try:
            output = step(*args, **kwargs)
        finally:
            self.model = wrapped
        # A GPU reports a bad id late, and no optimizer step follows that would ask.
        faults.wait()
        return output

    def _note_batch_size(self, args: Sequence[Any]) -> None:
        features: Any = next((leaf for _, leaf in leaves(args[:1]) if is_a(leaf, "KeyedJaggedTensor")), None)
        if features is not None:
            _lightning.set_batch_size(self._module.trainer, features.stride())

    @override
    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._sharded is not None
        self._sharded.follow(self.optimizers)
        return super().optimizer_step(*args, **kwargs)

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        before, self._syncs_backward = self._syncs_backward, False
        try:
            with super().block_backward_sync():
                yield
        finally:
            self._syncs_backward = before

    @override
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        """Lightning's own steps, with the tables' gradients in place by ``on_after_backward``."""
        assert self._sharded is not None
        module, precision = self._module, self.precision_plugin
        # With its sync blocked, a manual step may run any number of backward passes on each rank.
        in_step = self._syncs_backward or module.automatic_optimization
        if in_step:
            # DDP starts collectives from here on. A rank whose step has failed would leave them unmatched for good.
            self._rendezvous.meet("the start of backward")
            self._batches.read_ahead()
        self.pre_backward(closure_loss)
        closure_loss = precision.pre_backward(closure_loss, module)
        gradients = self._sharded.dispatcher.gradients
        with gradients.synchronized(closure_loss, replicas=self._syncs_backward) if in_step else nullcontext():
            precision.backward(closure_loss, module, optimizer, *args, **kwargs)
            self.post_backward(closure_loss)
        if in_step:
            self._batches.send_ids()
        if self._syncs_backward:
            self._sharded.newcomers.average_gradients()
        return precision.post_backward(closure_loss, module)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return self._checkpointer.describe_state(super().optimizer_state(optimizer), optimizer)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if self._sharded is not None and not self._watchdog.in_exception_hooks:
            # Its progress must not count steps that the GPU has skipped.
            self._batches.faults.wait()
        self._meet("the saving of a checkpoint")
        self._checkpointer.save(checkpoint, filepath, storage_options)

    @override
    def remove_checkpoint(self, filepath: str | Path) -> None:
        self._checkpointer.remove(filepath)

    @override
    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        torch.cuda.empty_cache()
        return self._checkpointer.load(checkpoint_path, weights_only)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._checkpointer.load_weights(checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._checkpointer.load_optimizers(checkpoint)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._watchdog.in_exception_hooks:
            self._watchdog.gather_if_all_here(True)
        else:
            self._meet("a barrier")
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        self._meet("a broadcast")
        return super().broadcast(obj, src)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        self._meet("an all_gather", group)
        return super().all_gather(tensor, group, sync_grads)

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if isinstance(tensor, Tensor):
            self._meet("a reduction, such as that of self.log(sync_dist=True)", group)
            # Lightning averages each logged metric's count of samples, and would round that down.
            if self.world_size > 1 and reduce_op in ("mean", "avg") and not tensor.is_floating_point():
                tensor = tensor.to(torch.get_default_dtype())
        return super().reduce(tensor, group, reduce_op)

    def _meet(self, place: str, group: Any = None) -> None:
        """Comes before each of Lightning's collectives, in which a rank could neither serve others nor notice them."""
        if group in (None, dist.group.WORLD) and dist.is_initialized() and not self._watchdog.in_exception_hooks:
            self._rendezvous.meet(place)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._watchdog.in_exception_hooks:
            return (min if all else max)(self._watchdog.gather_if_all_here(decision))
        return super().reduce_boolean_decision(decision, all)

    @override
    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self._checkpointer.after_exception_hooks()
        self._watchdog.on_exception(exception)

    @override
    def teardown(self) -> None:
        try:
            if self._rendezvous.under_trainer and not self._module.trainer.interrupted:
                self._meet("the end of the run")
            self._release_devices()
        finally:
            profiling.report_to(None)
            self._watchdog.stop()

    def _release_devices(self) -> None:
        sharded = self._sharded
        if sharded is not None:
            sharded.release(self.optimizers)
        # After a refusal, tables may still be on meta, and so may the state that Adagrad made for them.
        for optimizer in parts_of(self.optimizers):
            for parameter in [p for p in optimizer.state if p.is_meta]:
                del optimizer.state[parameter]
        # The error from moving those would bury the cause.
        with held(self.lightning_module or torch.nn.Module(), lambda t: t.is_meta or isinstance(t, SpreadTensor)):
            super().teardown()
        if sharded is not None and not all(table.replicated for table in sharded.tables):
            # The shards stay where the other ranks expect them, so the dense layers must stay beside them.
            with sharded.held_in_place():
                self.model_to_device()


namespaces.accept_in_both(RecShardedStrategy)


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
