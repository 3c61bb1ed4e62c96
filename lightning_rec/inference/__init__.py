"""Export a trained model as a graph of plain tensors, and serve it with requests merged."""

from lightning_rec.inference.errors import ExportError
from lightning_rec.inference.exporting import export
from lightning_rec.inference.predictor import Predictor, load

__all__ = ["ExportError", "Predictor", "export", "load"]
