"""The one exception of the data package."""


class DataError(ValueError):
    """A file cannot be read as asked. The message names the cause and the remedy."""
