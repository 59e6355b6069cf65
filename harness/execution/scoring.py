"""A run that times predictions, with the model paged from storage."""

import pickle
from pathlib import Path

import numpy as np

from algorithms.models.forest import Forest
from algorithms.scoring.paged import score_paged, score_stored_forest, store_forest
from algorithms.trees.decision_tree import allocate_tree
from harness.execution.task import ScoringSettings, Task
from harness.results.row import ResultRow
from sim import Storage


def store_model(task: Task, forest: Forest) -> None:
    """Write `forest` in the engine's layout, and the rows to score, to the task's directory."""
    assert task.scoring
    stored = store_forest(forest, task.scoring.engine, task.scoring.layout, task.directory, task.block_bytes)
    with np.load(task.table.held_out_path) as held_out:
        features = held_out["features"][: task.scoring.row_count]
    (task.directory / "stored").write_bytes(pickle.dumps((stored, features)))


def score_model(task: Task, storage: Storage) -> ResultRow:
    """Score the rows that `store_model` wrote, and return the latency columns."""
    assert task.scoring
    stored, features = pickle.loads((task.directory / "stored").read_bytes())
    _, cold_s, warm_s = score_stored_forest(storage, stored, features, task.scoring.request_row_count)
    return {"cold_latency_s": cold_s, "warm_latency_s": warm_s, "model_bytes": stored.size_bytes}


def load_scoring_kernels(settings: ScoringSettings, storage: Storage, scratch_directory: Path) -> None:
    """Load the engine's kernels by scoring one request on a single-leaf tree."""
    leaf = allocate_tree(1, 1)
    leaf.feature[0], leaf.first_vote[1] = -1, 1
    forest, features = Forest(lambda _: leaf, 1, 1, 0), np.zeros((settings.request_row_count, 1))
    score_paged(storage, forest, features, settings.engine, settings.layout, scratch_directory)
