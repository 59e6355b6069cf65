"""Reading a file, beside pandas.read_csv.

    python benchmarks/ingest.py [--files NAME...] [--repeats 3] [--keep DIRECTORY]

Each reading is a fresh process. Ours opens the table and takes every block, within 48 MiB and within 192 MiB. pandas
runs with its defaults, and parses the columns of dates. scikit-learn stands in for it on the LIBSVM file. Times are the
best wall time, and memory is the growth of the peak resident set. Both leave out imports and the loading of kernels.
The public sets are used where UNDERWOOD_DATA has them.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

PUBLIC = {"covertype": "Cover_Type", "adult": "income", "wearable": "class", "sensorless": "class", "usps": "digit"}
PUBLIC |= {"casp": "RMSD", "skin": "class"}
READERS = {"48 MiB": 48 * 2**20, "192 MiB": 192 * 2**20, "pandas": 0}
COLUMN_BYTES = 2 * 2**10


def generate_timestamps(random: np.random.Generator, row_count: int, form: str) -> dict[str, Any]:
    import pandas as pd

    seconds = random.integers(1_500_000_000, 1_700_000_000, row_count)
    return {"when": pd.to_datetime(seconds, unit="s").strftime(form), "x": random.normal(size=row_count).round(3)}


def generate_numbered(values: Any) -> dict[str, Any]:
    return {f"x{index}": column for index, column in enumerate(values)}


def generate_words(random: np.random.Generator, count: int, shape: int | tuple[int, int]) -> Any:
    tokens = ["".join(random.choice([*"abcdefghijklmnopqrstuvwxyz"], random.integers(5, 13))) for _ in range(count)]
    return random.choice(tokens, shape)


def generate_answers(random: np.random.Generator, row_count: int) -> dict[str, Any]:
    """Text, counts and amounts, with a tenth of the cells missing."""
    texts = [generate_words(random, count, row_count).astype(object) for count in (2, 5, 30, 400)]
    amounts = [random.lognormal(4, 2, row_count).round(indices) for indices in (0, 1, 2, 2, 3, 6)]
    return generate_numbered(np.where(random.random(row_count) < 0.1, np.nan, column) for column in texts + amounts)


GENERATED: dict[str, Callable[[np.random.Generator], dict[str, Any]]] = {
    "floats": lambda random: generate_numbered(random.normal(size=(50, 100_000))),
    "rounded": lambda random: generate_numbered(random.normal(size=(50, 200_000)).round(4)),
    "iso-dates": lambda random: generate_timestamps(random, 500_000, "%Y-%m-%d %H:%M:%S"),
    "us-dates": lambda random: generate_timestamps(random, 500_000, "%m/%d/%Y %H:%M"),
    "wide-bits": lambda random: generate_numbered(random.integers(0, 2, (5000, 1500))),
    "wide-floats": lambda random: generate_numbered(random.normal(size=(10_000, 500)).round(4)),
    "wide-text": lambda random: generate_numbered(generate_words(random, 8, (3000, 1500))),
    "quoted": lambda random: generate_answers(random, 300_000),
    "exponents": lambda random: generate_numbered(random.lognormal(0, 5, (20, 100_000))),
    "sparse": lambda random: generate_numbered(
        random.random((100, 50_000)).round(6) * (random.random((100, 50_000)) < 0.3)
    ),
}
STYLES: dict[str, Any] = {
    "quoted": {"quoting": csv.QUOTE_NONNUMERIC, "lineterminator": "\r\n"},
    "exponents": {"float_format": "%.18e"},
}


def find_or_write(name: str, directory: Path) -> Path:
    if name in PUBLIC:
        return Path(os.environ.get("UNDERWOOD_DATA", directory), f"{name}.csv.gz")
    if not (path := directory / f"{name}.{'svm' if name == 'sparse' else 'csv'}").exists():
        import pandas as pd

        random = np.random.default_rng(0)
        table = pd.DataFrame(GENERATED[name](random))
        labels = pd.Series(random.integers(0, 2, len(table)), name="label")
        if path.suffix == ".svm":
            from sklearn.datasets import dump_svmlight_file

            dump_svmlight_file(table, labels, str(path), zero_based=False)
        else:
            table.join(labels).to_csv(path, index=False, **STYLES.get(name, {}))
    return path


def read_status_bytes(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def read_file(path: Path, target: str, memory_bytes: int) -> int:
    """Return the number of rows. No memory stands for pandas."""
    if not memory_bytes and path.suffix == ".svm":
        from sklearn.datasets import load_svmlight_file

        return len(load_svmlight_file(path)[1])
    if not memory_bytes:
        import pandas as pd

        return len(pd.read_csv(path, parse_dates=["when"] if "dates" in path.name else None))
    from harness.datasets import open_table

    with open_table(path, target, memory_bytes=memory_bytes) as table:
        return sum(len(labels) for _, labels in table.blocks())


def read_once(path: Path, target: str, memory_bytes: int) -> dict[str, float]:
    if memory_bytes:
        from harness.datasets import load_kernels

        load_kernels()
    with tempfile.TemporaryDirectory() as directory:  # Either reader imports some modules only when it first runs.
        tiny = Path(directory, "tiny.svm" if path.suffix == ".svm" else "dates.csv")
        tiny.write_text(
            "0 1:1\n1 1:2\n" if path.suffix == ".svm" else "when,x,label\n2024-02-01,1.5,a\n2024-02-02,2,b\n"
        )
        read_file(tiny, "label", memory_bytes)
    before_bytes, started_s = read_status_bytes("VmRSS"), time.perf_counter()
    row_count = read_file(path, target, memory_bytes)
    return {
        "time_s": time.perf_counter() - started_s,
        "bytes": read_status_bytes("VmHWM") - before_bytes,
        "rows": row_count,
    }


def measure_reader(name: str, path: Path, repeats: int) -> str:
    # A wide table needs memory for each column, on top of the reader's minimum.
    extra_bytes = path.open("rb").readline().count(b",") * COLUMN_BYTES if "wide" in name else 0
    runs: dict[str, list[dict[str, float]]] = {reader: [] for reader in READERS}
    for _ in range(repeats):
        for reader, memory_bytes in READERS.items():
            once = [str(path), PUBLIC.get(name, "label"), str(memory_bytes and memory_bytes + extra_bytes)]
            runs[reader].append(json.loads(subprocess.check_output([sys.executable, __file__, "--once", *once])))
    assert len({run["rows"] for each in runs.values() for run in each}) == 1
    best = {reader: min(each, key=lambda run: run["time_s"]) for reader, each in runs.items()}
    cells = [
        f"{run['time_s']:.3f} s ({best['pandas']['time_s'] / run['time_s']:.2f}×), {run['bytes'] / 2**20:.0f} MiB"
        for run in best.values()
    ]
    return f"| {name}, {path.stat().st_size / 1e6:.1f} MB | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", nargs="+", choices=[*PUBLIC, *GENERATED], default=[*PUBLIC, *GENERATED])
    parser.add_argument("--repeats", type=int, default=3, help="0 only writes the files")
    parser.add_argument("--keep", type=Path, help="a directory in which generated files are kept")
    parser.add_argument("--once", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        print(json.dumps(read_once(Path(options.once[0]), options.once[1], int(options.once[2]))))
        return
    print(f"| File | {' | '.join(READERS)} |\n{'|---' * (1 + len(READERS))}|")
    with tempfile.TemporaryDirectory() as directory:
        for name in options.files:
            if (path := find_or_write(name, options.keep or Path(directory))).exists() and options.repeats:
                print(measure_reader(name, path, options.repeats), flush=True)


if __name__ == "__main__":
    main()
