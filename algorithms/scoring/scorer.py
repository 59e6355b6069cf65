"""In-memory scoring: decides whether to encode the trees, for which engine, how many to cache, and the thread count."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.scoring import direct_traversal
from algorithms.scoring.engines import ENGINES, WALKER, Engine, select_fastest_engine
from algorithms.scoring.node_encoding import TILE_ROWS
from algorithms.scoring.tree_groups import ENCODING_BYTES_PER_WORD, TreeGroup, encode_groups
from algorithms.scoring.walker import WORKSPACE_WORDS
from algorithms.trees.decision_tree import DecisionTree, allocate_tree, compute_tree_bytes
from sim.host.memory import get_available_bytes
from sim.system.threads import run_parallel

LeafFilter = Callable[[int, int, NDArray[np.int32]], None]
"""Takes a tree's index, a first row, and the leaves from that row on, which it may set to -1."""

_LEVEL_ORDER_MIN_NODES = 2**18
"""A smaller tree fits in the page cache of any budget."""
_SMALL_BATCH_ROWS = 12
"""QuickScorer always processes a full tile, so batches up to this size use the walker."""
_SAMPLE_TREE_COUNT, _MIN_VOTES_PER_THREAD, _MIN_DIRECT_ROWS_PER_THREAD = 5, 2**16, 2048
_RANKS_BYTES = {"quickscorer": 2**19, "walker": 2**23}
"""The walker's blocks are large, since each one loads every tree into the CPU cache."""
_SMALL_GROUP_BYTES, _SMALL_GROUP_BLOCKS_PER_THREAD = 2**20, 4
"""A group that stays in that cache can afford more blocks, which balance the threads' load."""
_FEATURE_BYTES = 2**11
"""The memory per feature for a tile of ranks and a search table."""
_DIRECT_TREE_NS, _DIRECT_STEP_NS, _ENCODE_TREE_NS, _ENCODE_NODE_NS = 1500, 6, 20_000, 80
_RANK_NS = 3
_ENCODING_COST_DIVISOR, _MAX_DIRECT_CALLS = 8, 8
"""Trees are encoded once direct traversal has cost 1/8 of the encoding time, or after more than 8 calls."""


