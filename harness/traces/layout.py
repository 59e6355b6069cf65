"""Determine the role of each field of a text trace, from the format, the header, or --columns."""

import csv
import re
import shlex
from dataclasses import dataclass, field

from harness.errors import InputError
from harness.traces.headers import PUBLIC_FORMATS, get_role_and_unit, is_id_name, is_ignored_column, match_public_format
from sim.units import parse_size

ROLES = ("offset", "size", "op", "volume", "id")
_COLUMNS_EXAMPLE = "--columns offset=lba:512,size=bytes,op=3"
_MAX_TITLE_LINES = 20
_MSR_ROW = re.compile(r"[^,]*,[^,]*,[\d.]+,(read|write),[^,]*,[^,]*,[^,]*,*")
_MSR_ROLES = ("", "volume", "volume", "op", "offset", "size", "")
FIO_HEADER = re.compile(r"fio version (\d+) iolog")


@dataclass(frozen=True)
class TraceLayout:
    format: str
    delimiter: str
    """A space stands for any run of spaces and tabs."""
    roles: tuple[str, ...]
    """One for each field, empty for those that are ignored. Several may name the volume together."""
    skipped_line_count: int = 0
    unit_bytes: dict[str, int] = field(default_factory=dict)
    header: str = ""
    """The header line, which is skipped wherever it recurs, as in concatenated files."""
    omitted_columns: tuple[str, ...] = ()
    """The columns that are named like an operation or a volume, and that --columns leaves out."""


def detect_layout(file_name: str, lines: list[str], format: str | None, columns: str | None) -> TraceLayout:
    """Return the layout of the trace `file_name` from its first `lines`, given --format and --columns."""
    rows = [
        (line_index, line)
        for line_index, line in enumerate(lines)
        if line.strip(' \t,;"') and not line.startswith("# ")
    ]
    if not rows:
        raise InputError(f"{file_name}, line 1: the trace is empty")
    line_index, line = rows[0]
    if format == "fio" or (format is None and columns is None and FIO_HEADER.match(line)):
        return _parse_fio_header(file_name, line_index, line)
    if columns is not None:
        return _build_layout_from_columns(file_name, rows[:_MAX_TITLE_LINES], columns)
    for position, (row_line_index, row) in enumerate(rows[:_MAX_TITLE_LINES]):
        if layout := _parse_header(file_name, rows[position:], format):
            _require_no_table(file_name, rows[:position], len(layout.roles))
            return layout
        if format in (None, "msr") and _MSR_ROW.fullmatch(
            ",".join(cell.replace(",", "") for cell in _split_fields(row))
        ):
            if format is None:  # A header that is not MSR's may have other units, or another order.
                _require_no_table(file_name, rows[:position], len(_MSR_ROLES))
            return TraceLayout(
                "msr",
                _detect_delimiter(row),
                _MSR_ROLES,
                row_line_index if _is_title(rows, row_line_index) else line_index,
            )
    if format == "msr":
        return TraceLayout("msr", ",", _MSR_ROLES, line_index)
    if format in PUBLIC_FORMATS:
        return TraceLayout(
            format, _detect_delimiter(line), PUBLIC_FORMATS[format].roles, line_index, PUBLIC_FORMATS[format].unit_bytes
        )
    raise _build_unknown_columns_error(file_name, line_index, line)


def _build_unknown_columns_error(file_name: str, line_index: int, line: str) -> InputError:
    return InputError(
        f"{file_name}, line {line_index + 1}: cannot tell the columns of {line[:60]!r}; "
        f"name them, as in {_COLUMNS_EXAMPLE}, or give --format ({', '.join(PUBLIC_FORMATS)})"
    )


def _require_no_table(file_name: str, skipped_rows: list[tuple[int, str]], column_count: int) -> None:
    """Raise InputError if a skipped line fills `column_count` fields: it is a record or an unknown header."""
    for line_index, line in skipped_rows:
        if _detect_delimiter(line) != " " and sum(map(bool, _split_fields(line))) == column_count:
            raise _build_unknown_columns_error(file_name, line_index, line)


def _is_title(rows: list[tuple[int, str]], stop: int) -> bool:
    """Return whether the lines before `stop` are a title or a header. A leading digit marks a corrupt record."""
    return not any(line.lstrip()[:1].isdigit() for line_index, line in rows if line_index < stop)


def _detect_delimiter(line: str) -> str:
    return max(" ,;\t|", key=lambda delimiter: line.count(delimiter) if delimiter != " " else 0.5)


def _split_fields(line: str) -> list[str]:
    delimiter = _detect_delimiter(line)
    cells = line.split() if delimiter == " " else next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip().lower() for cell in cells]


def _parse_fio_header(file_name: str, line_index: int, line: str) -> TraceLayout:
    match = FIO_HEADER.match(line)
    if match is None or match[1] not in ("2", "3"):
        raise InputError(
            f"{file_name}, line {line_index + 1}: expected 'fio version 2 iolog' or version 3, not {line[:60]!r}"
        )
    return TraceLayout("fio", " ", ("",) * (match[1] == "3") + ("volume", "op", "offset", "size"), line_index + 1)


