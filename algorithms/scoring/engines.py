"""The engines, which models each can run, and which is faster. All add a row's votes in the order of the trees."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from algorithms.scoring import quickscorer, walker
from algorithms.scoring.node_encoding import MAX_TREE_WORDS
from algorithms.scoring.subtree_statistics import SubtreeStatistics, compute_subtree_statistics
from algorithms.trees.decision_tree import DecisionTree


class Engine(NamedTuple):
    name: str
    max_leaves: int
    count_words: Callable[[DecisionTree, SubtreeStatistics], int]
    estimate_row_cost_ns: Callable[[DecisionTree, SubtreeStatistics], float]
    """Estimates the time for one row of a batch in one tree."""
    encode_tree: Callable[..., None]
    add_votes: Callable[..., None]

    def refusal(self, trees: Iterable[DecisionTree]) -> str | None:
        """Return the reason why this engine cannot run `trees`, or None if it can."""
        for index, tree in enumerate(trees):
            if isinstance(reason := self.get_size_or_error(tree, compute_subtree_statistics(tree)), str):
                return f"{self.name} cannot run tree {index}: {reason}"
        return None

    def get_size_or_error(self, tree: DecisionTree, statistics: SubtreeStatistics) -> int | str:
        """Return the encoded tree's word count, or the reason why this engine cannot run it."""
        if not statistics.is_well_formed:
            return "it has a threshold that is NaN, or a node without exactly one parent"
        if statistics.leaf_counts[0] > self.max_leaves:
            return f"it has {statistics.leaf_counts[0]:,} leaves, and the limit is {self.max_leaves:,}"
        word_count = self.count_words(tree, statistics)
        return word_count if word_count <= MAX_TREE_WORDS else "it would take over 64 MiB"


WALKER = Engine(
    "walker", MAX_TREE_WORDS, walker.count_words, walker.estimate_row_cost_ns, walker.encode_tree, walker.add_votes
)
QUICKSCORER = Engine(
    "quickscorer",
    quickscorer.MAX_LEAVES,
    quickscorer.count_words,
    quickscorer.estimate_row_cost_ns,
    quickscorer.encode_tree,
    quickscorer.add_votes,
)
ENGINES = {engine.name: engine for engine in (QUICKSCORER, WALKER)}


def find_engine(name: str) -> Engine:
    """Return the engine called `name`, or raise ValueError."""
    if name not in ENGINES:
        raise ValueError(f"the engine must be one of {', '.join(ENGINES)}, not {name!r}")
    return ENGINES[name]


def select_fastest_engine(sample: Iterable[DecisionTree]) -> Engine:
    """Return the engine with the lower estimated batch cost on `sample`, some of a forest's trees."""
    quickscorer_advantage_ns = 0.0
    for tree in sample:
        if (
            len(tree.feature) >= 2 * QUICKSCORER.max_leaves
            or not (statistics := compute_subtree_statistics(tree)).is_well_formed
        ):
            return WALKER
        quickscorer_advantage_ns += WALKER.estimate_row_cost_ns(tree, statistics) - QUICKSCORER.estimate_row_cost_ns(
            tree, statistics
        )
    return QUICKSCORER if quickscorer_advantage_ns > 0 else WALKER
