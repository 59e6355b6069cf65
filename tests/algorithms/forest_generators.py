"""Random forests with edge-case thresholds and leaves, rows at those thresholds, and a reference scorer."""

import numpy as np

from algorithms.models.combination import Combination
from algorithms.models.forest import Forest
from algorithms.trees.decision_tree import allocate_tree

EDGE_CASE_THRESHOLDS = np.array(
    [-np.inf, -1e300, -1.0, -0.0, 5e-324, 0.1, 1.0, np.nextafter(1, 2), 2.0**24 + 0.5, 1.7e18, np.inf]
)


def generate_tree(random, leaf_count, thresholds, feature_count, draw_votes):
    """Return a random tree. `draw_votes()` returns a leaf's value by output. Children only follow their parent."""
    left, open_nodes = np.zeros(2 * leaf_count - 1, int), [0]
    for child in range(1, len(left), 2):
        left[open_nodes.pop(random.integers(len(open_nodes)))] = child
        open_nodes += [child, child + 1]
    vote_lists = [{} if child else draw_votes() for child in left]
    tree = allocate_tree(len(left), sum(map(len, vote_lists)))
    tree.left[:], tree.feature[:] = left, np.where(left, random.integers(feature_count, size=len(left)), -1)
    tree.threshold[:], tree.missing_left[:] = random.choice(thresholds, len(left)), random.integers(2, size=len(left))
    tree.first_vote[1:] = np.cumsum([*map(len, vote_lists)])
    tree.vote_output[:] = [output for leaf_votes in vote_lists for output in leaf_votes]
    tree.vote_value[:] = [value for leaf_votes in vote_lists for value in leaf_votes.values()]
    tree.weight[:] = np.where(left, 0, random.integers(1, 50, len(left)))
    return tree


def generate_forest(leaf_counts, kind="regression", feature_count=5, thresholds=None, seed=0):
    """Return a forest with one random tree for each of `leaf_counts`."""
    random, class_count = np.random.default_rng(seed), 0 if kind == "regression" else 4
    thresholds = np.concatenate([EDGE_CASE_THRESHOLDS, random.normal(size=300)]) if thresholds is None else thresholds

    def draw_votes(index):
        if kind == "classes":
            chosen = np.sort(random.choice(class_count, random.choice([0, 1, 1, 1, 2, 4]), replace=False))
            return dict(zip(chosen, random.dirichlet(np.ones(len(chosen))).round(9), strict=True))
        return {index % max(1, class_count): random.choice([1.0, random.normal()])}

    trees = [
        generate_tree(
            random, leaf_count, thresholds, feature_count, lambda tree_index=tree_index: draw_votes(tree_index)
        )
        for tree_index, leaf_count in enumerate(leaf_counts)
    ]
    combination = Combination("softmax", (0.5, 0, -1, 2)) if kind == "boosted" else Combination()
    return Forest(trees.__getitem__, len(trees), feature_count, class_count, combination)


def generate_threshold_rows(thresholds, shape, missing=0.1, seed=0):
    """Return rows whose values are missing, a threshold, or a threshold's float64 or float32 neighbour."""
    with np.errstate(over="ignore"):
        exact = [np.asarray(thresholds, np.float64), np.asarray(thresholds, np.float32)]
        values = np.concatenate(exact + [np.nextafter(each, side) for each in exact for side in (-np.inf, np.inf)])
    random = np.random.default_rng(seed)
    return np.where(random.random(shape) < missing, np.nan, random.choice(values, shape))


def generate_forest_rows(forest, row_count, missing=0.1):
    return generate_threshold_rows(
        np.concatenate([tree.threshold for tree in forest]), (row_count, forest.features), missing
    )


def compute_reference_outputs(forest, rows):
    sums = forest.combination.allocate_sums(len(rows), forest.classes)
    for tree in forest:
        for row, row_sums in zip(rows.astype(np.float64), sums, strict=True):
            node = 0
            while tree.feature[node] >= 0:
                value = row[tree.feature[node]]
                goes_left = tree.missing_left[node] if np.isnan(value) else value <= tree.threshold[node]
                node = tree.left[node] + (0 if goes_left else 1)
            for vote in range(tree.first_vote[node], tree.first_vote[node + 1]):
                row_sums[tree.vote_output[vote]] += tree.vote_value[vote]
    return forest.combination.compute_outputs(sums, forest.trees)
