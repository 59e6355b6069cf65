"""Configs, file readers, sweeps, results, figures and the command line."""

lazy from harness.api import check_builder, compare, load, plot, plot_comparison, reproduce, run
lazy from harness.errors import InputError

__all__ = ["InputError", "check_builder", "compare", "load", "plot", "plot_comparison", "reproduce", "run"]
