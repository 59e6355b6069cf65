"""The last step of every ensemble: from the sums of its trees' votes to its outputs."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from algorithms.tables.encoding import Floats
from sim import inline, kernel
from sim.system.threads import run_parallel

type Link = Literal["mean", "identity", "logistic", "softmax", "exp", "sigmoid", "isolation", "median"]
"""
mean       of the votes, as in a forest
identity   the sum is the value
logistic   the sum is the log-odds of the second of two classes
softmax    there is a sum for each class
exp        the sum is the value's logarithm
sigmoid    the sum is the value's log-odds
isolation  2 to the power of minus the sum is the anomaly score, which is the output of the first of two classes
median     each tree has a separate sum, and the value is their weighted median
"""
type TieRule = Literal["first", "score", "nonnegative_score", "float64_probability", "float32_probability"]
"""How a classifier decides at or near a tie, where rounding can make the outputs of different scores equal.

first                the first class with the largest output
score                the first class with the largest score; with the logistic link, the second class above 0
nonnegative_score    the same, but a logistic score of exactly 0 gives the second class
float64_probability  the second class if 1 / (1 + exp(-score)) exceeds 0.5 in float64, as in LightGBM
float32_probability  the first class with the largest probability in float32, as in XGBoost
"""
LOGISTIC_THRESHOLDS: dict[TieRule, float] = {
    "score": 0.0,
    "nonnegative_score": -sys.float_info.min,
    "float64_probability": 1.5 * 2.0**-53,
    "float32_probability": 1.5 * 2.0**-24,
}
"""A larger score gives the second class. 1 + exp(-score) rounds to 2 until exp(-score) is two ulps below 1."""
_FLOAT32_TIE_MARGIN = 1e-6
"""Scores that are further apart have different float32 probabilities."""
_SUMS_PER_BLOCK = 2**14
_LINEAR, _EXP, _SIGMOID, _LOGISTIC, _ISOLATION, _SOFTMAX = range(6)
_FORMULA_BY_LINK = {
    "exp": _EXP,
    "sigmoid": _SIGMOID,
    "logistic": _LOGISTIC,
    "isolation": _ISOLATION,
    "softmax": _SOFTMAX,
}


@dataclass(frozen=True)
class Combination:
    """How an ensemble turns the sums of its trees' votes into outputs."""

    link: Link = "mean"
    start: tuple[float, ...] = ()
    """Each sum's initial value. Empty for zeros."""
    weights: tuple[float, ...] = ()
    """For the median."""
    cutoff: float = 0.5
    """For isolation: a row with a higher score is an anomaly."""
    float32: bool = False
    """Whether the sums are rounded to float32 after every vote, as XGBoost's are."""
    divisor: float = 1.0
    """A score is a sum, with its start, divided by this. Dividing each vote instead would round ties apart."""
    tie_rule: TieRule = "first"

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Invert `asdict`."""
        start, weights = (tuple(map(float, fields[name])) for name in ("start", "weights"))
        cutoff, divisor = float(fields["cutoff"]), float(fields["divisor"])
        return cls(fields["link"], start, weights, cutoff, bool(fields["float32"]), divisor, fields["tie_rule"])

    def to_bytes(self) -> bytes:
        """Return an injective, machine-independent encoding, for the forest's hash."""
        numbers = [len(self.start), *self.start, *self.weights, self.cutoff, self.float32]
        # The defaults add no bytes, so that the hashes in stored results stay valid.
        prefix = "" if (self.divisor, self.tie_rule) == (1, "first") else f"{self.tie_rule} {self.divisor:.17g} "
        return (prefix + self.link).encode() + np.array(numbers, "<f8").tobytes()

    def count_sums(self, class_count: int) -> int:
        """Return the number of accumulators per row."""
        return 1 if self.link in ("logistic", "isolation") else len(self.weights) or class_count or 1

    def is_valid(self, class_count: int) -> bool:
        """Return whether the fields are consistent with each other and with `class_count`."""
        is_valid_by_link = {
            "mean": True,
            "logistic": class_count == 2,
            "isolation": class_count == 2,
            "softmax": class_count > 0,
        }
        is_valid_by_link |= dict.fromkeys(("identity", "exp", "sigmoid", "median"), class_count == 0)
        has_valid_weights = bool(self.weights) == (self.link == "median")
        is_valid_tie_rule = self.tie_rule == "first" or (
            self.tie_rule in LOGISTIC_THRESHOLDS and self.link in ("logistic", "softmax")
        )
        return (
            is_valid_by_link.get(self.link, False)
            and has_valid_weights
            and is_valid_tie_rule
            and 0 < self.divisor < math.inf
            and len(self.start) in (0, self.count_sums(class_count))
        )

    def compute_divisor(self, tree_count: int) -> float:
        """Return the number that divides the sums of a forest of `tree_count` trees."""
        return float(self.divisor * tree_count if self.link == "mean" else self.divisor)

    def allocate_sums(self, row_count: int, class_count: int) -> NDArray[Any]:
        """Return zeroed accumulators for `row_count` rows."""
        return np.zeros((row_count, self.count_sums(class_count)), np.float32 if self.float32 else np.float64)

    def compute_outputs(self, sums: NDArray[Any], tree_count: int, thread_count: int = 1) -> Floats:
        """Return each row's class probabilities, or one column for regression."""
        formula = _FORMULA_BY_LINK.get(self.link, _LINEAR)
        outputs = np.empty((len(sums), 2) if formula in (_LOGISTIC, _ISOLATION) else sums.shape)
        apply_link = _apply_link if sums.size <= _SUMS_PER_BLOCK else partial(_apply_link_in_blocks, thread_count)
        divisor = self.compute_divisor(tree_count)
        apply_link(formula, sums, self._start, divisor, outputs)
        if self.tie_rule != "first":
            threshold, in_float32 = LOGISTIC_THRESHOLDS[self.tie_rule], self.tie_rule == "float32_probability"
            _break_ties(sums, self._start, divisor, threshold, in_float32, outputs)
        return _compute_weighted_median(outputs, np.array(self.weights)) if self.weights else outputs

    def select_classes(self, outputs: Floats) -> NDArray[np.intp]:
        """Return each row's predicted class index."""
        return (outputs[:, 0] <= self.cutoff).astype(np.intp) if self.link == "isolation" else outputs.argmax(axis=1)

    @cached_property
    def _start(self) -> Floats:
        return np.array(self.start, np.float64)


