"""Mondrian forests on one thread: speed beside river's AMFClassifier, and accuracy beside extra trees.

    python benchmarks/mondrian.py speed [--trees N] [DATA SET ...]
    python benchmarks/mondrian.py accuracy [DATA SET ...]
    python benchmarks/mondrian.py figure docs/mondrian.png

river gets its rows ready as dictionaries, and scaled to [0, 1], outside the time. We get them unscaled. A time is the
least of up to three runs. An accuracy with 100 trees is the mean over three seeds.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from numpy.typing import NDArray
from river.forest import AMFClassifier
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.preprocessing import MinMaxScaler

from algorithms import MondrianForestClassifier, MondrianForestRegressor
from harness.datasets import load_named

TRAINING_ROWS = {"letter": 15_000, "satimage": 4_435, "usps": 7_291, "dna": 2_000}
"""The sets' own splits. Any other set is split at random, and at most MOST_ROWS are learned."""
MAX_ROW_COUNT, BATCHES, TIME_BUDGET_S, SEEDS = 30_000, (1000, 100, 1), 2, range(3)


class Problem(NamedTuple):
    features: NDArray[np.float64]
    target: NDArray[np.int64]
    held_out: NDArray[np.float64]
    expected: NDArray[np.int64]


def load_problem(name: str) -> Problem:
    """The training rows come in a random order. Missing cells become -1, since river takes none."""
    data, random = load_named(name), np.random.default_rng(0)
    features, target = np.nan_to_num(data.features, nan=-1).astype(float), data.target.astype(int)
    order = np.arange(len(target)) if name in TRAINING_ROWS else random.permutation(len(target))
    count = TRAINING_ROWS.get(name, min(MAX_ROW_COUNT, len(target) * 4 // 5))
    train, test_indices = random.permutation(order[:count]), order[count:][:5000]
    return Problem(features[train], target[train], features[test_indices], target[test_indices])


def measure_min_time_s(learn: Callable[[], Any]) -> tuple[float, Any]:
    times_s: list[float] = []
    while len(times_s) < 3 and sum(times_s) < TIME_BUDGET_S:
        model, started_s = None, time.perf_counter()
        model = learn()
        times_s.append(time.perf_counter() - started_s)
    return min(times_s), model


def fit_in_batches(problem: Problem, tree_count: int, rows: int) -> MondrianForestClassifier:
    model, features, target = MondrianForestClassifier(tree_count, random_state=0), problem.features, problem.target
    model.partial_fit(features[:rows], target[:rows], classes=np.unique(target))
    for start in range(rows, len(target), rows):
        model.partial_fit(features[start : start + rows], target[start : start + rows])
    return model


def compare_speed(problem: Problem, tree_count: int) -> dict[str, Any]:
    scaler = MinMaxScaler().fit(problem.features)
    rows, held_out = ([dict(enumerate(row)) for row in scaler.transform(part).tolist()] for part in problem[::2])
    labels = problem.target.tolist()

    def fit_river() -> AMFClassifier:
        model = AMFClassifier(tree_count, seed=0)
        for row, label in zip(rows, labels, strict=True):
            model.learn_one(row, label)
        return model

    river_s, model = measure_min_time_s(fit_river)
    accuracy = np.mean(np.array([model.predict_one(row) for row in held_out]) == problem.expected)
    results: dict[str, Any] = {
        "trees": tree_count,
        "river": {"time_s": round(river_s, 3), "accuracy": round(accuracy, 4)},
    }
    del model
    methods = {
        "fit": lambda: MondrianForestClassifier(tree_count, random_state=0).fit(problem.features, problem.target),
    } | {f"by_{rows}": partial(fit_in_batches, problem, tree_count, rows) for rows in BATCHES}
    for method, learn in methods.items():
        time_s, model = measure_min_time_s(learn)
        accuracy = model.score(problem.held_out, problem.expected)
        results[method] = {
            "time_s": round(time_s, 4),
            "ratio": round(river_s / time_s, 1),
            "accuracy": round(accuracy, 4),
        }
    return results


def compare_accuracy(problem: Problem) -> dict[str, float]:
    def compute_score(estimator_class: Any) -> float:
        models = (estimator_class(100, random_state=seed).fit(problem.features, problem.target) for seed in SEEDS)
        return round(float(np.mean([model.score(problem.held_out, problem.expected) for model in models])), 4)

    ours, theirs = compute_score(MondrianForestClassifier), compute_score(partial(ExtraTreesClassifier, max_features=1))
    online = fit_in_batches(problem, 100, 100).score(problem.held_out, problem.expected)
    return {"fit": ours, "by_100_seed_0": round(online, 4), "extra_trees": theirs, "gap": round(ours - theirs, 4)}


def draw_figure(path: str) -> None:
    """A regression's mean and deviation, in and beyond its data, as rows arrive."""
    random, grid = np.random.default_rng(0), np.linspace(-14, 14, 600)
    features = random.uniform(1, 6, 1000) * random.choice([-1, 1], 1000)
    target = np.sin(features) + random.normal(0, 0.15, 1000)
    drawing, panels = plt.subplots(1, 3, figsize=(10, 2.8), sharey=True, layout="constrained")
    model = MondrianForestRegressor(random_state=0, lifetime=40)
    for panel, start, stop in zip(panels, (0, 20, 100), (20, 100, 1000), strict=True):
        model.partial_fit(features[start:stop, None], target[start:stop])
        mean, std = model.predict(grid[:, None], return_std=True)
        panel.fill_between(grid, mean - 2 * std, mean + 2 * std, alpha=0.25, linewidth=0, label="± 2 deviations")
        panel.plot(features[:stop], target[:stop], ".", color="0.35", markersize=2, label="rows")
        panel.plot(grid, mean, color="C0", label="mean")
        panel.set(title=f"After {stop:,} rows", xlabel="Feature")
    panels[0].set(ylabel="Target")
    drawing.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    drawing.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["speed", "accuracy", "figure"])
    parser.add_argument("names", nargs="*", default=list(TRAINING_ROWS))
    parser.add_argument("--trees", type=int, default=10)
    options = parser.parse_intermixed_args()
    if options.what == "figure":
        draw_figure(*options.names)
        return
    MondrianForestClassifier(1).fit([[0], [1]], [0, 1]).predict([[0]])  # This loads the kernels.
    for name in options.names:
        results = (
            compare_speed(load_problem(name), options.trees)
            if options.what == "speed"
            else compare_accuracy(load_problem(name))
        )
        print(json.dumps({"dataset": name} | results), flush=True)


if __name__ == "__main__":
    main()
