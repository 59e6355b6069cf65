"""Weka's ARFF: the attributes of its header, and the cells of a dense or a sparse row. Errors raise ValueError."""

import re
from datetime import datetime
from typing import NamedTuple

from harness.datasets.cells.notation import parse_number
from harness.datasets.options import ColumnKind
from harness.datasets.reader import normalize_token

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_UNQUOTED = r"""[^\s,{}%'"][^,{}%]*+"""  # It may contain spaces, and so may end in some.
_TOKEN = rf"""{_QUOTED}|[^\s,{{}}%'"][^\s,{{}}%]*+"""
_CELL = re.compile(rf"\s*+({_QUOTED}|{_UNQUOTED}|)\s*+(,|\Z|(?=[{{}}%]))")
_SPARSE_ENTRY = re.compile(rf"\s*+([0-9]{{1,9}})\s++({_QUOTED}|{_UNQUOTED})\s*+(,|(?=\}}))")
_SPACE_SEPARATED_TOKENS = re.compile(rf"(?:\s*+(?:{_TOKEN})(?![^\s{{}}%]))*+\s*+")
_ATTRIBUTE = re.compile(rf"@attribute\s++({_TOKEN})\s*+(\{{|[a-z]++)", re.IGNORECASE)
_DATE_FORMAT_SUFFIX = re.compile(rf"\s*+({_TOKEN}|)\s*+(?:%.*)?")
_ROW_END = re.compile(r"\s*+,?\s*+(?:\{([^{}]*+)\}\s*+)?(?:%.*)?")
_KIND_BY_TYPE: dict[str, ColumnKind] = {
    "numeric": "number",
    "real": "number",
    "integer": "number",
    "string": "text",
    "date": "date",
}
# Line breaks keep their backslash, so that a row stays on its line.
_ESCAPES = {"t": "\t", "n": "\\n", "r": "\\r"}
_JAVA_FIELD = re.compile(r"'([^']*)'|([a-zA-Z])\2*|.")
_STRPTIME_DIRECTIVES = {
    "y": "%Y",
    "yy": "%y",
    "M": "%m",
    "MMM": "%b",
    "MMMM": "%B",
    "d": "%d",
    "D": "%j",
    "E": "%a",
    "EEEE": "%A",
}
_STRPTIME_DIRECTIVES |= {"H": "%H", "h": "%I", "m": "%M", "s": "%S", "SSS": "%f", "a": "%p", "Z": "%z", "X": "%z"}


class Attribute(NamedTuple):
    name: str
    kind: ColumnKind
    nominal_values: tuple[str, ...] = ()
    """The declared values of a nominal attribute. Its kind is `number` if they are all distinct numbers."""
    date_format: str = ""
    """For strptime. Without one, dates are in ISO form."""

    @property
    def sparse_default(self) -> str:
        """The cell's value when a sparse row omits it."""
        return (
            self.nominal_values[0]
            if self.nominal_values
            else {"number": "0", "date": "1970-01-01", "text": "?"}[self.kind]
        )


def parse_attribute(line: str) -> Attribute:
    """Parse an @attribute `line` of the header."""
    if not (match := _ATTRIBUTE.match(line)):
        raise ValueError("expected @attribute, a name and a type, or else @data")
    name, kind = normalize_token(_unquote_cell(match[1])), match[2].lower()
    if not name:
        raise ValueError("the attribute has no name")
    if kind == "{":
        cells, end = _parse_dense_cells(line, match.end())
        if line[end : end + 1] != "}" or not any(cells):
            raise ValueError(f"the values of {name!r} must be a list in braces on one line, as in {{yes, no}}")
        values = tuple(map(normalize_token, cells))
        numbers = {parse_number(value, ".") for value in values if re.fullmatch(r"[-+.0-9eE]+", value)} - {None}
        return Attribute(name, "number" if len(numbers) == len(values) else "text", values)
    if kind not in _KIND_BY_TYPE:
        raise ValueError(f"the type of {name!r}, {kind[:40]!r}, is not numeric, string, date or a list of values")
    if kind != "date":
        return Attribute(name, _KIND_BY_TYPE[kind])  # Like Weka, this ignores a range such as [0, 10].
    if not (suffix := _DATE_FORMAT_SUFFIX.fullmatch(line, match.end())):
        raise ValueError(f"the date format of {name!r} needs quotes around it")
    return Attribute(name, "date", date_format=_JAVA_FIELD.sub(_translate_date_field, _unquote_cell(suffix[1])))


