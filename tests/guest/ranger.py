"""Count the pages that ranger itself and the baseline builder swap in, in the guest, on one sample of Covertype.

    UNDERWOOD_DATA=DIRECTORY python tests/guest/ranger.py

DIRECTORY has covertype.csv.gz. R and ranger come from conda-forge, with micromamba. Each program warms up, enters a
fresh cgroup, reads its table from a file and grows full trees. The count covers all of that, with the ranking and R's
wrapper. results/guest/ranger.csv gets a row for each program and limit, and for the simulator's prediction.
"""

import json
import mmap
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from algorithms import ForestSpec, grow_forest, write_table
from algorithms.warm_up import warm_up_training
from sim import HostStorage, MachineSpec, SimulatedStorage
from sim.host.confine import confined, run_confined
from sim.host.confine_process import CHANNEL_VARIABLE
from sim.host.disk import make_cold

HERE = Path(__file__).resolve().parent
OUT = HERE.parents[1] / "out/guest"
RANGER_VERSION = "0.18.0"
ROWS, FEATURES, MTRY, TREES = 10_000, 54, 7, 2
CELLS = ROWS * (2 * FEATURES + 1)  # The table, with its labels, and the rank matrix.
FOOTPRINT_BYTES = {"ranger": 8 * CELLS, "baseline": 4 * CELLS, "simulated": 4 * CELLS}
LIMITS_BYTES = [FOOTPRINT_BYTES["baseline"] * quarters // 4 for quarters in (2, 3)]
# Compiling under emulation is slow, so the guest gets kernels that any x86-64 can run.
PORTABLE = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
# The baseline refuses huge pages for its arrays, so ranger gets none either.
SETUP = (
    "mkswap $SPARE; swapon $SPARE; echo n > /sys/kernel/mm/lru_gen/enabled; "
    "echo never > /sys/kernel/mm/transparent_hugepage/enabled"
)


def list_limits(program):
    """ranger runs at the baseline's limits, and at those that give it the same ratio of footprint to limit."""
    scale = FOOTPRINT_BYTES[program] // FOOTPRINT_BYTES["baseline"]
    return sorted({*LIMITS_BYTES, *(scale * limit for limit in LIMITS_BYTES)}, reverse=True)


def build_stage_command(function, *arguments):
    """The command that runs one of STAGES in a process of its own."""
    return [sys.executable, "-P", str(HERE / "ranger.py"), function.__name__, *map(str, arguments)]


def pack_r(target):
    """Copy R and the libraries that it links to. The rest of its environment is a gigabyte of compilers."""
    prefix = OUT / f"ranger-{RANGER_VERSION}"
    if not (prefix / "lib/R/library/ranger").exists():
        options = ["-q", "-y", "-r", OUT / "mamba", "-p", prefix, "--override-channels", "-c", "conda-forge"]
        subprocess.run(["micromamba", "create", *options, f"r-ranger={RANGER_VERSION}"], check=True)
    shutil.copytree(prefix / "lib/R", target / "lib/R", ignore=shutil.ignore_patterns("include", "help", "doc"))
    binaries = [prefix / "lib/R/bin/exec/R", *prefix.glob("lib/R/**/*.so")]
    linked = subprocess.run(["ldd", *binaries], check=True, stdout=subprocess.PIPE, text=True).stdout
    for library in {Path(path) for path in re.findall(r"=> (/.*) \(0x", linked)}:
        if library.parent.resolve() == (prefix / "lib").resolve():
            shutil.copy(library, target / "lib")


def write_tables(directory):
    """Write the sample that `dataset.rows` takes at seed 0, in columns: as our cells, and as doubles for R."""
    from harness.datasets import read_table  # Too slow to import for every run in the guest.

    dataset = read_table(Path(os.environ["UNDERWOOD_DATA"]) / "covertype.csv.gz", "Cover_Type", None)
    sample = np.sort(np.random.default_rng(0).permutation(len(dataset.target))[:ROWS])
    features, target = dataset.features[sample], dataset.target[sample]
    encoding = write_table(directory / "cells", features, target, len(dataset.classes), "columns")
    (directory / "shape").write_bytes(pickle.dumps(encoding.shape))
    np.vstack([target, features.T]).tofile(directory / "doubles")


def grow_trees_on(storage, directory, scratch):
    spec = ForestSpec(trees=TREES, max_features=MTRY, candidates="ranger")
    shape = pickle.loads((directory / "shape").read_bytes())
    grow_forest(storage, directory / "cells", shape, spec, "baseline", scratch, checked=True)


def warm_baseline(scratch):
    warm_up_training(
        "forest", 4, lambda size: HostStorage(Path(scratch), size, backing="swap"), Path(scratch), builder="baseline"
    )


def count_swap_ins():
    return int(re.search(r"^pswpin (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)[1])


def grow_baseline(directory, limit_bytes, report):
    scratch = Path(report).parent
    warm_baseline(scratch)
    with confined():
        before = count_swap_ins()
        grow_trees_on(HostStorage(scratch, int(limit_bytes), backing="swap"), Path(directory), scratch)
        pages = count_swap_ins() - before
    Path(report).write_text(str(pages))


def build_ranger_command(directory, report):
    """R's own launcher holds the host's paths, so this starts its binary."""
    home = directory / "r/lib/R"
    variables = [f"R_HOME={home}", f"LD_LIBRARY_PATH={home}/lib:{home.parent}", "R_DEFAULT_PACKAGES=NULL"]
    # With the JIT, R would compile under the limit. With a fixed threshold, malloc cannot put the table in free heap,
    # which is charged outside the cgroup.
    variables += ["R_ENABLE_JIT=0", "MALLOC_MMAP_THRESHOLD_=131072", "OPENBLAS_NUM_THREADS=1"]
    command = ["env", *variables, home / "bin/exec/R", "--vanilla", "--no-echo", f"--file={HERE / 'ranger.R'}"]
    command += ["--args", directory / "doubles", ROWS, FEATURES, MTRY, TREES, report]
    return ["bash", "-c", f'exec "$@" <&${CHANNEL_VARIABLE} >&${CHANNEL_VARIABLE}', "bash", *map(str, command)]


def measure_program(program, directory, limit_bytes, scratch):
    report = scratch / "report"
    if program == "ranger":
        (
            directory / "doubles"
        ).read_bytes()  # R cannot drop a file's cache as the baseline does, so it is charged here.
        command = build_ranger_command(directory, report)
    else:
        cells = directory / "cells"
        cells.write_bytes(cells.read_bytes())  # mke2fs stores runs of zeros as holes, which cannot be made cold.
        make_cold(cells)
        command = build_stage_command(grow_baseline, directory, limit_bytes, report)
    measurement = run_confined(command, limit_bytes, swap=True)
    if measurement.status != "ok":
        sys.exit(f"{program} failed at {limit_bytes:,} bytes: {measurement.error}")
    return int(report.read_text())


def predict_swap_ins(program, directory, limit_bytes, scratch):
    """The table's file is read once, and all other reads are from swap."""
    storage = SimulatedStorage(MachineSpec(limit_bytes, policy="linux", prefetch="linux-6-1", backing="swap"))
    grow_trees_on(storage, directory, scratch)
    table_pages = -(-(directory / "cells").stat().st_size // mmap.PAGESIZE)
    return storage.total("bytes_read") // mmap.PAGESIZE - table_pages


def build_rows(program, count, directory):
    for limit_bytes in list_limits(program):
        with tempfile.TemporaryDirectory(dir=directory) as name:
            pages = count(program, directory, limit_bytes, Path(name))
        print(f"{program} at {limit_bytes:,} bytes: {pages:,} swap-ins", flush=True)
        sizes = {"memory_bytes": limit_bytes, "footprint_bytes": FOOTPRINT_BYTES[program]}
        yield {"program": program, **sizes, "swap_ins": pages}


def measure_all(directory, results):
    rows = [row for program in ("ranger", "baseline") for row in build_rows(program, measure_program, Path(directory))]
    (Path(results) / "rows.json").write_text(json.dumps({"kernel": os.uname().release, "rows": rows}))


def run_guest(directory):
    environment = os.environ | PORTABLE | {"UNDERWOOD_CACHE": str(OUT / "cache")}
    subprocess.run(build_stage_command(warm_baseline, directory), env=environment, check=True)
    variables = shlex.join(f"{name}={value}" for name, value in PORTABLE.items())
    job = f"{variables} UNDERWOOD_CACHE=$INPUT/cache python tests/guest/ranger.py measure_all $INPUT/ranger $RESULTS"
    options = ["--as", "root", "--setup", SETUP, "--input", OUT / "cache", "--input", directory]
    subprocess.run([sys.executable, HERE / "guest.py", *options, "--results", OUT / "ranger", job], check=True)
    return json.loads((OUT / "ranger/root/rows.json").read_text())


def write_results(rows, kernel):
    """The ratios are ranger's swap-ins over the row's: at the same limit, and at the same share of the footprint."""
    import pandas as pd  # Too slow to import for every run in the guest.

    table = pd.DataFrame(rows)
    ranger = table[table.program == "ranger"].set_index("memory_bytes").swap_ins
    scaled_bytes = table.memory_bytes * FOOTPRINT_BYTES["ranger"] // table.footprint_bytes
    for name, limits in {"ratio_at_equal_bytes": table.memory_bytes, "ratio_at_equal_share": scaled_bytes}.items():
        table[name] = (limits.map(ranger) / table.swap_ins).where(table.program != "ranger").round(2)
    table = table.assign(dataset="covertype", rows=ROWS, trees=TREES, mtry=MTRY)
    table = table.assign(ranger_version=RANGER_VERSION, kernel=kernel)
    table.to_csv(HERE.parents[1] / "results/guest/ranger.csv", index=False)


def main():
    if shutil.which("micromamba") is None:
        return "ranger: micromamba is missing: install it, and put it on PATH"
    if "UNDERWOOD_DATA" not in os.environ:
        return "ranger: UNDERWOOD_DATA is not set: set it to the directory that holds covertype.csv.gz"
    OUT.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=OUT) as name:
        directory = Path(name) / "ranger"
        pack_r(directory / "r")
        write_tables(directory)
        predicted = list(build_rows("simulated", predict_swap_ins, directory))
        guest = run_guest(directory)
    write_results(guest["rows"] + predicted, guest["kernel"])
    return 0


STAGES = {function.__name__: function for function in (main, warm_baseline, measure_all, grow_baseline)}

if __name__ == "__main__":
    name, *arguments = sys.argv[1:] or ["main"]
    sys.exit(STAGES[name](*arguments))