def _parse_header(file_name: str, rows: list[tuple[int, str]], format: str | None) -> TraceLayout | None:
    """Return the layout that the first of `rows` names, or None if it is not a header that `format` allows."""
    (line_index, header), *records = rows
    cells = _split_fields(header)
    roles, units = zip(*map(get_role_and_unit, cells), strict=True)
    unit_bytes, detected_format = dict(zip(roles, units, strict=True)), "csv"
    if match := match_public_format(cells):
        detected_format, public_roles = match
        roles = tuple(public_role or role for public_role, role in zip(public_roles, roles, strict=True))
        unit_bytes = PUBLIC_FORMATS[detected_format].unit_bytes
    if format in PUBLIC_FORMATS and format != detected_format:
        return None
    if roles.count("offset") != 1 or roles.count("size") != 1 or roles.count("op") > 1:
        return None
    layout = TraceLayout(detected_format, _detect_delimiter(header), roles, line_index + 1, unit_bytes, header)
    for index, cell in enumerate(cells):
        if not (roles[index] or is_ignored_column(cell) or (not cell and _is_padding_or_row_index(index, records))):
            raise InputError(
                f"{file_name}, line {line_index + 1}: the column {cell or index + 1!r} is not recognised, "
                "and may be the operation or the volume; "
                f"to ignore it, give --columns {shlex.quote(_format_columns(layout))}, "
                f"and to use it, add op={index + 1} or volume={index + 1} to those"
            )
    return layout


def _is_padding_or_row_index(column_index: int, records: list[tuple[int, str]]) -> bool:
    """Return whether an unnamed column is empty in `records`, or is first and distinct, as a data frame's index."""
    values = ["".join(_split_fields(line)[column_index : column_index + 1]) for _, line in records[:_MAX_TITLE_LINES]]
    return not any(values) or (
        column_index == 0 and all(map(str.isdecimal, values)) and len(set(values)) == len(values)
    )


def _format_columns(layout: TraceLayout) -> str:
    """Return the value of --columns that gives the roles and units of `layout`."""
    items = []
    for index, (cell, role) in enumerate(zip(_split_fields(layout.header), layout.roles, strict=True)):
        column, unit_bytes = index + 1 if {",", ":"} & set(cell) else cell, layout.unit_bytes.get(role, 1)
        if role:
            items.append(f"{role}={column}" + f":{unit_bytes}" * (unit_bytes != 1))
    return ",".join(items)


def _parse_columns(columns: str) -> tuple[list[tuple[str, str]], dict[str, int]]:
    """Parse --columns into (role, column) pairs, and the unit in bytes of each role."""
    pairs, units = [], {}
    for item in columns.split(","):
        role, _, column_and_unit = item.strip().partition("=")
        column, _, unit = column_and_unit.partition(":")
        if role not in ROLES or not column or (unit and role not in ("offset", "size")):
            raise InputError(
                f"--columns: {item!r} is not ROLE=COLUMN, with a role of {', '.join(ROLES)}; try {_COLUMNS_EXAMPLE}"
            )
        try:
            units[role] = parse_size(unit or "1")
        except ValueError as error:
            raise InputError(f"--columns: {error}") from error
        if not 1 <= units[role] <= 2**30:
            raise InputError(f"--columns: the unit of {role} must be from 1 byte to 1 GiB, not {unit}")
        pairs.append((role, column.strip().lower()))
    roles = sorted(role for role, _ in pairs)
    if roles != ["id"] and [role for role in roles if role != "volume"] not in (
        ["offset", "size"],
        ["offset", "op", "size"],
    ):
        raise InputError(f"--columns needs offset and size once each, or else id alone; try {_COLUMNS_EXAMPLE}")
    return pairs, units


def _build_layout_from_columns(file_name: str, rows: list[tuple[int, str]], columns: str) -> TraceLayout:
    pairs, units = _parse_columns(columns)
    names = {column for _, column in pairs if not column.isdecimal()}
    line_index, line = next((row for row in rows if names <= set(_split_fields(row[1]))), rows[0])
    cells = _split_fields(line)
    roles = [""] * len(cells)
    for role, column in pairs:
        column_index = int(column[:9]) - 1 if column.isdecimal() else cells.index(column) if column in cells else -1
        if not 0 <= column_index < len(cells):
            raise InputError(
                f"{file_name}, line {line_index + 1}: there is no column {column!r} in {line[:80]!r}; "
                "numbers start at 1"
            )
        if roles[column_index]:
            raise InputError(f"--columns: the column {column!r} cannot be both {roles[column_index]} and {role}")
        roles[column_index] = role
    if not (names or _starts_with_header(rows, roles)):
        return TraceLayout("csv", _detect_delimiter(line), tuple(roles), line_index, units)
    omitted_columns = tuple(
        cell
        for cell, role in zip(cells, roles, strict=True)
        if not role and "id" not in roles and get_role_and_unit(cell)[0] in ("op", "volume")
    )
    return TraceLayout("csv", _detect_delimiter(line), tuple(roles), line_index + 1, units, line, omitted_columns)


def _starts_with_header(rows: list[tuple[int, str]], roles: list[str]) -> bool:
    """Return whether the first of `rows` is a header. An id can be any text, so one number below it proves nothing."""
    first, *records = (_split_fields(line) for _, line in rows)
    if any(cell[:1].isdigit() for cell in first):
        return False
    if "id" in roles and is_id_name(first[roles.index("id")]):
        return True
    return bool(records) and any(all(cell[:1].isdigit() for cell in column) for column in zip(*records, strict=False))
