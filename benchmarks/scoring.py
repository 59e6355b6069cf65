"""Scoring the same trees beside YDF, daal4py, tl2cgen and XGBoost, and one row beside scikit-learn.

    python benchmarks/scoring.py DIRECTORY [--threads N] [CASE ...]
    python benchmarks/scoring.py DIRECTORY --one-row

DIRECTORY keeps the models between runs. A fifth of each data set is held out and scored, as float32. A time is the
minimum of several calls, after one that checks the library's predictions against ours.
"""

import argparse
import json
import math
import pickle
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sklearn.ensemble
import sklearnex.ensemble
import xgboost
from numpy.typing import NDArray
from scoring_peers import PEERS, PeerCall, ScoringCase
from sklearn.datasets import make_classification, make_friedman1

import algorithms
from harness.datasets import load_named

BOOSTED = {"covertype": (50, 6), "adult": (300, 6), "casp": (300, 6), "usps": (50, 6), "skin": (100, 3)}
BOOSTED |= {"sensorless": (50, 8), "friedman": (100, 10), "clusters": (200, 8)}
"""Rounds and depth."""
DEEP = {
    "covertype": 20,
    "adult": 20,
    "casp": 40,
    "usps": 100,
    "letter": 50,
    "sensorless": 50,
    "clusters": 30,
    "skin": 50,
}
"""Fully grown trees."""
CASES = [f"boosted-{name}" for name in BOOSTED] + [f"deep-{name}" for name in DEEP]
TIME_BUDGET_S = 0.25


def split_dataset(name: str) -> tuple[NDArray[np.float32], NDArray[Any], NDArray[np.float32]]:
    """The training rows, their target, and the held-out rows. Missing cells are -1, as daal4py's forests take none."""
    if name == "friedman":
        features, target = make_friedman1(100_000, 20, noise=1, random_state=0)
    elif name == "clusters":
        features, target = make_classification(50_000, 100, n_informative=20, flip_y=0.05, random_state=0)
    else:
        data = load_named(name)
        features, target = data.features, data.target.astype(int) if data.classes else data.target
    features = np.nan_to_num(features, nan=-1).astype(np.float32)
    train, test_rows = np.split(np.random.default_rng(0).permutation(len(target)), [len(target) * 4 // 5])
    return features[train], target[train], features[test_rows]


def load_case(name: str, directory: Path, thread_count: int) -> ScoringCase:
    kind, data = name.split("-")
    if not (path := directory / f"{name}.pickle").exists():
        features, target, test_rows = split_dataset(data)
        task = "Classifier" if target.dtype.kind == "i" else "Regressor"
        if kind == "boosted":
            source = getattr(xgboost, f"XGB{task}")(n_estimators=BOOSTED[data][0], max_depth=BOOSTED[data][1])
            source.set_params(learning_rate=0.1)
        else:
            source = getattr(sklearnex.ensemble, f"RandomForest{task}")(DEEP[data], max_features="sqrt")
        source.set_params(n_jobs=thread_count, random_state=0).fit(features, target)
        path.write_bytes(pickle.dumps((source, test_rows)))
    source, test_rows = pickle.loads(path.read_bytes())
    trees = source
    if kind == "deep":  # intelex hands out its trees in scikit-learn's form.
        trees = getattr(sklearn.ensemble, type(source).__name__)(DEEP[data])
        for field in ("estimators_", "n_features_in_", "n_outputs_", "classes_", "n_classes_"):
            vars(trees).update({field: getattr(source, field)} if hasattr(source, field) else {})
    return ScoringCase(source, trees, algorithms.import_model(trees).forest, test_rows, thread_count, directory / name)


def measure_time_s(call: Callable[[], Any]) -> float:
    if isinstance(call, PeerCall):
        return call.measure_time_s()
    started_s = time.perf_counter()
    call()
    return time.perf_counter() - started_s


def measure_min_time_s(call: Callable[[], Any], budget_s: float = TIME_BUDGET_S) -> float:
    times_s = [measure_time_s(call), measure_time_s(call)]
    while sum(times_s) < budget_s:
        times_s.append(measure_time_s(call))
    return min(times_s)


def compare_batch(case: ScoringCase) -> dict[str, Any]:
    forest, rows = case.forest, case.rows
    forest.outputs(rows, case.thread_count)
    first_s = measure_min_time_s(lambda: replace(forest).outputs(rows, case.thread_count), 0)
    expected = forest.outputs(rows, case.thread_count)
    times_s = {"underwood": measure_min_time_s(lambda: forest.outputs(rows, case.thread_count))}
    for name, prepare in PEERS.items():
        if call := prepare(case):
            actual = np.reshape(call(), (len(rows), -1))
            error = np.abs(actual[:, -1] - expected[:, -1]).mean()
            # The trees that intelex hands out keep only the commonest class of a leaf with equal rows of several.
            allowed = 0.01 if name == "daal4py" and not case.is_boosted else 1e-5
            assert error < allowed, f"{name} scores other trees: its predictions differ by {error:.2g} on average"
            times_s[name] = measure_min_time_s(call)
    fastest_s = min(each for name, each in times_s.items() if name in PEERS)
    return {
        "rows": len(rows),
        "trees": forest.trees - forest.combination.float32,  # That one holds the starting score.
        "leaves": round(np.mean([(len(tree.feature) + 1) / 2 for tree in forest])),
        "engine": forest.scorer.engine.name,
        "ratio": math.floor(10 * fastest_s / times_s["underwood"]) / 10,
        "first_call_ms": round(1e3 * first_s, 1),
    } | {f"{name}_ms": round(1e3 * each, 2) for name, each in times_s.items()}


def compare_one_row(kind: str, data: str) -> dict[str, Any]:
    """With each library's default trees. The median over the last 100 calls, and over the first 20, on new rows."""
    features, target, test_rows = split_dataset(data)
    features, target = features[:10_000], target[:10_000]
    source = getattr(sklearn.ensemble, kind)(random_state=0).fit(features, target)
    models = {"scikit-learn": source, "imported": algorithms.import_model(source)}
    if hasattr(algorithms, ours := kind.removeprefix("Hist")):
        models["estimator"] = getattr(algorithms, ours)(random_state=0).fit(features, target)
    result: dict[str, Any] = {}
    for name, model in models.items():
        times_s = [
            measure_time_s(partial(model.predict, row)) for row in test_rows[: 100 if model is source else 1000, None]
        ]
        result[f"{name}_us"] = round(1e6 * float(np.median(times_s[-100:])), 1)
        result |= {} if model is source else {f"{name}_early_us": round(1e6 * float(np.median(times_s[:20])), 1)}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--one-row", action="store_true")
    options = parser.parse_intermixed_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    if options.one_row:
        for model in ("RandomForest", "GradientBoosting", "HistGradientBoosting"):
            for kind, data in ((f"{model}Classifier", "adult"), (f"{model}Regressor", "casp")):
                print(json.dumps({"model": kind, "dataset": data} | compare_one_row(kind, data)), flush=True)
        return
    for name in options.cases:
        print(
            json.dumps({"case": name} | compare_batch(load_case(name, options.directory, options.threads))), flush=True
        )


if __name__ == "__main__":
    main()
