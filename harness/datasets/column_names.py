"""Find columns by name: first by exact match, then case-insensitively, and then by position."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from harness.datasets.cells.notation import is_number
from harness.errors import InputError


def normalize_name(name: str) -> str:
    """Return the key under which column names are compared: NFC, stripped and case-folded."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def generate_column_names(column_count: int) -> list[str]:
    """Return the names column1, column2 and so on, for a file without a header."""
    return [f"column{number}" for number in range(1, column_count + 1)]


def parse_column_index(name: str, column_count: int) -> int | None:
    """Return the index that `first`, `last`, `column3` or `3` denotes, or None. It may be out of range."""
    if match := re.fullmatch(r"(?:column)?([0-9]{1,9})", normalize_name(name)):
        return int(match[1]) - 1
    return {"first": 0, "last": column_count - 1}.get(normalize_name(name))


def resolve_column(requested: str, names: Sequence[str], has_header: bool, location: str, role: str = "column") -> int:
    """Return the position in `names` of the column `requested`. Numbers are accepted only without a header."""
    if requested and requested in names:
        return names.index(requested)
    named_positions = [position for position, name in enumerate(names) if name]
    index = parse_column_index(requested, len(named_positions))
    allows_position = not has_header or (
        normalize_name(requested).isalpha() and normalize_name(requested) not in map(normalize_name, names)
    )
    if index is not None and allows_position and 0 <= index < len(named_positions):
        return named_positions[index]
    if not has_header:
        raise InputError(
            f"{location}: no column is named {requested!r}; there is no header row, "
            f"so give first, last or a number from 1 to {len(names):,}, or else give --header or dataset.header"
        )
    return find_column_indices([requested], names, location, role)[0]


def reject_duplicate_names(names: Iterable[str], location: str) -> None:
    """Raise InputError, prefixed with `location`, if a non-empty name occurs twice in `names`."""
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(f"{location}: {count} columns are named {name!r}; rename them")


def find_column_indices(requested: Sequence[str], names: Sequence[str], location: str, role: str) -> list[int]:
    """Return the position in `names` of each name in `requested`. No column matches two of them."""
    positions_by_key: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        if name:
            positions_by_key.setdefault(normalize_name(name), []).append(position)
    requested_names = set(requested)
    matched_positions: dict[int, None] = {}
    for name in requested:
        candidates = [
            position for position in positions_by_key.get(normalize_name(name), []) if position not in matched_positions
        ]
        matches = [candidate for candidate in candidates if names[candidate] == name] or [
            candidate for candidate in candidates if names[candidate] not in requested_names
        ]
        if not matches:
            raise create_unknown_column_error(
                name, [other for other in names if other not in requested_names] or names, location
            )
        if len(matches) > 1:
            reject_duplicate_names((names[position] for position in matches), location)
            raise InputError(f"{location}: the {role} {name!r} could be {names[matches[0]]!r} or {names[matches[1]]!r}")
        matched_positions[matches[0]] = None
    return list(matched_positions)


def create_unknown_column_error(requested: str, names: Sequence[str], location: str) -> InputError:
    """Return the error for a `requested` name that is not in `names`, with the closest match as a hint."""
    columns = {normalize_name(column): column for column in names if column}
    if close_matches := difflib.get_close_matches(normalize_name(requested), columns, n=1):
        hint = f"did you mean {columns[close_matches[0]]!r}?"
    elif number := next(filter(is_number, names), None):
        hint = f"this line has values such as {number!r}, so the file seems to lack a header row; give --no-header"
    else:
        displayed = [repr(column[:40]) for column in columns.values()] or ["unreadable"]
        hint = "the columns are " + ", ".join(
            displayed if len(displayed) <= 8 else [*displayed[:5], "...", *displayed[-2:]]
        )
    return InputError(f"{location}: no column is named {requested!r}; {hint}")
