"""Reading and writing result CSV files, with strings escaped so that a spreadsheet does not evaluate them."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd
from pandas.api.types import is_numeric_dtype

from harness.output.spreadsheet import escape_cell, unescape_cell

_STRING_COLUMNS = ("builder", "dataset", "device", "forest_hash", "error")


def write_csv_table(table: pd.DataFrame, path: Path) -> None:
    """Write `table` without its index, with its strings escaped."""
    _map_strings(table, escape_cell).to_csv(path, index=False)


def read_csv_table(path: Path) -> pd.DataFrame:
    """Read a file that `write_csv_table` wrote. Only empty cells are missing values."""
    table = pd.read_csv(path, dtype=dict.fromkeys(_STRING_COLUMNS, "str"), keep_default_na=False, na_values=[""])
    return _map_strings(table, unescape_cell)


def _map_strings(table: pd.DataFrame, transform: Callable[[str], str]) -> pd.DataFrame:
    """Apply `transform` to each column name and each string cell."""
    table = table.rename(columns=transform)
    for name in table.columns:
        if not is_numeric_dtype(table[name]) and table[name].notna().any():
            table[name] = table[name].map(lambda cell: transform(cell) if isinstance(cell, str) else cell)
    return table
