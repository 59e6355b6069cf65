"""A tree's list of samples. A sample is one int64 word: a row's position in the table, and its weight.

Every node owns one range of the list, and a split partitions that range between its children.
"""

from algorithms.growing.hashing import Bootstrap, compute_bootstrap_weight, draw_random
from algorithms.tables.encoding import MISSING
from algorithms.tables.table import Cells, cell_at
from sim import LOOKUP, STEP, Array, Machine, charge, helper, inline, kernel, load, store
from sim.access import prefetch_element
from sim.jit import Record

PREFETCH_DISTANCE = 6


@inline
def sample_of(row: int, weight: int) -> int:
    """Pack `row` and `weight` into a sample."""
    return (row << 32) | weight


@inline
def row_of(sample: int) -> int:
    """Return the row position of `sample`."""
    return sample >> 32


@inline
def weight_of(sample: int) -> int:
    """Return the weight of `sample`."""
    return sample & 0xFFFFFFFF


@inline
def prefetch_cell(machine: Machine | None, cells: Cells, samples: Array, index: int, column: int) -> None:
    """Prefetch the cell in `column` for the sample at `index`, which may be out of bounds."""
    if machine is not None and 0 <= index < len(samples.data):
        row = row_of(samples.data[index])
        prefetch_element(machine, cells.array, cells.offset + row * cells.row_stride + column * cells.column_stride)


@kernel
def count_draws(machine: Machine | None, bootstrap: Bootstrap, row_count: int) -> int:
    """Return the size of the bootstrap, duplicates included."""
    total = 0
    for row in range(row_count):
        total += compute_bootstrap_weight(bootstrap, row)
    charge(machine, STEP, 20 * row_count)
    return total


@kernel
def draw_bootstrap(
    machine: Machine | None,
    samples: Array,
    original_row_ids: Array,
    row_count: int,
    bootstrap: Bootstrap,
    shuffle: bool,
) -> int:
    """Fill `samples`, and return their count.

    With `shuffle` there is one sample per draw, in random order. Otherwise there is one per drawn row, in table order.
    """
    count = 0
    for row in range(row_count):
        row_id = load(machine, original_row_ids, row) if len(original_row_ids.data) else row
        draw_count = compute_bootstrap_weight(bootstrap, row_id)
        if shuffle:
            for _ in range(draw_count):
                swap_index = draw_random(bootstrap.key + 1, count) % (count + 1)
                store(machine, samples, count, load(machine, samples, swap_index))
                store(machine, samples, swap_index, sample_of(row, 1))
                count += 1
        elif draw_count:
            store(machine, samples, count, sample_of(row, draw_count))
            count += 1
    charge(machine, STEP, 20 * row_count)
    charge(machine, LOOKUP, 2 * count if shuffle else 0)
    return count


@inline
def is_routed_left(split: Record, cell: int) -> bool:
    """Return whether `split` sends `cell` to the left child."""
    return bool(split["missing_left"] != 0 if cell == MISSING else cell <= split["low"])


@helper
def partition_by_swaps(
    machine: Machine | None, values: Cells, split: Record, samples: Array, start: int, stop: int
) -> int:
    """Swap each sample that goes right with the last one not yet seen. Return where the right child starts."""
    charge(machine, LOOKUP, stop - start)
    charge(machine, STEP, 12 * (stop - start))
    while start < stop:
        sample = load(machine, samples, start)
        prefetch_cell(machine, values, samples, start + PREFETCH_DISTANCE, split["feature"])
        prefetch_cell(machine, values, samples, stop - PREFETCH_DISTANCE, split["feature"])
        if is_routed_left(split, cell_at(machine, values, row_of(sample), split["feature"])):
            start += 1
        else:
            stop -= 1
            store(machine, samples, start, load(machine, samples, stop))
            store(machine, samples, stop, sample)
    return start


@kernel
def partition_stably(
    machine: Machine | None, column: Cells, split: Record, samples: Array, start: int, stop: int, scratch: Array
) -> int:
    """Partition on one column, keeping the order on both sides. Return where the right child starts."""
    middle, right_count = start, 0
    for index in range(start, stop):
        sample = load(machine, samples, index)
        if is_routed_left(split, cell_at(machine, column, row_of(sample), 0)):
            store(machine, samples, middle, sample)
            middle += 1
        else:
            store(machine, scratch, right_count, sample)
            right_count += 1
    for index in range(right_count):
        store(machine, samples, middle + index, load(machine, scratch, index))
    charge(machine, LOOKUP, stop - start)
    charge(machine, STEP, 8 * (stop - start) + right_count)
    return middle
