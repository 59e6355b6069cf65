"""A model is refused with a ModelError, or no row can index outside its trees.

Each input is also tried with recomputed checksums, as a crafted file would have.
"""

import json
import struct
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

SEEDS = [(Path(__file__).parents[1] / "formats/model-1").read_bytes()]


def check_input(data):
    from algorithms.errors import ModelError
    from algorithms.models.model_file import read_model

    for content in (data, repair_checksums(data)):
        with tempfile.TemporaryFile() as file, suppress(ModelError), np.errstate(all="ignore"):
            file.write(content)
            file.seek(0)
            forest, _ = read_model(file)
            for tree in forest:
                _check_bounds(tree, forest.features, forest.combination.count_sums(forest.classes))
            rows = np.repeat([[-np.inf], [0.5], [np.nan], [np.inf]], forest.features, axis=1)
            assert forest.outputs(rows).shape == (4, max(1, forest.classes))


def repair_checksums(data):
    from algorithms.models.model_file import compute_entry_bytes

    trees, index_prefix, rest = data.rpartition(b'{"version"')
    text = index_prefix + rest[:-16]
    with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
        index = json.loads(text)
        for entry in index["trees"]:
            entry[-1] = zlib.crc32(trees[entry[0] : entry[0] + compute_entry_bytes(entry)])
        text = json.dumps(index).encode()
    return trees + text + struct.pack("<QQ", len(text), zlib.crc32(text))


def _check_bounds(tree, feature_count, output_count):
    """Assert that every index reachable from the root of `tree` is in range."""
    stack, visited = [0], set()
    while stack:
        if (node := stack.pop()) in visited:
            continue
        visited.add(node)
        if tree.feature[node] >= 0:
            left = int(tree.left[node])
            assert (tree.feature[node] < feature_count, node < left < len(tree.left) - 1) == (True, True)
            stack += [left, left + 1]
        else:
            for vote in range(tree.first_vote[node], tree.first_vote[node + 1]):
                assert (vote >= 0, tree.vote_output[vote] < output_count) == (True, True)


if __name__ == "__main__":
    from tests.fuzz.runner import run_fuzzer

    run_fuzzer("fuzz_models")
