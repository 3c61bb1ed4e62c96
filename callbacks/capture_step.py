"""Replays the training step as a CUDA graph."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from typing_extensions import override

from lightning_rec._common import devices
from lightning_rec._compat.namespaces import Callback
from lightning_rec.callbacks._capture.graphs import Uncapturable
from lightning_rec.callbacks._capture.recording import run_of
from lightning_rec.callbacks._capture.stages import Stages
from lightning_rec.callbacks._patching import Around
from lightning_rec.callbacks.baseline_comparison import BaselineComparison
from lightning_rec.callbacks.compile_model import CompileModel
from lightning_rec.optim.split import layers_of
from lightning_rec.optim.wrappers import is_warmup
from lightning_rec.strategies import RecShardedStrategy


class CaptureStep(Callback):
    """Replays the lookups, the dense layers, backward, clipping and both updates as one CUDA graph.

    The first replay is compared with an eager step. A step that cannot be captured, or that has effects in Python which
    a replay would drop, runs eagerly, and one message says why.

    Args:
        warmup_steps: How many optimizer steps of each fit run eagerly and unwatched first.
    """

    def __init__(self, warmup_steps: int = 3) -> None:
        if warmup_steps < 1:
            raise ValueError(f"`warmup_steps` got {warmup_steps}. Give 1 or more: the first step makes the state.")
        self._warmup_steps = warmup_steps
        self._stages: Stages | None = None
        self._installed = ExitStack()
        self.replays = 0
        """The batches of the last fit that were replayed."""
        self.cause: str | None = None
        """Why that fit ran eagerly, if it did."""

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.replays, self.cause = 0, None
        if cause := _obstacle(trainer, pl_module):
            self._give_up(cause)
            return
        compiling = [c for c in vars(trainer)["callbacks"] if isinstance(c, CompileModel)]
        self._stages = Stages(trainer, self._warmup_steps, lambda: any(c.eager_batches_left for c in compiling))
        self._installed.callback(self._stages.close)
        self._installed.callback(Around(trainer.fit_loop.epoch_loop.automatic_optimization, "run", self._run).remove)

    def _run(self, run: Callable[..., Any], optimizer: Any, index: int, kwargs: OrderedDict[str, Any]) -> Any:
        assert self._stages is not None
        stages = self._stages
        output = stages.step(run_of(run, optimizer, kwargs), next(iter(kwargs.values())), index)
        self.replays = stages.replays
        if isinstance(stages.obstacle, Uncapturable):
            self._give_up(str(stages.obstacle))
        return output

    def _give_up(self, cause: str) -> None:
        self.cause = cause
        self._stop()
        rank_zero_info(f"CaptureStep: the step runs eagerly, because {cause}.")

    def _stop(self) -> None:
        self._installed.close()
        self._stages = None

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop()


def _obstacle(trainer: Trainer, model: LightningModule) -> str | None:
    obstacles = {
        "this run is not on a GPU": not devices.runs_ahead(trainer.strategy.root_device),
        "the strategy is not rec_sharded": not isinstance(trainer.strategy, RecShardedStrategy),
        "only one rank is captured so far": trainer.world_size > 1,
        "the model optimizes manually": not model.automatic_optimization,
        "the step fetches its own batches": is_param_in_hook_signature(
            model.training_step, "dataloader_iter", explicit=True
        ),
        "a loss scaler decides each step on the host. bf16-mixed needs none": getattr(
            trainer.precision_plugin, "scaler", None
        ),
        "TorchRec's WarmupOptimizer sets the rate within the step. A scheduler can be captured": any(
            map(is_warmup, layers_of(trainer.optimizers))
        ),
        "BaselineComparison examines eager steps": any(
            isinstance(callback, BaselineComparison) for callback in vars(trainer)["callbacks"]
        ),
    }
    return next((cause for cause, applies in obstacles.items() if applies), None)
