"""A spreadsheet would evaluate a CSV cell that is a formula, so such text gets a leading apostrophe."""

import re

_FORMULA_PREFIX = re.compile(r"[\t\r\n]|\s*[=@+-]")
_NUMBER = re.compile(r"[+-](\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_WITHOUT_OPERAND = re.compile(r"[=@]|[+-][-+/]*")


def escape_formula(cell: str) -> str:
    """Escape `cell` if it is a formula. Numbers are not, and nor are operators with no operand, such as + or --."""
    is_formula = _FORMULA_PREFIX.match(cell) and not (_NUMBER.fullmatch(cell) or _WITHOUT_OPERAND.fullmatch(cell))
    return f"'{cell}" if is_formula else cell


def escape_cell(cell: str) -> str:
    """Escape `cell` reversibly: text that looks escaped already gets another apostrophe."""
    return f"'{cell}" if cell.startswith("'") and _is_escaped(f"'{cell}") else escape_formula(cell)


def unescape_cell(cell: str) -> str:
    """Undo `escape_cell`. This also accepts '+ and '-, which the first release wrote."""
    return cell[1:] if _is_escaped(cell) else cell


def _is_escaped(cell: str) -> bool:
    return cell.startswith("'") and bool(_FORMULA_PREFIX.match(cell.lstrip("'"))) and not _NUMBER.fullmatch(cell[1:])