def parse_row(line: str, attributes: list[Attribute]) -> dict[int, str]:
    """Return the cells that the row gives, by position, with dates in ISO form. `line` is stripped."""
    if line.startswith("{"):
        cells, end = _parse_sparse_cells(line, len(attributes))
    else:
        dense, end = _parse_dense_cells(line, 0, len(attributes))
        if dense[len(attributes) :] == [""]:
            dense.pop()
        if len(dense) != len(attributes):
            raise ValueError(f"there are {len(attributes):,} attributes, and this row has {len(dense):,} cells")
        cells = dict(enumerate(dense))
    if not (suffix := _ROW_END.fullmatch(line, end)):
        raise ValueError(f"{line[end:][:40]!r} follows the row's last cell")
    if suffix[1] is not None and parse_number(suffix[1].strip(), ".") != 1:
        raise ValueError(f"the row has the weight {suffix[1][:40]!r}, and weights cannot be read; remove them")
    for position, cell in cells.items():
        if attributes[position].date_format and cell not in ("?", ""):
            cells[position] = _convert_to_iso_date(cell, attributes[position])
    return cells


def _parse_dense_cells(line: str, start: int, expected_count: int = 2) -> tuple[list[str], int]:
    """Return the comma- or space-separated cells up to a brace, a comment or the line's end, and that offset."""
    tokens = _SPACE_SEPARATED_TOKENS.match(line, start)
    if expected_count > 1 and tokens and line[tokens.end() : tokens.end() + 1] in ("", "{", "}", "%"):
        return list(map(_unquote_cell, re.findall(_TOKEN, tokens[0]))), tokens.end()
    cells = []
    while match := _CELL.match(line, start):
        cells.append(_unquote_cell(match[1]))
        start = match.end()
        if not match[2]:
            return cells, start
    raise ValueError(f"a quote does not close at the end of its cell, in {line[start:].strip()[:40]!r}")


def _parse_sparse_cells(line: str, column_count: int) -> tuple[dict[int, str], int]:
    cells, start = dict[int, str](), 1
    while match := _SPARSE_ENTRY.match(line, start):
        position, start = int(match[1]), match.end()
        if position >= column_count or position in cells:
            cause = "comes twice" if position in cells else f"is past the last attribute's, {column_count - 1}"
            raise ValueError(f"the index {position} {cause}")
        cells[position] = _unquote_cell(match[2])
    if not (suffix := line[start:].lstrip()).startswith("}"):
        raise ValueError(f"expected an index and a value, or a closing brace, at {suffix[:40]!r}")
    return cells, len(line) - len(suffix) + 1


def _unquote_cell(cell: str) -> str:
    if not cell.startswith(("'", '"')):
        return cell.rstrip()
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), cell[1:-1]) if "\\" in cell else cell[1:-1]


def _translate_date_field(match: re.Match[str]) -> str:
    """Translate one part of a format of Java's SimpleDateFormat."""
    if not match[2]:
        return (match[0] if match[1] is None else match[1] or "'").replace("%", "%%")
    if not (field := _STRPTIME_DIRECTIVES.get(match[0]) or _STRPTIME_DIRECTIVES.get(match[2])):
        raise ValueError(f"{match[0][:40]!r} in a date format is not supported; write the dates in ISO form")
    return field


def _convert_to_iso_date(cell: str, attribute: Attribute) -> str:
    # As in Java, a date with no year is in 1970.
    year = ("", "") if re.search("%[Yy]", attribute.date_format) else ("1970 ", "%Y ")
    try:
        return datetime.strptime(year[0] + cell.strip(), year[1] + attribute.date_format).isoformat()
    except ValueError, re.error:
        raise ValueError(f"{cell[:60]!r} is not a date in the format of {attribute.name!r}") from None
