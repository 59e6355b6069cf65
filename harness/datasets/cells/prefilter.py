"""A cheap test of one cell, which lets most text columns skip number and date parsing."""

import re

from harness.datasets.cells.dates import TIMESTAMP_PATTERN
from harness.datasets.cells.missing import MISSING_IN_NUMBERS

_NUMBER_OR_DATE = re.compile(rf"[-+.,0-9e]*|[+-]?inf(inity)?|{TIMESTAMP_PATTERN.pattern}")
_DIGITS_AS_ZEROS = str.maketrans("123456789", "0" * 9)


def may_be_number_or_date(cell: str) -> bool:
    """Return False only if a column that contains `cell` cannot be all plain numbers or all dates."""
    cell = cell.strip().lower()
    return cell in MISSING_IN_NUMBERS or bool(_NUMBER_OR_DATE.fullmatch(cell.translate(_DIGITS_AS_ZEROS)))
