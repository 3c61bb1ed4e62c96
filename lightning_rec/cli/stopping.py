"""How long ``fit`` runs when it is given no limit, and which weights it then keeps."""

import math
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from typing_extensions import override

_MONITOR = "val_loss"
# The loss wavers from epoch to epoch on a small file, and on a large one an epoch that gains nothing is dear.
_PATIENCE_STEPS, _MOST_PATIENCE = 600, 5
_LEAST_GAIN, _MOST_EPOCHS = 3e-4, 100
# With nothing to validate, one pass is the rule for click logs. A smaller file needs more.
_BLIND_STEPS, _MOST_BLIND_EPOCHS = 1500, 10


class BestCheckpoint(ModelCheckpoint):
    """Keeps the best epoch, which after resuming may be the one that was resumed from, in its earlier folder."""

    def __init__(self) -> None:
        super().__init__(monitor=_MONITOR)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        state = checkpoint["callbacks"].get(self.state_key)
        if not state or not state["best_model_path"]:
            return
        best, resumed = Path(state["best_model_path"]), Path(str(trainer.ckpt_path))
        path = str(trainer.ckpt_path) if resumed.name == best.name else state["best_model_path"]
        if resumed.name == best.name or best.exists():
            state.update(dirpath=self.dirpath, best_model_path=path, kth_best_model_path=path)
            state.update(best_k_models={path: state["best_model_score"]})
        else:
            state.update(best_model_path="")


def default_stopping(
    batches: int, validates: bool, callbacks: list[Callback], saves: bool
) -> tuple[int, list[Callback]]:
    """``max_epochs``, and the callbacks to add to the user's own."""
    if not validates:
        return min(math.ceil(_BLIND_STEPS / batches), _MOST_BLIND_EPOCHS), []
    added: list[Callback] = []
    if not any(isinstance(callback, EarlyStopping) for callback in callbacks):
        added.append(EarlyStopping(_MONITOR, _LEAST_GAIN, min(math.ceil(_PATIENCE_STEPS / batches), _MOST_PATIENCE)))
    if saves and not any(getattr(callback, "monitor", None) for callback in callbacks if hasattr(callback, "dirpath")):
        added.append(BestCheckpoint())
    return _MOST_EPOCHS, added
