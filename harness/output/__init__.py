"""Helpers for output: progress bars, path checks and CSV escaping."""
