"""The `underwood` command line: argument parsing and printing. Heavy imports are lazy, so that `--help` is fast."""

lazy from harness.cli.application import main

__all__ = ["main"]