class Scorer:
    """Scores one forest. Threads process disjoint rows and every path adds votes in tree order, so sums are equal."""

    def __init__(
        self,
        get_tree: Callable[[int], DecisionTree],
        tree_count: int,
        feature_count: int,
        memory_bytes: int | None,
        engine: Engine | None,
    ) -> None:
        self._get_tree, self._tree_count, self._feature_count = get_tree, tree_count, feature_count
        self._requested_bytes, self._requested_engine = memory_bytes, engine
        self._cached_groups: dict[str, tuple[list[TreeGroup | int], int]] = {}
        """For each engine, the forest's first groups and their total tree count."""
        self._direct_ns, self._direct_call_count = 0.0, 0

    @cached_property
    def engine(self) -> Engine:
        """The faster engine for batches."""
        return select_fastest_engine(self._sample_trees())

    def add_votes(self, features: NDArray[Any], sums: NDArray[Any], thread_count: int) -> None:
        """Add every tree's votes for `features` to `sums`."""
        row_count, engine = len(features), self._requested_engine
        if engine is None:
            if (row_count > _SMALL_BATCH_ROWS and self._is_too_wide) or not (
                self._cached_groups or self._should_encode_trees(row_count)
            ):
                self.add_votes_directly(range(self._tree_count), features, sums, thread_count)
                return
            engine = self.engine if row_count > _SMALL_BATCH_ROWS else WALKER
        groups, tree_count = self._cached_groups.get(engine.name, ((), 0))
        for group in groups if tree_count == self._tree_count else self._iter_groups(engine, row_count):
            if not isinstance(group, TreeGroup):
                self.add_votes_directly(range(group, group + 1), features, sums, thread_count)
            elif row_count <= TILE_ROWS:
                group.add_votes(_run_kernel, features, sums, *_allocate_buffers(group, row_count))
            else:
                self._add_votes_in_blocks(group, features, sums, thread_count)

    def add_votes_directly(
        self,
        indices: range,
        features: NDArray[Any],
        sums: NDArray[Any],
        thread_count: int,
        filter_leaves: LeafFilter | None = None,
    ) -> None:
        """Add the votes of the trees at `indices` without encoding them, loading one at a time."""
        leaves = np.empty(len(features), np.int32)
        rows_per_thread = max(_MIN_DIRECT_ROWS_PER_THREAD, -(-len(features) // thread_count))

        def score_blocks(starts: Iterator[int]) -> None:
            for start in starts:
                block_leaves = leaves[start : start + rows_per_thread]
                queues = direct_traversal.create_queues(len(block_leaves) * uses_level_order)
                if filter_leaves:
                    direct_traversal.find_row_leaves(
                        tree, features[start : start + rows_per_thread], block_leaves, queues
                    )
                    filter_leaves(index, start, block_leaves)
                    direct_traversal.add_row_votes(tree, block_leaves, sums[start:], queues)
                else:
                    direct_traversal.traverse_and_vote(
                        tree, features[start : start + rows_per_thread], block_leaves, sums[start:], queues
                    )

        for index in indices:
            tree = self._get_tree(index)
            uses_level_order = (
                len(tree.feature) > _LEVEL_ORDER_MIN_NODES
                and compute_tree_bytes(len(tree.feature), 0) > self._memory_bytes
            )
            if rows_per_thread >= len(features) and not filter_leaves and not uses_level_order:
                direct_traversal.traverse_and_vote(tree, features, leaves, sums, direct_traversal.EMPTY_QUEUES)
            else:
                run_parallel(range(0, len(features), rows_per_thread), thread_count, score_blocks)

    @cached_property
    def _memory_bytes(self) -> int:
        """The budget: 1/2 for cached groups, 3/8 for encoding a group, and 1/8 for ranks."""
        return get_available_bytes() // 4 if self._requested_bytes is None else self._requested_bytes

    def _sample_trees(self) -> Iterator[DecisionTree]:
        sample_size = min(_SAMPLE_TREE_COUNT, self._tree_count)
        return (
            self._get_tree(sample_index * (self._tree_count - 1) // max(1, sample_size - 1))
            for sample_index in range(sample_size)
        )

    @cached_property
    def _mean_node_count(self) -> float:
        return float(np.mean([len(tree.feature) for tree in self._sample_trees()] or [1]))

    def _estimate_costs_ns(self, row_count: int) -> tuple[float, float]:
        """Return the estimated times to traverse one tree directly, and to encode it."""
        direct_ns = _DIRECT_TREE_NS + row_count * _DIRECT_STEP_NS * math.log2(self._mean_node_count + 1)
        return direct_ns, _ENCODE_TREE_NS + _ENCODE_NODE_NS * self._mean_node_count

    @cached_property
    def _is_too_wide(self) -> bool:
        """Whether ranking a row's values would take longer than traversing the trees directly."""
        column_count = min(self._feature_count, self._tree_count * self._mean_node_count / 2)
        return column_count * _RANK_NS > self._tree_count * _DIRECT_STEP_NS * math.log2(self._mean_node_count + 1)

    def _should_encode_trees(self, row_count: int) -> bool:
        """Record a direct call and return whether to encode. A first call must amortize the encoding by itself."""
        direct_ns, encoding_ns = self._estimate_costs_ns(row_count)
        self._direct_ns, self._direct_call_count = self._direct_ns + direct_ns, self._direct_call_count + 1
        if self._direct_call_count == 1:
            return row_count > TILE_ROWS and direct_ns > encoding_ns
        return self._direct_call_count > _MAX_DIRECT_CALLS or self._direct_ns * _ENCODING_COST_DIVISOR > encoding_ns

    def _iter_groups(self, engine: Engine, row_count: int) -> Iterator[TreeGroup | int]:
        """Yield the cached groups, and then newly encoded ones, which are cached while the budget allows."""
        cached_groups, tree_count = self._cached_groups.get(engine.name, ([], 0))
        yield from cached_groups
        available_bytes = self._memory_bytes // 2 - sum(
            _get_group_bytes(group) for groups, _ in [*self._cached_groups.values()] for group in groups
        )
        max_words = (self._memory_bytes * 3 // 8 - _FEATURE_BYTES * self._feature_count) // ENCODING_BYTES_PER_WORD
        direct_ns, encoding_ns = self._estimate_costs_ns(row_count)
        if max_words <= 0 or (engine.name in self._cached_groups and direct_ns < encoding_ns):
            yield from range(tree_count, self._tree_count)
            return
        for group in encode_groups(
            self._get_tree, range(tree_count, self._tree_count), self._feature_count, engine, max_words
        ):
            available_bytes -= _get_group_bytes(group)
            if available_bytes >= 0:
                cached_groups, tree_count = (
                    [*cached_groups, group],
                    tree_count + (group.tree_count if isinstance(group, TreeGroup) else 1),
                )
            self._cached_groups[engine.name] = cached_groups, tree_count
            yield group

    def _add_votes_in_blocks(
        self, group: TreeGroup, features: NDArray[Any], sums: NDArray[Any], thread_count: int
    ) -> None:
        row_count, ranks_bytes = len(features), self._memory_bytes // 8
        thread_count = max(
            1,
            min(
                thread_count,
                row_count * (group.tree_count + self._feature_count) // _MIN_VOTES_PER_THREAD,
                ranks_bytes // (2 * group.cells_per_tile),
            ),
        )
        max_block_rows = group.compute_block_rows(min(_RANKS_BYTES[group.engine.name], ranks_bytes // thread_count))
        blocks_per_thread = (
            _SMALL_GROUP_BLOCKS_PER_THREAD if thread_count > 1 and _get_group_bytes(group) <= _SMALL_GROUP_BYTES else 1
        )
        block_count = thread_count * max(blocks_per_thread, -(-row_count // (thread_count * max_block_rows)))
        block_rows = TILE_ROWS * -(-row_count // (TILE_ROWS * block_count))

        def score_blocks(starts: Iterator[int]) -> None:
            buffers = _allocate_buffers(group, block_rows)
            for start in starts:
                group.add_votes(
                    _run_kernel, features[start : start + block_rows], sums[start : start + block_rows], *buffers
                )

        run_parallel(range(0, row_count, block_rows), thread_count, score_blocks)


def load_kernels(sums: NDArray[Any]) -> None:
    """Load both engines' kernels for float64 rows and the dtype of `sums`."""
    leaf = allocate_tree(1, 0)
    leaf.feature[0] = -1
    for engine in ENGINES.values():
        Scorer(lambda index: leaf, 1, 1, 2**20, engine).add_votes(np.zeros((len(sums), 1)), sums, 1)


def _run_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(None, *arguments)


def _allocate_buffers(group: TreeGroup, row_count: int) -> tuple[NDArray[np.int16], NDArray[np.int64]]:
    return np.empty(group.count_rank_cells(row_count), np.int16), np.empty(WORKSPACE_WORDS, np.int64)


def _get_group_bytes(group: TreeGroup | int) -> int:
    return group.words.data.nbytes if isinstance(group, TreeGroup) else 0
