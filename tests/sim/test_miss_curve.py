from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sim import MachineSpec, simulate
from sim.machine.events import DELETED, LOADED, USED
from sim.observers.miss_curve import MissCurve

PAGE_BYTES = 4096


def observe_steps(steps, pages):
    """A step is a page to use, or a range of pages to delete."""
    curve = MissCurve()
    events = [(DELETED, *step, 0) if isinstance(step, tuple) else (USED, step * PAGE_BYTES, 4, 0) for step in steps]
    for growth, part in enumerate(np.array_split(np.array([(LOADED, 1, 0, 0), *events]), 3), 1):
        curve.observe(part, SimpleNamespace(cache={"page_shift": 12}, pages=range(pages * growth)))
    return curve


def count_lru_misses(steps, capacity):
    cached, misses = OrderedDict(), 0
    for step in steps:
        if isinstance(step, tuple):
            for page in range(*step):
                cached.pop(page, None)
            continue
        misses += cached.pop(step, True)
        cached[step] = False
        if len(cached) > capacity:
            cached.popitem(last=False)
    return misses


def get_miss_counts(curve, sizes):
    return [round(curve.compute_miss_ratio(size * PAGE_BYTES) * curve.reference_count) for size in sizes]


def test_a_loop_hits_only_once_it_fits():
    assert observe_steps([0, 1, 2] * 4, 3).compute_miss_counts().tolist() == [12, 12, 12, 3]


@given(st.lists(st.integers(0, 9) | st.integers(0, 7).map(lambda page: (page, page + 2)), max_size=300))
def test_the_curve_is_lru_at_every_size_even_with_deletions(steps):
    assert get_miss_counts(observe_steps(steps, 10), range(12)) == [count_lru_misses(steps, size) for size in range(12)]


@pytest.mark.parametrize("deleting", [0, 0.01])
def test_the_curve_stays_exact_when_its_timestamps_are_compacted(deleting):
    random, sizes = np.random.default_rng(0), (1, 7, 40, 150, 290, 400)
    pages = (280 * random.random(60_000) ** 2).astype(int).tolist()
    steps = [(page, page + 20) if random.random() < deleting else page for page in pages]
    assert get_miss_counts(observe_steps(steps, 300), sizes) == [count_lru_misses(steps, size) for size in sizes]


def test_one_run_under_any_policy_predicts_the_simulators_lru():
    def run_workload(storage):
        random, out = np.random.default_rng(0), np.zeros(1, np.uint8)
        table = storage.wrap_array("table", np.zeros(100 * PAGE_BYTES, np.uint8))
        for _ in range(5):
            with storage.wrap_array("part", np.zeros(30 * PAGE_BYTES, np.uint8)) as part:
                for page in random.integers(100, size=200).tolist():
                    table.read(page * PAGE_BYTES, out)
                    part.read(page % 30 * PAGE_BYTES, out)

    curve, sizes = MissCurve(), (16, 50, 120)
    simulate(MachineSpec(32 * PAGE_BYTES), run_workload, [curve])
    specs = [MachineSpec(size * PAGE_BYTES, policy="lru", kernel_bytes_per_page=0) for size in sizes]
    assert get_miss_counts(curve, sizes) == [simulate(spec, run_workload).total("misses") for spec in specs]