def _compute_weighted_median(values: Floats, weights: Floats) -> Floats:
    """Return each row's lowest value that has half of the weight at or below it."""
    order = np.argsort(values, axis=1)
    cumulative_weights = np.cumsum(weights[order], axis=1)
    median_index = (cumulative_weights >= cumulative_weights[:, -1:] / 2).argmax(axis=1, keepdims=True)
    return np.take_along_axis(values, np.take_along_axis(order, median_index, 1), 1)


def _apply_link_in_blocks(
    thread_count: int, formula: int, sums: NDArray[Any], start: Floats, divisor: float, outputs: Floats
) -> None:
    block_rows = 1 + _SUMS_PER_BLOCK // sums.shape[1]

    def run_worker(block_starts: Iterator[int]) -> None:
        for first_row in block_starts:
            _apply_link(
                formula,
                sums[first_row : first_row + block_rows],
                start,
                divisor,
                outputs[first_row : first_row + block_rows],
            )

    run_parallel(range(0, len(sums), block_rows), thread_count, run_worker)


@inline
def _compute_score(sums: NDArray[Any], start: Floats, divisor: float, row: int, output: int) -> float:
    return (np.float64(sums[row, output]) + (start[output] if len(start) else 0.0)) / divisor


@kernel
def _apply_link(formula: int, sums: NDArray[Any], start: Floats, divisor: float, outputs: Floats) -> None:
    sum_count = sums.shape[1]
    for row in range(len(sums)):
        score = -np.inf
        for output in range(sum_count):
            outputs[row, output] = _compute_score(sums, start, divisor, row, output)
            score = max(score, outputs[row, output])
        if formula == _SOFTMAX:
            total = 0.0
            for output in range(sum_count):
                outputs[row, output] = math.exp(outputs[row, output] - score)
                total += outputs[row, output]
            for output in range(sum_count):
                outputs[row, output] /= total
        elif formula == _EXP:
            outputs[row, 0] = np.exp(score)
        elif formula == _ISOLATION:
            outputs[row, 0], outputs[row, 1] = 2.0**-score, 1 - 2.0**-score
        elif formula != _LINEAR:
            odds = math.exp(-abs(score))
            low, high = odds / (1 + odds), 1 / (1 + odds)
            outputs[row, 0] = low if score > 0 else high
            outputs[row, -1] = high if score > 0 else low


@kernel
def _break_ties(
    sums: NDArray[Any], start: Floats, divisor: float, threshold: float, in_float32: bool, outputs: Floats
) -> None:
    """Give each row's largest output to the class that the tie rule selects, so that `argmax` finds that class.

    Only outputs that are equal up to rounding change.
    """
    for row in range(len(sums)):
        if sums.shape[1] < outputs.shape[1]:
            selected = int(_compute_score(sums, start, divisor, row, 0) > threshold)
        else:
            selected = _select_softmax_class(sums, start, divisor, row, in_float32)
        largest = 0
        for output in range(1, outputs.shape[1]):
            if outputs[row, output] > outputs[row, largest]:
                largest = output
        if largest != selected:
            probability = outputs[row, largest]
            outputs[row, largest] = outputs[row, selected]
            outputs[row, selected] = probability * (1 + 2.0**-52)


@inline
def _select_softmax_class(sums: NDArray[Any], start: Floats, divisor: float, row: int, in_float32: bool) -> int:
    """Return the first class with the largest score or, with `in_float32`, with the largest float32 probability."""
    selected, max_score, previous_max_score = 0, -np.inf, -np.inf
    for output in range(sums.shape[1]):
        score = _compute_score(sums, start, divisor, row, output)
        if score > max_score:
            selected, max_score, previous_max_score = output, score, max_score
    if in_float32 and max_score - previous_max_score < _FLOAT32_TIE_MARGIN:
        total = 0.0
        for output in range(sums.shape[1]):
            total += _compute_exp_float32(_compute_score(sums, start, divisor, row, output) - max_score)
        for output in range(selected):
            numerator = _compute_exp_float32(_compute_score(sums, start, divisor, row, output) - max_score)
            if numerator / np.float32(total) == np.float32(1) / np.float32(total):
                return output
    return selected


@inline
def _compute_exp_float32(exponent: float) -> Any:
    return np.float32(math.exp(np.float64(np.float32(exponent))))
