"""The appendix: the node statistics stored after a Mondrian tree. Each array starts at a multiple of ALIGNMENT.

one _HEADER_DTYPE record
one FEATURE_SCALE_DTYPE record per feature
the nodes' headers, boxes, class counts and moments, as `nodes` describes them, in allocation order
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.models.model_file import ALIGNMENT, pad_arrays
from algorithms.mondrian.nodes import LEAF, TREE_STATE_DTYPE, TreeArrays, TreeParams, get_node_arrays
from algorithms.mondrian.scaling import FEATURE_SCALE_DTYPE, FeatureScales, compute_point_width
from sim import Array, kernel

_HEADER_DTYPE = np.dtype([("mark", "S8"), ("nodes", "<i8"), ("root", "<i8")])
_MAGIC = b"Mondrian"


def build_appendix(trees: TreeArrays, scales: FeatureScales) -> list[NDArray[Any]]:
    """Return the appendix's arrays. `trees` must have exactly one tree."""
    state = trees.states[0]
    return [np.array([(_MAGIC, state["nodes"], state["root"])], _HEADER_DTYPE), scales, *get_node_arrays(trees)]


def serialize_appendix(appendix: list[NDArray[Any]]) -> memoryview:
    """Return the appendix's bytes, as a model file stores them."""
    return memoryview(bytearray().join(part.data for part in pad_arrays(appendix)))


def read_appendix(data: memoryview, feature_count: int, class_count: int) -> tuple[TreeArrays, FeatureScales]:
    """Return views of `data`, or raise ValueError for wrong sizes. Call `is_valid_tree` before any other kernel."""
    magic, node_count, root = np.frombuffer(data, _HEADER_DTYPE, 1)[0].tolist()
    if magic != _MAGIC or not 0 <= root < node_count <= len(data):
        raise ValueError("not a Mondrian tree")
    params, parts, start = (
        TreeParams(compute_point_width(feature_count), class_count, 0, 0.0, 0),
        [],
        _HEADER_DTYPE.itemsize,
    )
    for dtype, length in [
        (FEATURE_SCALE_DTYPE, feature_count),
        *((dtype, node_count * node_length) for dtype, node_length in params.get_node_layout()),
    ]:
        parts.append(np.require(np.frombuffer(data, dtype, length, start), None, ["W", "A"]))
        start += -(-parts[-1].nbytes // ALIGNMENT) * ALIGNMENT
    if start != len(data):
        raise ValueError("not a Mondrian tree of this shape")
    scales, headers, boxes, counts, moments = parts
    next_rows, states = Array(np.zeros(0, np.int32)), np.array([(0, 0, node_count, root)], TREE_STATE_DTYPE)
    return TreeArrays(Array(headers), Array(boxes), Array(counts), Array(moments), next_rows, states, params), scales


@kernel
def is_valid_tree(tree: TreeArrays, scales: FeatureScales) -> bool:
    """Return whether every traversal stays in bounds and gives finite values. It ends, as a child has fewer rows."""
    headers, class_count, is_valid = tree.headers.data, tree.params.class_count, True
    for scale in scales:
        is_valid &= np.isfinite(scale["origin"]) and 0 <= scale["span"] < np.inf
    for coordinate in tree.boxes.data:
        is_valid &= abs(coordinate) < 1e31
    for node in range(len(headers)):
        header, total, present_count = headers[node], 0, 0
        for count in tree.class_counts.data[node * class_count : (node + 1) * class_count]:
            total, present_count, is_valid = total + count, present_count + (count > 0), is_valid & (count >= 0)
        if class_count:
            is_valid &= total == header["count"] and present_count == header["classes"]
        else:
            is_valid &= abs(tree.moments.data[2 * node]) < 1e151 and 0 <= tree.moments.data[2 * node + 1] < 1e302
        is_valid &= header["count"] > 0 and header["time"] >= 0
        if header["feature"] == LEAF:
            continue
        if not (
            0 <= header["feature"] < len(scales)
            and 0 <= header["left"] < len(headers)
            and 0 <= header["right"] < len(headers)
        ):
            return False
        left, right = headers[header["left"]], headers[header["right"]]
        is_valid &= int(left["count"]) + int(right["count"]) == header["count"]
        is_valid &= header["time"] < np.inf and header["time"] <= left["time"] and header["time"] <= right["time"]
    return is_valid
