"""A sink that writes each tree through a storage, so that a simulated or measured run is charged for the writes.

tree-N.nodes, tree-N.votes   a tree in a forest builder's format
tree-N.final                 a finalized tree: its node count and vote count as two int64, its arrays in the layout of
                             `view_tree`, and its appendix
combination.json             the combination, if the trainer set one; this write is not charged
"""

import errno
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.models.combination import Combination
from algorithms.models.forest import Forest
from algorithms.models.model_file import pad_arrays
from algorithms.models.sink import GrownTree, ModelSink
from algorithms.tables.encoding import Encoding
from algorithms.trees.decision_tree import SPLIT_DTYPE, DecisionTree, compute_tree_bytes, finalize_tree, view_tree
from sim import File, Storage

_COMBINATION_FILE = "combination.json"
_HEADER_BYTES = 16


class TreeDirectory(ModelSink):
    """`add_tree` takes buffers from `storage`, so only one thread may call it."""

    def __init__(self, storage: Storage, directory: Path, encoding: Encoding) -> None:
        super().__init__(encoding)
        self._storage, self._directory = storage, directory

    def add_tree(self, index: int, tree: DecisionTree, appendix: Sequence[NDArray[Any]] = ()) -> None:
        parts = pad_arrays([np.array([len(tree.feature), len(tree.vote_value)], np.int64), *tree, *appendix])
        with self._storage.create("tree", np.uint8, size_bytes := sum(map(len, parts))) as file:
            with self._storage.writing(file) as append:
                for part in parts:
                    append(part)
            _save_file(file, _get_tree_path(self._directory, index, "final"), size_bytes)

    def add_grown_tree(self, index: int, tree: GrownTree) -> None:
        _save_file(tree.node_file, _get_tree_path(self._directory, index, "nodes"), tree.node_count)
        _save_file(tree.vote_file, _get_tree_path(self._directory, index, "votes"), tree.vote_count)

    def set_combination(self, combination: Combination) -> None:
        super().set_combination(combination)
        (self._directory / _COMBINATION_FILE).write_text(json.dumps(asdict(combination)))

    def to_forest(self) -> Forest:
        return load_tree_directory(self._directory, self.encoding)


def load_forest(folder: Path, trees: int, encoding: Encoding) -> Forest:
    """Return the first `trees` trees that `grow_forest` wrote to the directory `folder`."""
    return Forest(partial(_load_grown_tree, folder, encoding), trees, encoding.shape.features, encoding.shape.classes)


def load_tree_directory(directory: Path, encoding: Encoding) -> Forest:
    """Return all the trees that a `TreeDirectory` wrote, in either format. Each is read when it is requested."""
    if grown_tree_count := len(list(directory.glob("tree-*.nodes"))):
        return load_forest(directory, grown_tree_count, encoding)
    path = directory / _COMBINATION_FILE
    return Forest(
        lambda index: _load_finalized_tree(directory, index)[0],
        len(list(directory.glob("tree-*.final"))),
        encoding.shape.features,
        encoding.shape.classes,
        Combination.from_json(json.loads(path.read_text())) if path.exists() else Combination(),
        lambda index: _load_finalized_tree(directory, index)[1],
    )


def _get_tree_path(directory: Path, index: int, extension: str) -> Path:
    return directory / f"tree-{index}.{extension}"


def _save_file(file: File, path: Path, length: int) -> None:
    size_bytes = length * file.array.data.itemsize
    file.save(path, length)
    if path.stat().st_size != size_bytes:  # numpy raises no error if the disk fills during the final flush.
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))


def _load_grown_tree(directory: Path, encoding: Encoding, index: int) -> DecisionTree:
    nodes = np.fromfile(_get_tree_path(directory, index, "nodes"), SPLIT_DTYPE)
    return finalize_tree(nodes, np.fromfile(_get_tree_path(directory, index, "votes"), np.int64), encoding)


def _load_finalized_tree(directory: Path, index: int) -> tuple[DecisionTree, memoryview]:
    header, data = np.split(np.fromfile(_get_tree_path(directory, index, "final"), np.uint8), [_HEADER_BYTES])
    node_count, vote_count = header.view(np.int64).tolist()
    return view_tree(data, node_count, vote_count), data[compute_tree_bytes(node_count, vote_count) :].data
