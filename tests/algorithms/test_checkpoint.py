"""Resuming a model file from its journal."""

import os
import tempfile

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from algorithms.models.checkpoint import CheckpointWriter
from algorithms.models.model_file import read_model
from algorithms.tables.encoding import Dictionaries, Encoding, Shape
from algorithms.trees.decision_tree import allocate_tree

ENCODING = Encoding(Shape(9, 1, 0), Dictionaries(np.array([-1]), np.array([False]), np.zeros(0)))
TREE_COUNT = 6


def add_leaf_trees(writer, indexes):
    """Add single-leaf trees, whose value and appendix identify them."""
    for index in indexes:
        tree = allocate_tree(1, 1)
        tree.feature[0], tree.first_vote[1], tree.vote_value[0] = -1, 1, index
        writer.add_tree(index, tree, [np.full(index * 7, index + 1)])


def resume_and_verify(file, journal):
    """Add the missing trees, verify the model, and return the resumed tree count."""
    writer = CheckpointWriter(file, journal, ENCODING)
    add_leaf_trees(writer, range(writer.resumed_tree_count, TREE_COUNT))
    writer.write_index({})
    file.seek(0)
    forest, _ = read_model(file)
    assert [tree.vote_value[0] for tree in forest] == list(range(TREE_COUNT))
    assert all(bytes(forest.appendix(index)) == np.full(index * 7, index + 1).tobytes() for index in range(TREE_COUNT))
    return writer.resumed_tree_count


@given(order=st.permutations(range(TREE_COUNT)), finished_count=st.integers(0, TREE_COUNT), resumes_twice=st.booleans())
def test_resuming_retains_the_trees_before_the_first_missing_index_and_compacts_the_file(
    order, finished_count, resumes_twice
):
    sizes_bytes = []
    for indexes in (order[:finished_count], []):
        with tempfile.TemporaryFile() as file, tempfile.TemporaryFile() as journal:
            add_leaf_trees(CheckpointWriter(file, journal, ENCODING), indexes)
            if resumes_twice:
                CheckpointWriter(file, journal, ENCODING)
            assert resume_and_verify(file, journal) == min(set(range(TREE_COUNT + 1)) - set(indexes))
            file.seek(-16, os.SEEK_END)
            index_bytes = int.from_bytes(file.read(8), "little")
            sizes_bytes.append(file.tell() - index_bytes)
    assert sizes_bytes[0] == sizes_bytes[1]


@given(in_journal=st.booleans(), relative_offset=st.floats(0.05, 1, exclude_max=True), xor_mask=st.integers(0, 255))
def test_a_tree_with_a_torn_write_is_grown_again(in_journal, relative_offset, xor_mask):
    with tempfile.TemporaryFile(buffering=0) as file, tempfile.TemporaryFile(buffering=0) as journal:
        add_leaf_trees(CheckpointWriter(file, journal, ENCODING), range(TREE_COUNT))
        damaged_file = journal if in_journal else file
        offset = int(relative_offset * damaged_file.seek(0, os.SEEK_END))
        if xor_mask:
            os.pwrite(damaged_file.fileno(), bytes([os.pread(damaged_file.fileno(), 1, offset)[0] ^ xor_mask]), offset)
        else:
            damaged_file.truncate(offset)
        resumed_tree_count = resume_and_verify(file, journal)
        assert resumed_tree_count < TREE_COUNT or (
            in_journal and xor_mask
        )  # One line terminator can change into another.
        assert resume_and_verify(file, journal) == TREE_COUNT
