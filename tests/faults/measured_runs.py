"""Make 200 measured runs that fit their budgets in the simulator, and report each one that the kernel killed.

    python -m tests.faults.measured_runs OUTPUT_DIRECTORY [SWEEP ...]

It needs a memory cgroup, and is too slow for CI. Finished and killed runs are both stored in OUTPUT_DIRECTORY, so the
same command resumes and never retries a kill. The exit status is 1 unless every run finished with the simulated model.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import harness

BUILDERS = ["on-demand", "combined", "streaming"]
TIGHT_BUDGETS = {"builder": BUILDERS, "machine.n_over_m": [2, 4, 8]}


def write_continuous_table(path, row_count, feature_count):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.standard_normal((row_count, feature_count), np.float32)).add_prefix("x")
    table.assign(y=table.iloc[:, :10].sum(axis=1) + generator.standard_normal(row_count) > 0).to_parquet(path)


def make_configs(output_directory):
    """Return a config for each sweep. Each point will run with prefetch off and on."""
    table_path = output_directory / "continuous.parquet"
    write_continuous_table(table_path, 175_000, 74)
    continuous = {"path": str(table_path), "target": "y", "rows": 140_000}
    forest = {"trees": 2, "max_depth": 9}

    def make_generated_config(row_count, layout="rows", **generator):
        dataset = {"generate": generator, "rows": row_count, "layout": layout}
        return {"dataset": dataset, "forest": forest, "sweep": TIGHT_BUDGETS}

    return {
        "continuous": {
            "dataset": continuous,
            "forest": forest,
            "repeats": 10,
            "sweep": {"builder": BUILDERS, "machine.n_over_m": [3, 4]},
        },
        "narrow": make_generated_config(600_000, features=8, classes=0, noise=0.3)
        | {"forest": forest | {"max_depth": 2}},
        "wide": make_generated_config(10_000, features=600, classes=10),
        "missing": make_generated_config(150_000, features=30, classes=5, missing=0.3),
        "columns": make_generated_config(120_000, "columns", features=40),
        "models": {
            "dataset": continuous,
            "forest": {"trees": 2},
            "sweep": {"model": ["extra-trees", "boosting"], "machine.n_over_m": [3, 8]},
        },
    }


def run_sweep(config, output_directory):
    """Return the measured runs, with the status and the model hash of each one's simulation."""
    runs = harness.run(config, "machine.prefetch=[off, on]", "mode=[simulated, measured]", out=output_directory)
    simulated, measured = (runs[runs["mode"] == mode].reset_index(drop=True) for mode in ("simulated", "measured"))
    return measured.assign(simulated_status=simulated["status"], simulated_hash=simulated["forest_hash"])


def main(output_path, *sweep_names):
    output_directory, results = Path(output_path).absolute(), []
    output_directory.mkdir(parents=True, exist_ok=True)
    configs = make_configs(output_directory)
    for name in sweep_names or configs:
        start_s = time.monotonic()
        results.append(run_sweep(configs[name], output_directory / name).assign(sweep=name))
        print(name, results[-1]["status"].value_counts().to_dict(), f"{time.monotonic() - start_s:.0f} s", flush=True)
    runs = pd.concat(results)
    failures = runs[(runs["status"] != "ok") | (runs["forest_hash"] != runs["simulated_hash"])]
    if len(failures):
        columns = ["sweep", "builder", "n_over_m", "prefetch", "seed", "simulated_status", "status", "error"]
        print(failures[columns].to_string(index=False))
    kill_count = (runs["status"] == "out-of-memory").sum()
    print(f"{len(runs)} measured runs: {kill_count} killed, {len(failures) - kill_count} other failures.")
    return int(len(failures) > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
