"""The options that override the reader's detection. This module imports only the standard library."""

from dataclasses import dataclass
from typing import Literal

ColumnKind = Literal["number", "date", "text"]
DecimalMark = Literal[".", ","]
DateOrder = Literal["ymd", "dmy", "mdy"]

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True)
class Reading:
    """How to read a file. A field that is None is detected from the file's content."""

    header: bool | None = None
    skip_lines: int | None = None
    """The number of lines above the table. The header, if there is one, is the first row after them."""
    separator: str | None = None
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    types: tuple[tuple[str, ColumnKind], ...] = ()
    """Pairs of a column's name and its kind."""


DEFAULT_READING = Reading()


def parse_separator(text: str) -> str:
    """Return the separator character that `text` names, or raise ValueError."""
    separator = _SEPARATOR_NAMES.get(text, text)
    if len(separator) != 1 or separator not in "\t !#$%&*,/:;=@^_`|~":
        raise ValueError("must be tab, space or one punctuation mark that numbers and quotes do not use, such as ;")
    return separator
