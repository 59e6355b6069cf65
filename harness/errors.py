"""The error for bad input."""


class InputError(Exception):
    """A config, a file or an option is invalid. The message is one line with the location and the cause."""
