"""Replay beside libCacheSim: the same misses, and how much faster.

    UNDERWOOD_DATA=DIRECTORY python benchmarks/replay.py

Both read the same plain oracleGeneral file, libCacheSim's fastest format, on one core. libCacheSim gets the best of
several sizes of hash table, and its set-up is not timed. Its default table is slower, and is shown for comparison.
Each figure is the least CPU time of a few runs. The exit status is 1 if a count differs or a speed falls short.
"""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from peer_process import call_peer

from harness.traces import TraceFile
from sim import MachineSpec
from sim.replay.engine import replay_trace
from sim.replay.records import OBJECT

PAGE_BYTES = 4096
POLICIES = ("lru", "fifo", "clock", "belady")
TARGETS = {"lru": 15, "linux": 8}
LENGTH = 8_000_000


def write_objects(path: Path, ids: NDArray[np.uint64]) -> None:
    objects = np.zeros(len(ids), OBJECT)
    objects["id"], objects["size"], objects["next"] = ids, PAGE_BYTES, -1
    order = np.argsort(ids, kind="stable")
    is_repeated = ids[order[1:]] == ids[order[:-1]]
    objects["next"][order[:-1][is_repeated]] = order[1:][is_repeated] + 1
    objects.tofile(path)


def read_real_pages(path: Path) -> NDArray[np.uint64]:
    """The pages that the CloudPhysics trace refers to, worked out without our reader."""
    rows = np.loadtxt(path, np.int64, delimiter=",", skiprows=1, usecols=(3, 4)).tolist()
    spans = (range(lbn * 512 // PAGE_BYTES, (lbn * 512 + size - 1) // PAGE_BYTES + 1) for size, lbn in rows)
    return np.array([page for span in spans for page in span], np.uint64)


def generate_traces() -> Iterator[tuple[str, NDArray[np.uint64], int]]:
    """A name, scattered 64-bit ids, and the cache's size in MiB."""
    random = np.random.default_rng(0)
    for exponent, count, mib in (1.2, 10**5, 128), (1.0, 10**6, 512), (0.7, 10**6, 128), (0.0, 4 * 10**6, 1024):
        shares = np.cumsum(np.arange(1, count + 1) ** -exponent)
        ranks = np.searchsorted(shares, np.sort(random.random(LENGTH)) * shares[-1])
        name = f"Zipf {exponent}" if exponent else "Uniform"
        yield (
            f"{name}, {count:,} pages",
            random.integers(2**63, size=count, dtype=np.uint64)[random.permutation(ranks)],
            mib,
        )


def replay_in_underwood(path: Path, policy: str, mib: int) -> tuple[float, int]:
    """CPU seconds from opening the file on, and misses."""
    started_s = []

    def draw_ids() -> Iterator[NDArray[np.void]]:
        started_s.append(time.process_time())
        return TraceFile(path).iter_batches()

    misses = replay_trace(draw_ids, MachineSpec(mib << 20, policy=policy)).misses
    return time.process_time() - started_s[0], misses


def replay_in_libcachesim(path: Path, policy: str, mib: int, spare_bits: int | None = 1) -> tuple[float, int]:
    time_s, miss_ratio = call_peer(
        "with_libcachesim.replay_trace", str(path), policy, (mib << 20) // PAGE_BYTES, spare_bits
    )
    return time_s, round(miss_ratio * (path.stat().st_size // OBJECT.itemsize))


def compare_misses(real: Path, path: Path) -> bool:
    print("| Policy | Memory | Underwood's misses | libCacheSim's |\n|---|---|---|---|")
    equal = True
    for policy in POLICIES:
        for mib in (1, 16, 128, 512):
            our_misses, peer_misses = (
                replay_in_underwood(real, policy, mib)[1],
                replay_in_libcachesim(path, policy, mib)[1],
            )
            print(f"| {policy} | {mib} MiB | {our_misses:,} | {peer_misses:,} |")
            equal &= our_misses == peer_misses
    print()
    return equal


def compare_speed(name: str, path: Path, mib: int) -> bool:
    count = path.stat().st_size // OBJECT.itemsize
    default = min(replay_in_libcachesim(path, "lru", mib, None) for _ in range(2))
    peer_s, misses = min(default, *(replay_in_libcachesim(path, "lru", mib, spare_bits) for spare_bits in (0, 1, 2, 4)))
    best = {policy: min(replay_in_underwood(path, policy, mib) for _ in range(3)) for policy in TARGETS}
    cells = [name, f"{count:,}", f"{mib} MiB", f"{misses / count:.1%}"]
    cells.append(f"{count / peer_s / 1e6:.1f} ({count / default[0] / 1e6:.1f})")
    for time_s, _ in best.values():
        cells += [f"{count / time_s / 1e6:.0f}", f"{peer_s / time_s:.1f}× ({default[0] / time_s:.1f}×)"]
    print(f"| {' | '.join(cells)} |", flush=True)
    if best["lru"][1] != misses:
        print(f"{name}: {best['lru'][1]:,} misses against libCacheSim's {misses:,}", file=sys.stderr)
    return best["lru"][1] == misses and all(peer_s / best[policy][0] >= TARGETS[policy] for policy in TARGETS)


def main() -> int:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    real, passed = Path(os.environ.get("UNDERWOOD_DATA", ""), "raw", "cloudPhysicsIO.csv.gz"), []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trace.oracleGeneral")
        if real.exists():
            write_objects(path, read_real_pages(real))
            passed.append(compare_misses(real, path))
        else:
            print("Skipping the real trace: UNDERWOOD_DATA has no raw/cloudPhysicsIO.csv.gz.", file=sys.stderr)
        print("Speeds are in millions of requests a second. In brackets: with libCacheSim's default hash table.\n")
        print("| Trace | Requests | Memory | LRU's miss ratio | libCacheSim's LRU | `lru` | Ratio | `linux` | Ratio |")
        print("|---" * 9 + "|")
        if real.exists():
            passed.append(compare_speed("cloudPhysicsIO", path, 128))
        for name, ids, mib in generate_traces():
            write_objects(path, ids)
            passed.append(compare_speed(name, path, mib))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
