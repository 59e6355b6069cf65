"""ranger's algorithm: assume that all data is resident, and rely on paging when it is not.

The bootstrap is a list of row ids in random order, duplicates included. Nodes are taken breadth-first. A node makes
one pass over the rank matrix for each candidate, and one over the table to partition its rows by swaps.
"""

import numpy as np

from algorithms.growing.feature_search import SCRATCH_PADDING_WORDS
from algorithms.growing.job import Growth, Job
from algorithms.growing.ranks import RankedTable, build_ranked_table
from algorithms.growing.subtree import count_queue_words, grow_subtree

TREE_BY_TREE = True


def build(job: Job) -> None:
    """Grow the forest of `job` on a ranked copy of the table."""
    ranked = build_ranked_table(job)
    for index in range(job.spec.trees):
        with job.tree(index, ranked.table, shuffle=True) as growth:
            grow_tree(growth, ranked)


def grow_tree(growth: Growth, ranked: RankedTable) -> None:
    """Grow one tree breadth-first, with its scratch and queue in paged memory."""
    job, sample_count = growth.job, growth.root.count
    with (
        job.storage.scratch("scratch", np.int64, 2 * sample_count + SCRATCH_PADDING_WORDS) as scratch,
        job.storage.scratch("queue", np.int64, count_queue_words(job.shape, sample_count)) as queue,
    ):
        growth.select_node(growth.root)
        arrays = growth.samples, scratch.array, queue.array
        job.storage.run(grow_subtree, job.search, ranked.source, *arrays, growth.tree, 0)
