"""Failures that a user can fix. Each message is one line, with the cause and the fix."""


class BudgetError(Exception):
    """An allocation or a workload does not fit in the memory budget."""


class HostError(Exception):
    """This host cannot make a valid measured run, or lacks the disk space for it."""


class PluginError(ValueError):
    """A policy, prefetcher or builder cannot be found or loaded, or violates its interface."""


class FormatError(ValueError):
    """A file is corrupt, truncated, or in a newer format than this version reads."""
