"""The error of ``export`` and ``load``."""


class ExportError(RuntimeError):
    """A model cannot be exported, or a file cannot be loaded as an export."""
