"""Train and predict in a guest with 512 MiB of RAM, no swap and no cgroup limit.

    python -m tests.guest.small_machine [JOB ...]

Each model type trains on a 1 GiB table, and must give the host's model. `predict` runs a model whose one tree is larger
than the guest's RAM, and must give the host's predictions. The inputs and the host's results stay in out/guest/small.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.guest.validate import HERE, OUT, PORTABLE

RAM_MIB = 512
DIRECTORY = OUT / "small"
INPUTS = DIRECTORY / "inputs"
FEATURE_COUNT, ROW_COUNT = 63, 2**22
TRAIN_COMMAND = "train $INPUTS/table.npy --target last --json --out $TMPDIR/model"
TRAIN_OPTIONS = {
    "forest": "--trees 1",
    "extra-trees": "--trees 1 --max-depth 12",
    "boosting": "--trees 3",
    "mondrian": "--trees 1 --set lifetime=0.3",
}
JOBS = {
    model: f"{TRAIN_COMMAND} --model {model} {options} > $RESULTS/{model}" for model, options in TRAIN_OPTIONS.items()
} | {"predict": "predict $INPUTS/large.model $INPUTS/rows.npy --out $RESULTS/predict"}


def run_on_host(job, results_directory):
    """This also compiles the guest's kernels, which is very slow under emulation."""
    variables = {
        "UNDERWOOD_CACHE": INPUTS / "cache",
        "INPUTS": INPUTS,
        "TMPDIR": DIRECTORY,
        "RESULTS": results_directory,
    }
    environment = os.environ | PORTABLE | {name: str(path) for name, path in variables.items()}
    program = shlex.quote(str(Path(sys.executable).with_name("underwood")))
    subprocess.run(f"{program} {job} --memory 400MiB", shell=True, env=environment, check=True)


def write_inputs():
    random = np.random.default_rng(0)
    table = np.lib.format.open_memmap(INPUTS / "table.npy", "w+", np.float32, (ROW_COUNT, FEATURE_COUNT + 1))
    for block in np.split(table, 64):
        block[:] = random.standard_normal(block.shape, np.float32)
        block[:, -1] = block[:, :20].sum(axis=1) > 6
    noise = random.standard_normal((17_000_000, 3), np.float32)  # Each row that a tree draws gets a leaf.
    np.save(DIRECTORY / "noise.npy", noise)
    np.save(INPUTS / "rows.npy", noise[:20_000])
    run_on_host("train $TMPDIR/noise.npy --target last --trees 1 --out $INPUTS/large.model", DIRECTORY)
    (DIRECTORY / "noise.npy").unlink()


def read_result(path):
    """Return a training's forest hash, or the predictions."""
    text = path.read_text()
    return text if path.name == "predict" else json.loads(text)["forest_hash"]


def run_in_guest(names):
    variables = " ".join(f"{name}={value}" for name, value in PORTABLE.items())
    lines = [
        f"export {variables} INPUTS=$INPUT/inputs UNDERWOOD_CACHE=$INPUT/inputs/cache",
        "grep Total /proc/meminfo",
        "set -e",
    ]
    lines += [f"echo {name}; time underwood {JOBS[name]}" for name in names]
    options = ["--as", "root", "--memory-mib", str(RAM_MIB), "--timeout-s", "14400", "--input", INPUTS]
    command = [sys.executable, HERE / "guest.py", *options, "--results", DIRECTORY / "guest", "\n".join(lines)]
    subprocess.run(command, check=True)


def main(*names):
    names = names or list(JOBS)
    for directory in (INPUTS, DIRECTORY / "host"):
        directory.mkdir(parents=True, exist_ok=True)
    if not (INPUTS / "large.model").exists():
        write_inputs()
    assert (INPUTS / "large.model").stat().st_size > RAM_MIB * 2**20
    for name in names:
        run_on_host(JOBS[name], DIRECTORY / "host")
    run_in_guest(names)
    is_equal = {
        name: read_result(DIRECTORY / "guest/root" / name) == read_result(DIRECTORY / "host" / name) for name in names
    }
    print("Equal to the host's result:", is_equal)
    return int(not all(is_equal.values()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
