"""Each trainer's estimate of its scratch files, against their measured size."""

from types import SimpleNamespace

import numpy as np
import pytest

from algorithms import GradientBoostingRegressor, Shape, disk_space, write_table
from algorithms.training import create_spec, create_trainer, train_ensemble
from sim import HostError, HostStorage
from sim.system import scratch


class PeakTrackingStorage(HostStorage):
    peak_bytes = 0

    def create(self, name, dtype, length):
        file = super().create(name, dtype, length)
        PeakTrackingStorage.peak_bytes = max(
            PeakTrackingStorage.peak_bytes, sum(path.stat().st_size for path in self.directory.iterdir())
        )
        return file


@pytest.mark.parametrize(
    ("model_type", "parameters", "memory_bytes", "thread_count"),
    [
        ("mondrian", {"lifetime": 1.0}, 2**20, 1),
        ("mondrian", {"lifetime": 1.0}, 2**27, 2),
        ("boosting", {"max_depth": 2}, 2**19, 1),
        ("boosting", {"max_depth": 2}, 2**27, 1),
        *(("boosting", {"max_depth": 2, "tree_method": "exact"}, 2**bits, 1) for bits in (19, 22, 27)),
    ],
)
def test_the_scratch_estimate_is_near_the_peak_size_of_the_files(
    model_type, parameters, memory_bytes, thread_count, tmp_path
):
    features, spec = np.random.default_rng(0).random((40_000, 8)), create_spec(model_type, 2, 0, **parameters)
    encoding = write_table(tmp_path / "table", features, features[:, 0], 0)
    (tmp_path / "scratch").mkdir()
    storage = PeakTrackingStorage(tmp_path / "scratch", memory_bytes, threads=thread_count)
    PeakTrackingStorage.peak_bytes = 0
    sink = SimpleNamespace(resumed_tree_count=0, add_tree=lambda *_: None, set_combination=lambda _: None)
    train_ensemble(tmp_path / "table", encoding, spec, storage, sink)
    estimate = create_trainer(spec).compute_scratch_bytes(encoding.shape, memory_bytes, thread_count)
    assert 0.95 * PeakTrackingStorage.peak_bytes <= estimate <= 1.2 * PeakTrackingStorage.peak_bytes


def patch_free_disk_bytes(monkeypatch, free_bytes):
    for module in (disk_space, scratch):
        monkeypatch.setattr(module, "get_free_disk_bytes", lambda directory: free_bytes)


def test_the_thread_count_is_limited_by_free_disk_space_and_is_at_least_one(monkeypatch, tmp_path):
    def limit_threads(free_bytes):
        patch_free_disk_bytes(monkeypatch, free_bytes)
        return disk_space.limit_threads_by_disk_space(tmp_path, Shape(10, 1, 0), lambda count: 50 + 100 * count, 4)

    assert [limit_threads(free_bytes) for free_bytes in (150, 349, 350, 10**6)] == [1, 2, 3, 4]
    with pytest.raises(HostError, match="growing a tree on 10 rows needs 150"):
        limit_threads(149)


def test_an_estimator_is_refused_before_it_sorts_columns_that_do_not_fit(monkeypatch):
    features = np.random.default_rng(0).random((20_000, 8), np.float32)
    patch_free_disk_bytes(monkeypatch, 2**21)
    with pytest.raises(HostError, match="growing a tree on 20,000 rows needs"):
        GradientBoostingRegressor(1, tree_method="exact", memory="1MiB").fit(features, features[:, 0])
