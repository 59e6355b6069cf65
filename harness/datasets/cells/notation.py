"""Formatted numbers: either decimal mark, thousands separators, and a currency or percent sign."""

import re
from collections.abc import Collection
from decimal import Decimal

DECIMAL_MARKS = (".", ",")
_UNIT_SYMBOL = r"\s*+[$€£¥₹%]\s*+"
# Never between digits, or 1€50 would be 150.
_UNIT_SYMBOLS = re.compile(rf"(?<![0-9\s]){_UNIT_SYMBOL}|(?<!\s){_UNIT_SYMBOL}(?![0-9])")
_NUMBER = {
    decimal_mark: re.compile(
        rf"([+-]?)([1-9][0-9]{{0,2}}(?:[{other_mark}'\u2019\s][0-9]{{3}})+|[0-9]+|(?=[{decimal_mark}][0-9]))"
        rf"(?:[{decimal_mark}]([0-9]*))?([eE][+-]?[0-9]{{1,4}})?"
    )
    for decimal_mark, other_mark in (DECIMAL_MARKS, DECIMAL_MARKS[::-1])
}
_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE | re.ASCII)


def parse_number(cell: str, decimal_mark: str) -> Decimal | None:
    """Return the exact value of `cell`, written with `decimal_mark`, or None."""
    cell = _UNIT_SYMBOLS.sub("", cell).replace("\u2212", "-")
    if cell.startswith("(") and cell.endswith(")"):
        cell = "-" + cell[1:-1]
    if match := _NUMBER[decimal_mark].fullmatch(cell):
        sign, integer_part, fraction, exponent = match.groups("")
        return Decimal(f"{sign}0{re.sub('[^0-9]', '', integer_part)}.{fraction}{exponent}")
    return Decimal(cell) if _INFINITY.fullmatch(cell) else None


def is_number(cell: str) -> bool:
    """Return whether `cell` parses as a number with either decimal mark."""
    return any(parse_number(cell, decimal_mark) is not None for decimal_mark in DECIMAL_MARKS)


def extract_unit(cell: str) -> str:
    """Return the cell's currency or percent sign. Numbers with different ones do not compare."""
    return "".join(sign.strip() for sign in _UNIT_SYMBOLS.findall(cell))


def infer_decimal_mark(cells: Collection[str]) -> str | None:
    """Return the decimal mark that some cell needs, unless another cell needs the other. 1,234 needs neither."""
    required_marks = [
        decimal_mark
        for decimal_mark, other_mark in (DECIMAL_MARKS, DECIMAL_MARKS[::-1])
        if any(
            parse_number(cell, decimal_mark) is not None and parse_number(cell, other_mark) is None
            for cell in cells
            if decimal_mark in cell or cell.count(other_mark) > 1
        )
    ]
    return required_marks[0] if len(required_marks) == 1 else None
