"""Each feature through each interface, on a small and a large input, beside what one would use in its place.

    python benchmarks/features.py [--seed N] [--size small|large] [WORD ...]

A word, such as `boosting` or `replay`, times only the features that have it in their names. The seed decides the
inputs' shapes as well as their values, so a new one gives inputs that nothing was tuned to. A command's time is that
of its whole process.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import feature_peers as peers
import numpy as np
import pandas as pd
from feature_peers import TARGET, THREAD_COUNT, TREE_COUNTS
from peer_process import PEER_PYTHON

import algorithms
import harness
from harness.datasets import read_table
from sim import MachineSpec, SimulatedArray, SimulatedStorage
from sim.replay.records import OBJECT

ROWS, MONDRIAN_ROWS, TIME_BUDGET_S = {"small": 1_000, "large": 400_000}, 20_000, 2.0
ESTIMATORS = {"forest": "RandomForest", "extra-trees": "ExtraTrees", "boosting": "GradientBoosting"}
ESTIMATORS |= {"mondrian": "MondrianForest"}


class Case(NamedTuple):
    interface: str
    feature: str
    ours: Callable[[], object]
    peer: str = ""
    theirs: Callable[[], object] | None = None


def generate_customers(row_count: int, seed: int) -> pd.DataFrame:
    """Skewed amounts, readings with gaps, counts and categories, and three uneven classes that overlap."""
    random = np.random.default_rng(seed)
    amounts, readings, counts, texts = random.integers(3, 10, 4)
    table = {f"amount{n}": random.lognormal(3, 1 + n / 5, row_count).round(2) for n in range(amounts)}
    table |= {f"reading{n}": random.standard_t(4, row_count).round(4) for n in range(readings)}
    table |= {f"count{n}": random.poisson(1 + 3 * n, row_count) for n in range(counts)}
    table |= {f"kind{n}": random.zipf(1.5, row_count) % (3 + 8 * n) for n in range(texts)}
    ranks = pd.DataFrame(table).rank(pct=True).to_numpy() - 0.5
    score = (ranks + 3 * ranks * np.roll(ranks, 1, axis=1)) @ random.normal(size=len(table)) + random.normal(
        size=row_count
    ) / 4
    table |= {f"kind{n}": np.char.add("group ", table[f"kind{n}"].astype(str)) for n in range(texts)}
    table["reading0"][random.random(row_count) < 0.1] = np.nan
    return pd.DataFrame(table | {TARGET: pd.qcut(score, [0, 0.6, 0.9, 1], ["stays", "wavers", "leaves"])})


def create_command(*arguments: Any) -> Callable[[], object]:
    line = [Path(sys.executable).with_name("underwood"), *map(str, arguments)]
    return partial(subprocess.run, line, check=True, stdout=subprocess.DEVNULL)


def create_peer_script(*arguments: Any) -> Callable[[], object]:
    line = [sys.executable, peers.__file__, *map(str, arguments)]
    return partial(subprocess.run, line, check=True, stdout=subprocess.DEVNULL)


def iter_model_cases(model: str, data: Path) -> Iterator[Case]:
    name, ours, theirs, out = (
        peers.PEER_NAMES[model],
        *(data.with_suffix(f".{model}-{suffix}") for suffix in ("a", "b", "csv")),
    )
    options = "--target", TARGET, "--model", model, "--trees", TREE_COUNTS[model], "--jobs", THREAD_COUNT, "--out", ours
    yield Case(
        "command",
        f"train {model}",
        create_command("train", data, *options),
        name,
        create_peer_script("train", model, data, theirs),
    )
    predicting = create_command("predict", ours, data, "--out", out, "--jobs", THREAD_COUNT)
    yield Case("command", f"predict {model}", predicting, name, create_peer_script("predict", theirs, data, out))
    if model == "boosting":
        yield Case("command", f"export {model}", create_command("export", ours, "--onnx", data.with_suffix(".onnx")))

    features, target, _ = peers.read_encoded_csv(data)
    estimator_class = getattr(algorithms, f"{ESTIMATORS[model]}Classifier")
    pair = (
        estimator_class(n_estimators=TREE_COUNTS[model], n_jobs=THREAD_COUNT, random_state=0),
        peers.create_estimator(model),
    )
    calls = {"fit": ("fit", features, target), "predict": ("predict", features), "one row": ("predict", features[:1])}
    for feature, (method, *arguments) in calls.items():
        our_call, peer_call = (partial(getattr(estimator, method), *arguments) for estimator in pair)
        yield Case("estimator", f"{feature} {model}", our_call, name, peer_call)
    if model in ("forest", "boosting"):
        yield Case("Python", f"import_model {model}", partial(algorithms.import_model, pair[1]))
        imported = cache(partial(algorithms.import_model, pair[1]))
        our_call, peer_call = lambda: imported().predict(features), partial(pair[1].predict, features)
        yield Case("Python", f"predict imported {model}", our_call, name, peer_call)


def iter_experiment_cases(data: Path, row_count: int, seed: int) -> Iterator[Case]:
    directory, random = data.parent, np.random.default_rng(seed)
    config, out = directory / "config.yaml", directory / "results"
    config.write_text(
        f"dataset: {{path: {data.name}, target: {TARGET}, rows: {min(row_count * 4 // 5, 50_000)}}}\n"
        "forest: {trees: 2}\nmachine: {n_over_m: 2, page_size: 512, block_size: 512}\n"
        "sweep: {builder: [baseline, reorganized, on-demand, combined, streaming]}\n"
    )
    yield Case(
        "command", "run 5 builders", lambda: create_command("run", config, "--out", tempfile.mkdtemp(dir=directory))()
    )
    yield Case("command", "run again", create_command("run", config, "--out", out))
    yield Case("command", "compare", create_command("compare", out))
    yield Case("command", "plot", create_command("plot", out))
    yield Case("Python", "harness.run", partial(harness.run, config))
    sizing = "--target", TARGET, "--machine", "pi-zero-2", "--max-depth", 8, "--timeout", 2
    yield Case("command", "size", create_command("size", data, *sizing))

    requests, trace = np.zeros(50 * row_count, OBJECT), directory / "trace.oracleGeneral"
    requests["id"], requests["size"] = random.zipf(1.1, len(requests)) % (5 * row_count), 4096
    requests.tofile(trace)
    ours = create_command("replay", trace, "--policy", "lru", "--memory", 4096 * (row_count // 4))
    line = [PEER_PYTHON, Path(__file__).with_name("isolated") / "with_libcachesim.py", trace, str(row_count // 4)]
    theirs = partial(subprocess.run, line, check=True, stdout=subprocess.DEVNULL)
    yield Case("command", "replay", ours, "libCacheSim", theirs)

    def sum_random_rows() -> object:
        return SimulatedArray(SimulatedStorage(MachineSpec(2**20)), np.ones((row_count, 16)))[order].sum()

    order = random.integers(row_count, size=row_count)
    yield Case("Python", "SimulatedArray", sum_random_rows)


def iter_cases(directory: Path, row_count: int, seed: int) -> Iterator[Case]:
    table, data, small_data = generate_customers(row_count, seed), directory / "table.csv", directory / "fewer.csv"
    table.to_csv(data, index=False)
    table[:MONDRIAN_ROWS].to_csv(small_data, index=False)  # river would take minutes on them all.
    print(f"{row_count:,} rows of {table.shape[1] - 1} features, {data.stat().st_size / 1e6:.1f} MB", file=sys.stderr)
    yield Case("command", "--help", create_command("--help"))
    yield Case("command", "data", create_command("data", data), "pandas", create_peer_script("data", data))
    yield Case(
        "Python", "read_table", partial(read_table, data, TARGET), "pandas", partial(peers.read_encoded_csv, data)
    )
    for model in TREE_COUNTS:
        yield from iter_model_cases(model, small_data if model == "mondrian" else data)
    yield from iter_experiment_cases(data, row_count, seed)


def measure_min_time_s(call: Callable[[], object]) -> float:
    """Return the minimum time of 2 to 30 calls. The first call may compile."""
    times_s: list[float] = []
    while len(times_s) < 2 or (len(times_s) < 30 and sum(times_s) < TIME_BUDGET_S):
        started_s = time.perf_counter()
        call()
        times_s.append(time.perf_counter() - started_s)
    return min(times_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", choices=ROWS)
    options, results = parser.parse_args(), []
    for size in [options.size] if options.size else ROWS:
        with tempfile.TemporaryDirectory() as directory:
            for case in iter_cases(Path(directory), ROWS[size], options.seed):
                if any(word in case.feature for word in options.words):
                    ours_s, theirs_s = (
                        measure_min_time_s(case.ours),
                        measure_min_time_s(case.theirs) if case.theirs else np.nan,
                    )
                    results.append((case.interface, case.feature, case.peer, size, ours_s, theirs_s / ours_s))
                    print(*results[-1], file=sys.stderr, flush=True)
    print_report(pd.DataFrame(results, columns=["interface", "feature", "peer", "size", "time_s", "ratio"]))


def print_report(results: pd.DataFrame) -> None:
    sizes = results["size"].unique()
    print(f"| Interface | Feature | Peer | {' | '.join(f'{size.title()}, s | Ratio' for size in sizes)} |")
    print("|---" * (3 + 2 * len(sizes)) + "|")
    for names, group in results.sort_values("interface", kind="stable").groupby(
        ["interface", "feature", "peer"], sort=False
    ):
        cells = [f"{row.time_s:.2g} | {f'{row.ratio:.1f}' if row.peer else ''}" for row in group.itertuples()]
        print(f"| {' | '.join([*names, *cells])} |")
    for row in results.dropna().nsmallest(3, "ratio").itertuples():
        print(f"\nGap: {row.feature}, {row.size}, as {row.interface}: {row.ratio:.2f} times the speed of {row.peer}.")


if __name__ == "__main__":
    main()
