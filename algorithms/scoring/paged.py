"""Prediction on either back end, with the model paged from storage."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from algorithms.scoring.engines import ENGINES, find_engine
from algorithms.scoring.tree_groups import TreeGroup, encode_groups
from algorithms.scoring.walker import LAYOUTS, WORKSPACE_WORDS
from algorithms.tables.encoding import Floats
from algorithms.trees.decision_tree import DecisionTree
from sim import Array, HostStorage, Storage
from sim.host.disk import make_cold

__all__ = ["ENGINES", "LAYOUTS", "ScoringResult", "StoredForest", "score_paged", "score_stored_forest", "store_forest"]

_RANKS_BYTES = 2**22


class ScorableForest(Protocol):
    """The members of `algorithms.Forest` that this module uses. That class is in a higher layer."""

    @property
    def tree(self) -> Callable[[int], DecisionTree]: ...
    @property
    def trees(self) -> int: ...
    @property
    def features(self) -> int: ...
    @property
    def has_node_statistics(self) -> bool: ...
    def __iter__(self) -> Iterator[DecisionTree]: ...
    def validate_features(self, features: NDArray[Any]) -> NDArray[Any]: ...
    def allocate_sums(self, row_count: int) -> NDArray[Any]: ...
    def compute_outputs(self, sums: NDArray[Any]) -> Floats: ...
    def copy_without_trees(self) -> Self: ...


class ScoringResult(NamedTuple):
    outputs: Floats
    cold_latency_s: float
    """The latency of the first request, when none of the model is in memory."""
    warm_latency_s: float
    """The mean latency of a request in the second pass."""


class StoredForest(NamedTuple):
    forest: ScorableForest
    """The forest's metadata, without its trees."""
    groups: list[tuple[Path, TreeGroup]]
    """Each group's file of words, and the group without its words."""

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path, _ in self.groups)


def score_paged(
    storage: Storage,
    forest: ScorableForest,
    features: NDArray[Any],
    engine: str,
    layout: str,
    folder: Path,
    request_rows: int | None = None,
) -> ScoringResult:
    """Encode `forest` to temporary files in `folder`, which is not timed, and score `features` from them."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        stored = store_forest(forest, engine, layout, Path(name), storage.block_bytes)
        return score_stored_forest(storage, stored, features, request_rows)


def store_forest(
    forest: ScorableForest, engine: str, layout: str, directory: Path, page_bytes: int = 4096
) -> StoredForest:
    """Encode `forest` for `engine`, and write one file per tree group to `directory`."""
    if layout not in LAYOUTS:
        raise ValueError(f"the layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
    if forest.has_node_statistics:
        raise ValueError("a Mondrian forest predicts from every node of a path, which the engines cannot do")
    selected_engine, groups = find_engine(engine), list[tuple[Path, TreeGroup]]()
    for group in encode_groups(
        forest.tree, range(forest.trees), forest.features, selected_engine, layout=layout, page_bytes=page_bytes
    ):
        if not isinstance(group, TreeGroup):
            raise ValueError(selected_engine.refusal(forest))
        group.words.data.tofile(path := directory / f"group-{len(groups)}")
        groups.append((path, group._replace(words=Array(np.empty(0, np.int64)))))
    return StoredForest(forest.copy_without_trees(), groups)


def score_stored_forest(
    storage: Storage, stored: StoredForest, features: NDArray[Any], request_rows: int | None = None
) -> ScoringResult:
    """Score `features` twice, in requests of `request_rows` rows, or in one request if that is None.

    The budget covers the ranks, the workspace and the model's pages, but not `features` or the outputs.
    """
    forest = stored.forest
    features = forest.validate_features(features)
    rows_per_request = len(features) if request_rows is None else request_rows
    if min(rows_per_request, len(features)) < 1:
        raise ValueError(
            f"a request needs at least one row, but request_rows={request_rows}, with {len(features)} rows given"
        )
    if storage.machine is None:
        _run_timed_passes(HostStorage(None, 2**30), stored, features[:1], 1)  # This loads the kernels.
        for path, _ in stored.groups:
            make_cold(path)
    sums, first_pass_s, second_pass_s = _run_timed_passes(storage, stored, features, rows_per_request)
    return ScoringResult(forest.compute_outputs(sums), first_pass_s[0], float(np.mean(second_pass_s)))


def _run_timed_passes(
    storage: Storage, stored: StoredForest, features: NDArray[Any], rows_per_request: int
) -> tuple[NDArray[Any], Sequence[float], Sequence[float]]:
    with ExitStack() as exit_stack:
        groups = [
            group._replace(words=exit_stack.enter_context(storage.open("model", path, np.int64)).array)
            for path, group in stored.groups
        ]
        block_rows = min(
            rows_per_request,
            *(group.compute_block_rows(min(_RANKS_BYTES, storage.free_bytes // 4)) for group in groups),
        )
        ranks = exit_stack.enter_context(
            storage.buffer(np.int16, max(group.count_rank_cells(block_rows) for group in groups))
        ).data
        workspace = exit_stack.enter_context(storage.buffer(np.int64, WORKSPACE_WORDS)).data

        def time_request(request_features: NDArray[Any], sums: NDArray[Any]) -> float:
            started_s = storage.time_s
            for group in groups:
                for start in range(0, len(request_features), block_rows):
                    group.add_votes(
                        storage.run,
                        request_features[start : start + block_rows],
                        sums[start : start + block_rows],
                        ranks,
                        workspace,
                    )
            return storage.time_s - started_s

        times_s = []
        for phase in ("cold", "warm"):
            sums = stored.forest.allocate_sums(len(features))
            with storage.phase(phase):
                starts = range(0, len(features), rows_per_request)
                times_s.append(
                    [
                        time_request(
                            features[first_row : first_row + rows_per_request],
                            sums[first_row : first_row + rows_per_request],
                        )
                        for first_row in starts
                    ]
                )
        return sums, *times_s  # type: ignore[return-value]
