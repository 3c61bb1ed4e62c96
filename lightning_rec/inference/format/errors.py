"""The errors of ``export`` and ``load``, and of a request that an export does not cover."""


class ExportError(RuntimeError):
    """A model cannot be exported, or a file cannot be loaded as an export."""


class SizeError(ValueError, RuntimeError):
    """A request has sizes for which the export holds no graph. A graph of format 1 says so with a ``RuntimeError``."""
