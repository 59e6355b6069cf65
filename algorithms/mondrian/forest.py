"""A stored Mondrian forest. It predicts from its trees' appendices, one at a time."""

import hashlib
from dataclasses import dataclass, field, fields
from typing import Any

from numpy.typing import NDArray

from algorithms.errors import ModelError
from algorithms.models.forest import Forest
from algorithms.mondrian.node_statistics import is_valid_tree, read_appendix
from algorithms.mondrian.nodes import TreeArrays
from algorithms.mondrian.prediction import predict_mixture
from algorithms.mondrian.scaling import FeatureScales
from algorithms.tables.encoding import Floats


@dataclass(frozen=True, repr=False)
class MondrianForest(Forest):
    _validated_trees: set[int] = field(default_factory=set, init=False, compare=False)

    @staticmethod
    def of(forest: Forest) -> MondrianForest:
        """Wrap a forest from `grow_mondrian`. Each appendix is validated before its first use."""
        return MondrianForest(
            **{
                forest_field.name: getattr(forest, forest_field.name)
                for forest_field in fields(Forest)
                if forest_field.init
            }
        )

    def compute_hash(self) -> str:
        """Return a hash of the trees and their appendices."""
        digest = hashlib.sha256(super().compute_hash().encode())
        for index in range(self.trees):
            digest.update(self._get_appendix(index))
        return digest.hexdigest()[:16]

    def outputs(self, features: NDArray[Any], threads: int = 1) -> Floats:
        """Return each row's smoothed class probabilities, or one column with its predictive mean."""
        return self._predict_mixture(features, threads)[:, : max(1, self.classes)]

    def mean_and_std(self, features: NDArray[Any], threads: int = 1) -> tuple[Floats, Floats]:
        """Return the mean and standard deviation of each row's predictive distribution, including noise."""
        if self.classes:
            raise ValueError("only a regression has a standard deviation; a classifier has probabilities")
        moments = self._predict_mixture(features, threads)
        return moments[:, 0], moments[:, 1]

    def _predict_mixture(self, features: NDArray[Any], threads: int) -> Floats:
        scales = self._load_tree(0)[1].copy()
        return predict_mixture(
            (self._load_tree(index, scales)[0] for index in range(self.trees)), scales, self.classes, features, threads
        )

    def _get_appendix(self, index: int) -> memoryview:
        return self.appendix(index) if self.appendix else memoryview(b"")

    def _load_tree(self, index: int, expected_scales: FeatureScales | None = None) -> tuple[TreeArrays, FeatureScales]:
        data = self._get_appendix(index)
        error = ModelError(f"tree {index} is not a valid Mondrian tree; copy or train the model again")
        try:
            tree, scales = read_appendix(data, self.features, self.classes)
        except ValueError:
            raise error from None
        if index not in self._validated_trees and not is_valid_tree(tree, scales):
            raise error
        if expected_scales is not None and scales.tobytes() != expected_scales.tobytes():
            raise ModelError(f"tree {index} has different feature scales from tree 0; train the model again")
        self._validated_trees.add(index)
        return tree, scales
