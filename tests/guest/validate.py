"""Validate the simulator in the guest: Debian's kernel, cgroup v2 and swap, with MGLRU off or on.

    python tests/guest/validate.py off|on [KEY=VALUE ...]

The ordinary user runs it with MGLRU off, and root with it on. Emulation distorts times, so only the columns that count
bytes are kept, in results/guest/mglru-STATE.csv.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

HERE = Path(__file__).resolve().parent
OUT = HERE.parents[1] / "out/guest"
# Compiling under emulation is slow, so the guest gets kernels that any x86-64 can run.
PORTABLE = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
COMPILE = """
import sys
from dataclasses import replace
from pathlib import Path
from algorithms import BUILDERS
from algorithms.warm_up import warm_up_training
from harness.commands.calibration import calibrate_host
from sim import HostStorage, MachineSpec, SimulatedStorage
from sim.plugins import compile_policy

SWAPPING = MachineSpec(2**20, prefetch="linux-6-1", backing="swap")
directory = Path(sys.argv[1])
calibrate_host(directory / "host.yaml", rounds=1)
for policy in ("fifo", "mglru"):
    compile_policy(policy)
for builder in BUILDERS:
    warm_up_training("forest", 0, lambda size: HostStorage(directory, size), directory, builder=builder)
    create_storage = lambda size: SimulatedStorage(replace(SWAPPING, memory_bytes=size))
    warm_up_training("forest", 0, create_storage, directory, builder=builder)
"""


def main(state, *overrides):
    account, enabled = {"off": ("user", "n"), "on": ("root", "y")}[state]
    OUT.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=OUT) as directory:
        environment = os.environ | PORTABLE | {"UNDERWOOD_CACHE": str(OUT / "cache")}
        subprocess.run([sys.executable, "-c", COMPILE, directory], env=environment, check=True)
    variables = " ".join(f"{name}={value}" for name, value in PORTABLE.items())
    job = (
        f"cp -r $INPUT/cache $TMPDIR; export {variables} UNDERWOOD_CACHE=$TMPDIR/cache; "
        f"underwood validate tests/guest/validation.yaml {shlex.join(overrides)} --out $RESULTS"
    )
    setup = f"mkswap $SPARE; swapon $SPARE; echo {enabled} > /sys/kernel/mm/lru_gen/enabled"
    results = OUT / f"mglru-{state}"
    options = ["--as", account, "--setup", setup, "--input", OUT / "cache", "--results", results]
    status = subprocess.run([sys.executable, HERE / "guest.py", *options, job]).returncode
    if status:
        return status
    table = pd.read_csv(results / account / "validation.csv")
    table.drop(columns=table.filter(like="time_s").columns).to_csv(
        HERE.parents[1] / f"results/guest/mglru-{state}.csv", index=False
    )
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
