"""Upper estimates of the anonymous memory that an experiment takes on its host. Mapped files page, and do not count."""

from algorithms.disk_space import compute_table_bytes
from algorithms.tables.dictionaries import RANKING_BYTES_PER_ROW
from algorithms.tables.encoding import Shape
from harness.execution.task import Task
from sim import MachineSpec
from sim.host.memory import get_available_bytes
from sim.machine.state import PAGE
from sim.units import format_size

_WORKER_BYTES = 200 * 2**20
"""The memory of an interpreter that has compiled its kernels."""
_TABLE_COPIES = {"on-demand": 0, "combined": 1, "streaming": 2, "extra-trees": 2, "baseline": 2, "reorganized": 3}
"""The scratch files of each builder or model, in multiples of the table. The simulator holds them in memory."""
_MAX_TABLE_COPIES, _BUFFER_TABLE_COPIES = 5, 2
_ROW_STATE_BYTES = 100
"""For each row: sample lists, sort scratch, and the nodes of a fully grown tree."""


def estimate_sample_bytes(shape: Shape, held_out_row_count: int, source_row_count: int) -> int:
    """Return the bytes of the shuffled row indices, and of the training and held-out rows as float64."""
    return 8 * source_row_count + 8 * (shape.rows + held_out_row_count) * (shape.features + 2)


def estimate_encoding_bytes(shape: Shape, float64_column_count: int) -> int:
    """Return what `write_table` allocates. A column that float32 cannot hold takes a copy, ranks and a dictionary."""
    ranking_bytes = shape.rows * (20 * float64_column_count + RANKING_BYTES_PER_ROW) if float64_column_count else 0
    transposed_bytes = compute_table_bytes(shape) if shape.layout == "columns" else 0
    return (
        compute_table_bytes(shape) + ranking_bytes
    ) * 9 // 8 + transposed_bytes  # BytesIO over-allocates by an eighth.


def estimate_run_bytes(shape: Shape, held_out_bytes: int, method: str, machine: MachineSpec, mode: str) -> int:
    """Return the peak of the process that executes one run. `method` is a forest's builder, or else the model."""
    row_state_bytes = _ROW_STATE_BYTES * shape.rows
    buffer_bytes = min(machine.memory_bytes, _BUFFER_TABLE_COPIES * compute_table_bytes(shape) + row_state_bytes)
    scratch_bytes = 0
    if mode == "simulated":
        copy_count = _TABLE_COPIES.get(method, _MAX_TABLE_COPIES) + (machine.backing == "swap")
        scratch_bytes = copy_count * compute_table_bytes(shape) + row_state_bytes
        # The array of page records doubles as it grows.
        scratch_bytes += 2 * PAGE.itemsize * (compute_table_bytes(shape) + scratch_bytes) // machine.page_bytes
    return _WORKER_BYTES + held_out_bytes + buffer_bytes + scratch_bytes


def estimate_task_bytes(task: Task) -> int:
    """Return the peak memory of the process that runs `task`."""
    table, method = task.table, task.model.builder if task.model.name == "forest" else task.model.name
    run_bytes = estimate_run_bytes(table.shape, table.held_out_path.stat().st_size, method, task.machine, task.mode)
    return run_bytes + 2 * table.encoding.dictionaries.values.nbytes  # Both pickled and unpickled.


def compute_worker_count(tasks: list[Task], max_worker_count: int) -> int:
    """Return how many copies of the largest task fit in available memory, from 1 to `max_worker_count`."""
    return max(1, min(max_worker_count, get_available_bytes() // max(map(estimate_task_bytes, tasks))))


def describe_memory_shortage(action: str, shape: Shape, required_bytes: int) -> str | None:
    """Return an error message if the host, or a cgroup's limit, leaves less than `required_bytes`."""
    if required_bytes <= (available_bytes := get_available_bytes()):
        return None
    return (
        f"{action} {shape.rows:,} rows of {shape.features:,} features takes about {format_size(required_bytes)} of "
        f"memory, and this host has {format_size(available_bytes)} available; use fewer rows, or a larger host"
    )
