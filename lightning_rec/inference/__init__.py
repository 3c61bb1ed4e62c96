"""Export a trained model as a graph of plain tensors, and serve it with requests merged."""

from typing import TYPE_CHECKING, Any

from lightning_rec.inference.format.errors import ExportError
from lightning_rec.inference.runtime.predictor import Predictor, load

if TYPE_CHECKING:
    from lightning_rec.inference.exporter.exporting import export

__all__ = ["ExportError", "Predictor", "export", "load"]


def __getattr__(name: str) -> Any:
    if name != "export":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Imported on first use, so that a server does not pay for Dynamo.
    from lightning_rec.inference.exporter.exporting import export

    return export
