"""What the reference model cannot repeat."""

from inspect import signature

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from lightning_rec.optim.split import layers_of
from lightning_rec.optim.wrappers import is_wrapper
from lightning_rec.strategies.lookup.modules import attachment_of


def refuse_unfit_loop(trainer: Trainer, model: LightningModule) -> None:
    if not model.automatic_optimization:
        raise ValueError(
            "BaselineComparison cannot follow manual optimization, because its reference model's step would drive the "
            "run's own optimizers. Compare a version of the model with automatic optimization, or remove "
            "the callback."
        )
    if "dataloader_iter" in signature(model.training_step).parameters:
        raise ValueError(
            "BaselineComparison cannot repeat a `training_step` that takes `dataloader_iter`, because its "
            "reference would use up batches. Take `batch` instead, or remove the callback."
        )
    # DeepSpeed's strategy is a DDPStrategy too, and the only one that accumulates gradients itself.
    strategy = trainer.strategy
    kinds = {kind.__name__ for kind in type(strategy).__mro__}
    if not kinds & {"SingleDeviceStrategy", "DDPStrategy"} or strategy.handles_gradient_accumulation:
        raise ValueError(
            f"BaselineComparison needs the dense layers whole on each rank, which {type(strategy).__name__} "
            "does not keep. Use 'rec_sharded', 'ddp' or one device, or remove the callback."
        )


def refuse_unfit_optimizers(trainer: Trainer) -> None:
    if any(hasattr(weight, "_in_backward_optimizers") for weight in trainer.lightning_module.parameters()):
        raise ValueError(
            "BaselineComparison cannot follow `apply_optimizer_in_backward` under this strategy. Use "
            "'rec_sharded', or give those parameters to the optimizer in configure_optimizers()."
        )
    for optimizer in layers_of(trainer.optimizers):
        wraps = is_wrapper(optimizer) or any(isinstance(value, Optimizer) for value in vars(optimizer).values())
        if wraps or isinstance(optimizer, LBFGS):
            cause = "wraps another optimizer" if wraps else "evaluates the loss many times a step"
            raise ValueError(
                f"BaselineComparison cannot copy the step of {type(optimizer).__name__}, which {cause}. "
                "Compare with a plain optimizer, or remove the callback."
            )


def refuse_unfit_sharing(model: LightningModule, names: list[str]) -> None:
    for name in names:
        if not hasattr(model, name):
            raise ValueError(f"`share` names '{name}', but {type(model).__name__} has no such attribute.")
        value = getattr(model, name)
        parts = list(value.modules()) if isinstance(value, nn.Module) else []
        weights = value.parameters() if parts else [value] if isinstance(value, Tensor) else []
        if any(weight.requires_grad for weight in weights) or any(map(attachment_of, parts)):
            raise ValueError(
                f"`share` names '{name}', which holds trainable weights or a fused table, so the reference model would "
                "disturb the run. Take it out of `share`."
            )
