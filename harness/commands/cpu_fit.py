"""`underwood fit-cpu`: fits `cpu.slowdown`, the only fitted parameter of the `paper` machine, to one claim.

The baseline's time is the device's and the kernel's part, plus its CPU work times `cpu.slowdown`. Two runs give both
parts at each end of the motivation curve, and one linear equation then gives the slowdown.
"""

from harness.commands.experiment import compute_runs
from harness.configs.document import read_document
from harness.configs.files import EXPERIMENTS_DIRECTORY
from harness.errors import InputError
from harness.execution.pool import Runner

MIN_N_OVER_M, MAX_N_OVER_M, REPORTED_RATIO = 0.25, 8, 25


def fit_slowdown(overrides: list[str], runner: Runner) -> float:
    """Return the slowdown at which the baseline's time grows by REPORTED_RATIO from MIN_N_OVER_M to MAX_N_OVER_M."""
    fit_overrides = [f"machine.n_over_m=[{MIN_N_OVER_M}, {MAX_N_OVER_M}]", "machine.cpu.slowdown=1"]
    runs = compute_runs(read_document(EXPERIMENTS_DIRECTORY / "motivation.yaml", [*overrides, *fit_overrides]), runner)
    if len(runs) != 2 or (runs["status"] != "ok").any() or (runs["mode"] != "simulated").any():
        raise InputError("the fit needs two simulated runs that finish: sweep nothing, and set no timeout")
    cached_work_s, paging_work_s = runs["work_time_s"]
    cached_other_s, paging_other_s = runs["time_s"] - runs["work_time_s"]
    slowdown = (paging_other_s - REPORTED_RATIO * cached_other_s) / (REPORTED_RATIO * cached_work_s - paging_work_s)
    if slowdown <= 0:
        raise InputError(f"no CPU speed makes the baseline {REPORTED_RATIO} times as slow with these settings")
    return float(slowdown)
