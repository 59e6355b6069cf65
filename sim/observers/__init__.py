"""Readers of the machine's events. None changes what the machine does."""
