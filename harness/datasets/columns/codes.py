"""Detect columns of codes: cells that parse as numbers, where two different codes would get one value.

A column is read as numbers unless that merges such a pair. So fixed-width codes and zero-padded measurements stay
numbers, which keeps them distinct and ordered, and so do amounts that are written as both 1.5 and 1.50.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from decimal import Decimal
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from harness.datasets.cells.missing import MISSING_IN_NUMBERS
from harness.datasets.dataset import Floats
from harness.datasets.reader import DictionaryColumn, TableReader

MAX_LOW_CARDINALITY = 32
_INTEGER = re.compile(r"[+-]?[0-9]+")
_DOTTED_CODE = re.compile(r"[0-9]+(?:\.(?:0|[1-9][0-9]*))?")
"""A section or version number. No minor number has a leading zero, as the cents of 2.05 and 2.00 do."""
_ZERO_PADDED = re.compile(r"0[0-9]+")
_MAX_MINOR_NUMBER_STEP = 9


class AmbiguousCodesError(Exception):
    """Two tokens with the same numeric value may or may not be different codes."""


class CodeRules(NamedTuple):
    is_string: bool = False
    """Whether the file stores the column with a string type."""
    is_class_label: bool = False
    """Whether the column is a target, and classification was requested."""


class CodeDetector:
    """A constant-size summary of a column's cells, which tells whether `are_codes` needs to see them all."""

    def __init__(self, rules: CodeRules) -> None:
        self.rules = rules
        self._are_integers = self._are_dotted = True
        self._has_minor_one = self._has_minor_ten = False
        self._min_width, self._max_padded_width = 2**31, 0
        self._distinct_cells: set[str] | None = set() if rules.is_string else None

    def add_cells(self, cells: Sequence[str]) -> None:
        """Update the summary with `cells`."""
        if self._distinct_cells is None and all(cells) and (digits := "".join(cells)).isascii() and digits.isdigit():
            # Only the narrowest cell and the widest zero-padded one can change the summary.
            cells = [min(cells, key=len), max((cell for cell in cells if cell[0] == "0"), key=len, default="")]
        for cell in cells:
            if self.is_excluded:
                return
            if cell.lower() not in MISSING_IN_NUMBERS:
                self._add_cell(cell)

    def _add_cell(self, cell: str) -> None:
        self._are_integers = self._are_integers and bool(_INTEGER.fullmatch(cell))
        self._are_dotted = self._are_dotted and bool(_DOTTED_CODE.fullmatch(cell))
        major, _, minor = cell.partition(".")
        self._has_minor_one |= minor == "1"
        self._has_minor_ten |= minor == "10"
        self._min_width = min(self._min_width, len(major))
        if len(major) > self._max_padded_width and _ZERO_PADDED.fullmatch(major):
            self._max_padded_width = len(major)
        if self._distinct_cells is not None:
            self._distinct_cells.add(cell)
            self._distinct_cells = self._distinct_cells if len(self._distinct_cells) <= MAX_LOW_CARDINALITY else None

    @property
    def is_excluded(self) -> bool:
        """Whether no further cell can make `may_be_codes` true."""
        return not (self._are_integers or self._are_dotted or self._compares_all_tokens)

    @property
    def may_be_codes(self) -> bool:
        """Whether the summary leaves it possible that two different codes have the same value."""
        has_mixed_padding = self._max_padded_width > self._min_width
        has_pair = has_mixed_padding or (self._has_minor_one and self._has_minor_ten)
        return self._compares_all_tokens or (has_pair and not self.is_excluded)

    @property
    def _compares_all_tokens(self) -> bool:
        return self.rules.is_class_label or self._distinct_cells is not None

    def are_codes(self, cells: Collection[str], parse: Callable[[str], Decimal | None]) -> bool:
        """Decide from all distinct present `cells`, or raise AmbiguousCodesError. Call it only if `may_be_codes`."""
        tokens_by_value = defaultdict[Decimal | None, list[str]](list)
        for cell in sorted(cells):
            tokens_by_value[parse(cell)].append(cell)
        collisions = [tokens for tokens in tokens_by_value.values() if len(tokens) > 1]
        if not collisions:
            return False
        if self._distinct_cells is not None:
            return True
        if self.rules.is_class_label:
            # 1 and 1.0 are one class, as programs write an integer in both ways.
            has_fraction = any(value and value != value.to_integral_value() for value in tokens_by_value)
            return has_fraction or self._max_padded_width > 0
        padded_pair = next(filter(None, map(_find_padded_pair, collisions)), None)
        minor_pair = next(filter(None, map(_find_minor_pair, collisions)), None)
        if (padded_pair and self._are_integers) or (minor_pair and _have_consecutive_minors(cells)):
            return True
        if pair := padded_pair or minor_pair:
            raise AmbiguousCodesError(
                f"{pair[0][:60]!r} and {pair[1][:60]!r} could be two codes or one number; "
                "give --type COLUMN=text or --type COLUMN=number (dataset.types)"
            )
        return False


def _find_padded_pair(tokens: Sequence[str]) -> tuple[str, str] | None:
    """Return two `tokens` of one value that differ in their zero padding."""
    cell_by_major = {cell.partition(".")[0]: cell for cell in tokens if cell[0].isdigit()}
    return (cell_by_major.popitem()[1], cell_by_major.popitem()[1]) if len(cell_by_major) > 1 else None


def _find_minor_pair(tokens: Sequence[str]) -> tuple[str, str] | None:
    """Return two `tokens` such as 3.1 and 3.10, the first pair that counting minor numbers produces."""
    return next(((cell, f"{cell}0") for cell in tokens if cell.endswith(".1") and f"{cell}0" in tokens), None)


def _have_consecutive_minors(cells: Iterable[str]) -> bool:
    """Return whether the numbers after the point count up with small gaps, unlike the cents in 1.10, 2.25 and 4.99."""
    minors = sorted({Decimal(cell.partition(".")[2] or 0) for cell in cells})
    return all(high - low <= _MAX_MINOR_NUMBER_STEP for low, high in pairwise(minors))


def has_leading_zero_fraction(values: Floats) -> bool:
    """Return whether a value such as 2.05 shows, without its text, that the column has no dotted codes."""
    fractions = np.modf(values[np.abs(values) < 1e12])[0]
    return bool(((fractions > 0) & (fractions < 0.095)).any())


def find_code_columns(reader: TableReader, rules_by_position: dict[int, CodeRules]) -> set[int]:
    """Read these columns as text, and return the positions of those that may be codes."""
    detectors = {position: CodeDetector(rules) for position, rules in rules_by_position.items()}
    undecided = list(detectors)
    while undecided:
        positions = undecided
        for batch in reader.iter_batches(positions, set(positions)):
            for index, position in enumerate(positions):
                if not detectors[position].is_excluded and isinstance(
                    cells := batch.get_column(index), DictionaryColumn
                ):
                    detectors[position].add_cells(cells.tokens)
            undecided = [position for position in positions if not detectors[position].is_excluded]
            # Reading excluded columns as text is slow, so start again without them.
            if 2 * len(undecided) <= len(positions):
                break
        else:
            break
    return {position for position, detector in detectors.items() if detector.may_be_codes}
