"""Improve locality by reordering the table: rows that share a leaf in one tree tend to share nodes in the others.

The first tree is grown on the original table. The rows are then rewritten in the order of its leaves, and the other
trees are grown on the copy, as the baseline grows them.
"""

from algorithms.builders import baseline
from algorithms.growing.job import Job
from algorithms.growing.ranks import RankedTable, build_ranked_table
from algorithms.growing.rewrite import order_by_leaf, rewrite_matrix, rewrite_table

TREE_BY_TREE = True


def build(job: Job) -> None:
    """Grow the forest of `job`, rewriting the ranked table after the first tree."""
    ranked = build_ranked_table(job)
    for index in range(job.spec.trees):
        with job.tree(index, ranked.table, shuffle=True) as growth:
            baseline.grow_tree(growth, ranked)
            if index == 0 and job.spec.trees > 1:
                order = order_by_leaf(growth)
                ranked = RankedTable(
                    rewrite_table(job, ranked.table, order, job.storage.scratch),
                    rewrite_matrix(job, "ranks", ranked.ranks, order, job.storage.scratch),
                    rewrite_matrix(job, "labels", ranked.labels, order, job.storage.scratch),
                    ranked.distinct_values,
                )
