"""Export a trained model as a graph of plain tensors, and serve it with requests merged."""

from lightning_rec.inference.exporter.exporting import export
from lightning_rec.inference.format.errors import ExportError
from lightning_rec.inference.runtime.predictor import Predictor, load

__all__ = ["ExportError", "Predictor", "export", "load"]
