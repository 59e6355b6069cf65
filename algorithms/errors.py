"""Errors for a table, model or result file that cannot be read."""

from sim.errors import FormatError


class ModelError(FormatError):
    """A file is not a complete model that this version can read."""
