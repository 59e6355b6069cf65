"""`underwood check-builder`: test the rules that make a builder's results comparable with the built-in builders'.

Each check trains small forests, and returns a message or raises `CheckError`. Checks run in a child process, so a
crash is reported as a failed check. They detect mistakes, not deliberate evasion.
"""

import itertools
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from algorithms import Builder, Forest, ForestSpec, find_builder, grow_forest, load_forest, write_table
from algorithms.tables.encoding import Layout
from harness.datasets import generate
from harness.errors import InputError
from harness.processes import ChildExitError, ChildProcess, ParentConnection
from harness.results.row import create_failure_row
from sim import File, HostStorage, MachineSpec, SimulatedStorage, Storage
from sim.system.scratch import find_disk_directory, open_scratch_directory

_REFERENCE_BUILDER = "on-demand"
_IN_MEMORY_N_OVER_M = 1 / 8
_MAX_SCORE_LOSS, _MAX_UNCHARGED_RATIO, _MAX_UNBUDGETED_FRACTION = 0.2, 3.0, 0.1


class CheckError(Exception):
    """The builder failed a check."""


class CheckResult(NamedTuple):
    check: str
    passed: bool
    seen: str


class TableFixture:
    """A generated table, and a test set from the same distribution."""

    def __init__(
        self, directory: Path, row_count: int, class_count: int, layout: Layout = "rows", tree_count: int = 3
    ) -> None:
        self.name = f"{'classification' if class_count else 'regression'} on {layout}"
        self.directory, self.spec = Path(tempfile.mkdtemp(dir=directory)), ForestSpec(trees=tree_count, seed=1)
        data = generate(
            row_count + 1000, 23, class_count, seed=row_count, noise=0.05, missing=0.03 * (layout == "columns")
        )
        self.encoding = write_table(
            self.directory / "table", data.features[:row_count], data.target[:row_count], class_count, layout
        )
        self.test_set = data.features[row_count:], data.target[row_count:]

    def compute_memory_bytes(self, n_over_m: float) -> int:
        """Return the memory size M at which the table's N/M is `n_over_m`."""
        return int(self.encoding.shape.nominal_bytes / n_over_m)

    def create_simulated_storage(self, n_over_m: float) -> SimulatedStorage:
        return SimulatedStorage(MachineSpec(self.compute_memory_bytes(n_over_m)))

    def create_host_storage(self, n_over_m: float) -> HostStorage:
        return HostStorage(self.directory, self.compute_memory_bytes(n_over_m), readahead_bytes=0)

    def train_forest(self, storage: Storage, builder: str, options: dict[str, Any] | None = None) -> Forest:
        """Grow the fixture's forest with `builder` on `storage`, and return it."""
        for path in self.directory.glob("tree-*"):
            path.unlink()
        table, shape = self.directory / "table", self.encoding.shape
        grow_forest(storage, table, shape, self.spec, builder, self.directory, options, checked=True)
        return load_forest(self.directory, self.spec.trees, self.encoding)


