"""Assume that nothing is resident: load as much of each node as fits, and use the first case that applies.

1. If its complete rows fit, load them and finish the subtree. (Option `load_subtrees`.)
2. If its candidates and labels fit, load those and split this one node (`load_columns`). They are cached for its
   descendants until the memory is needed (`keep_columns`).
3. Otherwise read the rows in chunks, and merge the chunks' split statistics.
"""

from algorithms.growing.chunks import split_in_chunks
from algorithms.growing.job import Growth
from algorithms.growing.loaded import LoadedRows

TREE_BY_TREE = True

order_rows = None


def grow(growth: Growth, *, load_subtrees: bool = True, load_columns: bool = True, keep_columns: bool = True) -> None:
    """Grow the subtree of `growth.root`, depth-first."""
    job, shape, storage = growth.job, growth.job.shape, growth.job.storage
    slot_count = job.spec.candidate_count(shape.features)
    budget_bytes = storage.free_bytes
    cached_rows: LoadedRows | None = None

    def evict_columns(size_bytes: int) -> None:
        if cached_rows and not storage.fits(size_bytes):
            cached_rows.close()

    stack = [growth.root]
    while stack:
        node = stack.pop()
        children = []
        if growth.must_be_leaf(node):
            growth.write_leaf(node)
        elif load_subtrees and LoadedRows.subtree_bytes(shape, node.count) <= budget_bytes:
            evict_columns(LoadedRows.subtree_bytes(shape, node.count))
            with LoadedRows(growth, node, shape.features) as rows:
                rows.finish_subtree(node)
        elif load_columns and LoadedRows.size_bytes(shape, node.count, slot_count) <= budget_bytes:
            if not (keep_columns and cached_rows and cached_rows.has_node(node)):
                evict_columns(budget_bytes)
                cached_rows = LoadedRows(growth, node, slot_count)
            children = cached_rows.split(node)
        else:
            evict_columns(budget_bytes)
            children = split_in_chunks(growth, node)
        # Growing the smaller child first bounds the stack by log2(rows).
        stack += sorted(children, key=lambda child: -child.count)
    evict_columns(budget_bytes)
