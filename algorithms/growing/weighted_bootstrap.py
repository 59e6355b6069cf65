"""The bootstrap of a weighted forest. As in scikit-learn, a tree draws rows in proportion to their weights, and a row's
weight in the tree is its draw count. Each count is a Poisson variate that is hashed from the tree and the row's id.
"""

import math
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from algorithms.growing.hashing import Bootstrap, draw_random
from algorithms.growing.split_search import ForestSpec
from algorithms.tables.encoding import Floats
from algorithms.tables.table import Weighting
from sim import inline, kernel

_MAX_INVERSION_MEAN = 256.0
_NEVER_EMPTY_DRAW_COUNT = 64
"""A bootstrap with this expected size is empty with a probability of 2e-28, so it is not checked."""


class WeightedDraws(NamedTuple):
    expected_count: float
    """The mean size of the bootstrap. With 0 there is no bootstrap, and each row keeps its weight."""
    total_weight: float
    class_factors: Floats
    """Multiplies the draw counts of each class. Empty if all are 1."""


@inline
def _sample_poisson(bits: int, mean: float) -> float:
    """Convert a random number below 2^62 to a Poisson variate, by inversion or by the Cornish-Fisher expansion."""
    uniform = bits / 2**62
    if mean > _MAX_INVERSION_MEAN:
        normal = math.sqrt(-2 * math.log((draw_random(bits, 0) + 1) / 2**62)) * math.cos(2 * math.pi * uniform)
        return float(np.rint(mean + math.sqrt(mean) * normal + (normal * normal - 1) / 6))
    variate, probability = 0.0, math.exp(-mean)
    while uniform >= probability > 0:
        uniform -= probability
        variate += 1
        probability *= mean / variate
    return variate if probability else float(np.rint(mean))  # Rounding can exhaust the tail.


@inline
def _count_draws(key: int, draws: WeightedDraws, row_id: int, weight: float) -> float:
    return _sample_poisson(draw_random(key, row_id), weight / draws.total_weight * draws.expected_count)


@inline
def compute_tree_weight(bootstrap: Bootstrap, row_id: int, weight: float, label: int) -> float:
    """Return the weight in one tree of a row with this `weight` and class `label`. 0 means that it was not drawn."""
    draws = bootstrap.weighted_draws
    if not draws.expected_count:
        return weight
    factor = draws.class_factors[label] if len(draws.class_factors) else 1.0
    return float(_count_draws(bootstrap.key, draws, row_id, weight) * factor)


@kernel
def _fill_draw_counts(key: int, draws: WeightedDraws, row_ids: NDArray[np.int64], weights: Floats, out: Floats) -> None:
    for index in range(len(out)):
        out[index] = _count_draws(key, draws, row_ids[index], weights[index])


def compute_draw_counts(bootstrap: Bootstrap, row_ids: NDArray[np.int64], weights: Floats) -> Floats:
    """Return how often `bootstrap` draws each of the rows with these ids and `weights`."""
    counts = np.empty(len(row_ids))
    _fill_draw_counts(bootstrap.key, bootstrap.weighted_draws, row_ids, weights, counts)
    return counts


def create_weighted_keys(spec: ForestSpec, tree_index: int, weighting: Weighting) -> tuple[int, Bootstrap]:
    """Return the identity of a tree's root, and its bootstrap, which is drawn again while it is empty."""
    key, row_count = draw_random(spec.seed, tree_index), len(weighting.labels)
    draws = WeightedDraws(float(spec.bootstrap or 0) * row_count, weighting.total_weight, np.zeros(0))
    bootstraps = (Bootstrap(draw_random(key, attempt), np.zeros(0, np.int64), draws) for attempt in count(1))
    if not spec.bootstrap or (draws.expected_count >= _NEVER_EMPTY_DRAW_COUNT and not weighting.balances_bootstrap):
        return draw_random(key, 0), next(bootstraps)

    row_ids = np.arange(row_count)
    weights = weighting.get_weights(row_ids, weighting.labels)
    bootstrap = next(bootstraps)
    while not (draw_counts := compute_draw_counts(bootstrap, row_ids, weights)).any():
        bootstrap = next(bootstraps)
    if weighting.balances_bootstrap:
        class_counts = np.bincount(weighting.labels, draw_counts)
        factors = draws.expected_count / np.count_nonzero(class_counts) / np.maximum(1, class_counts)
        bootstrap = bootstrap._replace(weighted_draws=draws._replace(class_factors=factors))
    return draw_random(key, 0), bootstrap
