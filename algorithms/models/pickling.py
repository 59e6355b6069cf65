"""A forest as plain byte arrays for a pickle, so that the pickle names none of the project's internal classes.

The chunks, concatenated, are a model file: the magic number, one chunk per tree, and the index with its footer. A tree
is not copied on either side if its arrays already have the file's layout, so a mapped model stays off the heap.
"""

import zlib
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.errors import ModelError
from algorithms.models.forest import Forest
from algorithms.models.model_file import MAGIC, decode_index, encode_index, pad_arrays
from algorithms.trees.decision_tree import DecisionTree, compute_tree_bytes, view_tree

type ModelChunks = list[NDArray[np.uint8]]


def serialize_forest(forest: Forest) -> ModelChunks:
    """Return the chunks of `forest`, whose trees must have no appendix."""
    chunks, entries, offset = [np.frombuffer(MAGIC, np.uint8)], [], len(MAGIC)
    for tree in forest:
        chunks.append(data := _get_tree_bytes(tree))
        entries.append([offset, len(tree.feature), len(tree.vote_value), 0, zlib.crc32(data.data)])
        offset += len(data)
    index = encode_index(forest.features, forest.classes, forest.combination, entries, {})
    return [*chunks, np.frombuffer(index, np.uint8)]


def deserialize_forest(chunks: ModelChunks) -> Forest:
    """Invert `serialize_forest`. A pickle is trusted, so the trees are not validated."""
    if not (index := decode_index(chunks[-1].tobytes(), "the pickled model")):
        raise ModelError("the pickled model's index is damaged; pickle the model again")
    # joblib can return read-only arrays, for which every kernel would be compiled again.
    trees = [
        view_tree(np.require(chunk.view(np.uint64), None, ["W", "E", "A"]), node_count, vote_count)
        for chunk, (_, node_count, vote_count, *_) in zip(chunks[1:-1], index["trees"], strict=True)
    ]
    return Forest(trees.__getitem__, len(trees), index["features"], index["classes"], index["combination"])


def _get_tree_bytes(tree: DecisionTree) -> NDArray[np.uint8]:
    """Return the buffer that `view_tree` laid `tree` over or, if there is none, a copy in that layout."""
    counts = len(tree.feature), len(tree.vote_value)
    with suppress(TypeError, ValueError):  # The array has no base, or one that is too short.
        data = np.frombuffer(tree.feature.base, np.uint8, compute_tree_bytes(*counts))  # type: ignore[arg-type]
        pairs: Any = zip(tree, view_tree(data, *counts), strict=True)
        if all(array.__array_interface__ == view.__array_interface__ for array, view in pairs):
            return data
    return np.concatenate(pad_arrays(tree))
