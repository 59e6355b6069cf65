"""Breadth-first growth of a complete subtree. The same code runs on buffers and on paged arrays."""

from algorithms.growing.candidates import compute_child_identity, draw_next_candidate, order_features
from algorithms.growing.feature_search import convert_ranks_to_cells, search_feature
from algorithms.growing.labels import is_splittable, sum_labels
from algorithms.growing.samples import partition_by_swaps
from algorithms.growing.split_search import SearchState
from algorithms.growing.tree import Tree, write_node
from algorithms.tables.encoding import Shape
from algorithms.tables.table import ColumnViews
from sim import Array, Machine, begin_step, helper, inline, kernel, touch

_HEADER_WORDS = 3


def count_queue_words(shape: Shape, count: int) -> int:
    """Return the queue size for a subtree of `count` samples: a ring buffer of nodes with two or more."""
    return (count // 2 + 1) * (_HEADER_WORDS + -(-shape.features // 64))


@inline
def _push_node(machine: Machine | None, queue: Array, offset: int, search: SearchState) -> None:
    node, words = search.node, queue.data
    touch(machine, queue, offset, offset + _HEADER_WORDS + len(search.constant_mask), True)
    words[offset] = (node["start"] << 32) | node["stop"]
    words[offset + 1] = (node["id"] << 32) | node["depth"]
    words[offset + 2] = node["identity"]
    for index in range(len(search.constant_mask)):
        words[offset + _HEADER_WORDS + index] = search.constant_mask[index]


@inline
def _pop_node(machine: Machine | None, queue: Array, offset: int, search: SearchState) -> None:
    node, words = search.node, queue.data
    touch(machine, queue, offset, offset + _HEADER_WORDS + len(search.constant_mask), False)
    node["start"], node["stop"] = words[offset] >> 32, words[offset] & 0xFFFFFFFF
    node["id"], node["depth"] = words[offset + 1] >> 32, words[offset + 1] & 0xFFFFFFFF
    node["identity"] = words[offset + 2]
    for index in range(len(search.constant_mask)):
        search.constant_mask[index] = words[offset + _HEADER_WORDS + index]


@helper
def _find_split(
    machine: Machine | None, search: SearchState, source: ColumnViews, samples: Array, scratch: Array
) -> None:
    order_features(machine, search)
    while True:
        feature = draw_next_candidate(search)
        if feature < 0:
            break
        search_feature(machine, search, source, feature, feature, samples, scratch)
    convert_ranks_to_cells(machine, search, source)


@kernel
def grow_subtree(
    machine: Machine | None,
    search: SearchState,
    source: ColumnViews,
    samples: Array,
    scratch: Array,
    queue: Array,
    tree: Tree,
    list_offset: int,
) -> None:
    """Grow the subtree of the current node. `list_offset` is the offset of `samples` in the tree's sample list."""
    node, item_words = search.node, _HEADER_WORDS + len(search.constant_mask)
    _push_node(machine, queue, 0, search)
    head, tail = 0, item_words
    while head < tail:
        _pop_node(machine, queue, head % len(queue.data), search)
        head += item_words
        begin_step(machine, node["depth"])
        sum_labels(machine, search, source.labels, samples)
        if is_splittable(search):
            _find_split(machine, search, source, samples, scratch)
        write_node(machine, tree, search, list_offset)
        if search.split["feature"] < 0:
            continue

        start, stop, identity, left = node["start"], node["stop"], node["identity"], search.split["left"]
        middle = partition_by_swaps(machine, source.values, search.split, samples, start, stop)
        node["depth"] += 1
        for side in range(2):
            node["start"], node["stop"] = (middle, stop) if side else (start, middle)
            node["id"], node["identity"] = left + side, compute_child_identity(identity, side)
            if node["stop"] - node["start"] > 1:
                _push_node(machine, queue, tail % len(queue.data), search)
                tail += item_words
            else:
                sum_labels(machine, search, source.labels, samples)
                write_node(machine, tree, search, list_offset)