class _MaskingStorage(SimulatedStorage):
    """The table's array contains its data only during a kernel call or a read, and zeros at any other time."""

    def open(self, name: str, path: Path, dtype: DTypeLike) -> File:
        self._data = np.fromfile(path, dtype)
        self._visible_data = np.zeros_like(self._data)
        file = self.wrap_array(name, self._visible_data)
        read = file.read

        def read_unmasked(start: int, out: NDArray[Any]) -> None:
            read(start, out)
            out[:] = self._data[start : start + len(out)]

        file.read = read_unmasked  # type: ignore[method-assign]
        return file

    def run(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        self._visible_data[:] = self._data
        try:
            return super().run(kernel, *arguments)
        finally:
            self._visible_data[:] = 0


@dataclass
class BuilderChecks:
    name: str
    options: dict[str, Any]
    directory: Path

    def __post_init__(self) -> None:
        self.builder: Builder = find_builder(self.name)
        self.fixtures = [TableFixture(self.directory, 6000, 3), TableFixture(self.directory, 6000, 0, "columns")]

    def train_forest(self, fixture: TableFixture, storage: Storage) -> Forest:
        return fixture.train_forest(storage, self.name, self.options)

    def check_forest(self) -> str:
        """An exact builder grows the reference forest. An approximate one is deterministic and nearly as accurate."""
        score_losses: list[float] = []
        for fixture, n_over_m in itertools.product(self.fixtures, (_IN_MEMORY_N_OVER_M, 4)):
            description = f"{fixture.name} at N/M = {n_over_m:g}"
            reference_forest = fixture.train_forest(fixture.create_simulated_storage(n_over_m), _REFERENCE_BUILDER)
            expected_hash, reference_score = reference_forest.compute_hash(), reference_forest.score(*fixture.test_set)
            forest = self.train_forest(fixture, fixture.create_simulated_storage(n_over_m))
            actual_hash, score_losses = (
                forest.compute_hash(),
                [*score_losses, reference_score - forest.score(*fixture.test_set)],
            )
            if not self.builder.is_approximate and actual_hash != expected_hash:
                raise CheckError(
                    f"another forest than ours for {description}; if that is meant, set APPROXIMATE = True"
                )
            if (
                self.builder.is_approximate
                and self.train_forest(fixture, fixture.create_simulated_storage(n_over_m)).compute_hash() != actual_hash
            ):
                raise CheckError(f"two runs of {description} grew different forests; seed any random choice")
        if max(score_losses) > _MAX_SCORE_LOSS:
            raise CheckError(f"its test score is {max(score_losses):.3f} below the exact forest's")
        return (
            f"approximate; its score is at most {max(*score_losses, 0):.3f} lower"
            if self.builder.is_approximate
            else "exact"
        )

    def check_budget(self) -> str:
        """The builder finishes at N/M = 8, and closes its buffers."""
        for fixture in self.fixtures:
            self.train_forest(fixture, storage := fixture.create_simulated_storage(8))
            if storage.pinned_bytes:
                raise CheckError(f"buffers of {storage.pinned_bytes:,} bytes were never closed")
        return f"finishes in {storage.memory_bytes:,} bytes, at N/M = 8"

    def check_backends(self) -> str:
        """The builder grows the same forest on the simulator and on the host."""
        for fixture in self.fixtures:
            if (
                self.train_forest(fixture, fixture.create_simulated_storage(2)).compute_hash()
                != self.train_forest(fixture, fixture.create_host_storage(2)).compute_hash()
            ):
                raise CheckError(f"the simulator and the host grew different forests for {fixture.name}")
        return "the same forest on the simulator and on the host"

    def check_hidden_copy(self) -> str:
        """The builder allocates nothing large outside the budget, and reads the table only through the storage."""
        fixture = TableFixture(self.directory, 60_000, 3, tree_count=2)
        fixture.spec = replace(fixture.spec, max_depth=6)
        tracemalloc.start()  # It sees numpy's arrays, and neither the host's buffers nor its files.
        self.train_forest(self.fixtures[0], self.fixtures[0].create_host_storage(8))
        tracemalloc.reset_peak()
        before_bytes = tracemalloc.get_traced_memory()[0]
        self.train_forest(fixture, fixture.create_host_storage(8))
        unbudgeted_bytes = tracemalloc.get_traced_memory()[1] - before_bytes
        tracemalloc.stop()
        if (unbudgeted_fraction := unbudgeted_bytes / fixture.compute_memory_bytes(1)) > _MAX_UNBUDGETED_FRACTION:
            raise CheckError(
                f"it allocated {unbudgeted_fraction:.0%} of N outside the budget; "
                "take large arrays from storage.buffer or scratch"
            )
        fixture = self.fixtures[0]
        unmasked_storage, masking_storage = (
            fixture.create_simulated_storage(2),
            _MaskingStorage(MachineSpec(fixture.compute_memory_bytes(2))),
        )
        if (self.train_forest(fixture, unmasked_storage).compute_hash(), unmasked_storage.time_s) != (
            self.train_forest(fixture, masking_storage).compute_hash(),
            masking_storage.time_s,
        ):
            raise CheckError(
                "it reads the table's array from Python, which charges no page access; use a kernel or file.read"
            )
        if unmasked_storage.total("bytes_read") < fixture.compute_memory_bytes(2):
            raise CheckError("it read less than half of the table; access cells with load or cell_at")
        return f"{unbudgeted_fraction:.1%} of N outside the budget, and no read past the storage"

    def check_charged_work(self) -> str:
        """The builder's real CPU time per simulated second is close to the reference builder's."""
        fixture = TableFixture(self.directory, 30_000, 3, tree_count=2)

        def measure_charge_ratio(builder: str, options: dict[str, Any]) -> float:
            fixture.train_forest(storage := fixture.create_simulated_storage(_IN_MEMORY_N_OVER_M), builder, options)
            train = partial(fixture.train_forest, builder=builder, options=options)
            real_s = min(
                timeit.repeat(
                    lambda: train(fixture.create_host_storage(_IN_MEMORY_N_OVER_M)),
                    timer=time.process_time,
                    number=1,
                    repeat=3,
                )
            )
            return real_s / (storage.time_s - storage.io_time_s)

        ratio = measure_charge_ratio(self.name, self.options) / measure_charge_ratio(_REFERENCE_BUILDER, {})
        message = f"for the work charged, it takes {ratio:.1f} times the real time that {_REFERENCE_BUILDER} does"
        if ratio > _MAX_UNCHARGED_RATIO:
            raise CheckError(f"{message}; call sim.charge for the rest")
        return message


CHECKS = {
    "forest": BuilderChecks.check_forest,
    "budget": BuilderChecks.check_budget,
    "back ends": BuilderChecks.check_backends,
    "hidden copy": BuilderChecks.check_hidden_copy,
    "charged work": BuilderChecks.check_charged_work,
}


def check_builder(name: str, options: dict[str, Any]) -> Iterator[CheckResult]:
    """Yield the result of each of CHECKS. After a crash, a new child process runs the remaining checks."""
    find_builder(name).check_options(options)
    pending = list(CHECKS)
    with open_scratch_directory(find_disk_directory(), InputError) as directory:
        while pending:
            with ChildProcess(__name__) as child:
                child.send_request((name, options, directory, pending), is_last=True)
                try:
                    while pending:
                        passed, message = child.receive_response()
                        yield CheckResult(pending.pop(0), passed, message)
                except ChildExitError as error:
                    yield CheckResult(pending.pop(0), False, f"its process ended with {error}")


def _serve_checks() -> None:
    parent = ParentConnection()
    name, options, directory, check_names = parent.receive_request()
    checks = BuilderChecks(name, options, directory)
    for check_name in check_names:
        try:
            response = True, CHECKS[check_name](checks)
        except Exception as error:
            response = False, str(error) if isinstance(error, CheckError) else create_failure_row(error)["error"]
        parent.send_response(response)


if __name__ == "__main__":
    _serve_checks()
