"""Tables to train on: a file, a seeded generator, or a public set by name. See docs/files.md and docs/data.md.

The imports are lazy, so that a process under a memory limit loads only the dependencies that it uses.
"""

lazy from harness.datasets.dataset import Dataset
lazy from harness.datasets.in_memory import read_table
lazy from harness.datasets.kernels import load_kernels
lazy from harness.datasets.options import Reading
lazy from harness.datasets.schema import Schema
lazy from harness.datasets.sets.catalog import CATALOG, CatalogEntry
lazy from harness.datasets.sets.named import describe_catalog, load_named
lazy from harness.datasets.sets.synthetic import generate
lazy from harness.datasets.table import open_like, open_table

__all__ = [
    "CATALOG",
    "CatalogEntry",
    "Dataset",
    "Reading",
    "Schema",
    "describe_catalog",
    "generate",
    "load_kernels",
    "load_named",
    "open_like",
    "open_table",
    "read_table",
]
