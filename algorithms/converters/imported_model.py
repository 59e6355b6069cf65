"""An imported model: a forest, with its labels and its columns' names."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.converters.inputs import AbsentEntries, convert_frame, is_frame, iter_dense_blocks
from algorithms.models.forest import Forest
from algorithms.models.model_file import ModelWriter
from algorithms.models.pickling import deserialize_forest, serialize_forest
from algorithms.models.sink import NO_DICTIONARIES
from algorithms.tables.encoding import Encoding, Floats, Shape
from sim.system.atomic import write_atomically


@dataclass(frozen=True, eq=False)
class ImportedModel:
    """Rows are an array, a SciPy sparse matrix, or a pandas, polars or Arrow frame. NaN or null is a missing value."""

    forest: Forest
    classes_: NDArray[Any] | None
    """None for regression. An isolation forest has -1 for an anomaly, and 1."""
    feature_names: list[str] | None
    rounds_integers: bool
    """Whether the source turns an array of integers into float32, though it keeps float64 and a frame's integers."""
    rounds_to_float32: bool = False
    """Whether the source turns every input into float32."""
    absent_entries: AbsentEntries | None = None
    """How the source reads a sparse matrix's absent entries. None in a pickle that did not record it."""

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the predicted label or value of each row of `X`."""
        predictions = self.forest.decode_outputs(self._compute_outputs(X))
        return predictions if self.classes_ is None else self.classes_[predictions]

    def predict_proba(self, X: Any) -> Floats:
        """Return the class probabilities of each row of `X`."""
        if self.classes_ is None:
            raise ValueError("a regression has no probabilities; use predict")
        return self._compute_outputs(X)

    def score_samples(self, X: Any) -> Floats:
        """Return an isolation forest's scores, as in scikit-learn: lower is more anomalous."""
        if self.forest.combination.link != "isolation":
            raise ValueError("only an isolation forest has anomaly scores; use predict or predict_proba")
        return -self.predict_proba(X)[:, 0]

    def save(self, path: str | os.PathLike[str], feature_names: Sequence[str] | None = None) -> None:
        """Write a file for `underwood predict` and `export`. Those find columns by name, so the features need names."""
        forest, path = self.forest, Path(path)
        names = [str(name) for name in (self.feature_names or () if feature_names is None else feature_names)]
        if len(set(names) - {""}) != forest.features or len(names) != forest.features:
            raise ValueError(f"give feature_names: {forest.features} different names, in the order of training")
        target = "prediction"
        while target in names:
            target += "_"
        labels = [] if self.classes_ is None else [str(label) for label in self.classes_.tolist()]
        description = {"features": names, "target": target, "classes": labels}
        if self.absent_entries:
            description["absent_entries"] = self.absent_entries
        with write_atomically(path) as staged_path, staged_path.open("w+b") as file:
            writer = ModelWriter(file, Encoding(Shape(0, forest.features, forest.classes), NO_DICTIONARIES))
            writer.set_combination(forest.combination)
            for index, tree in enumerate(forest):
                writer.add_tree(index, tree)
            writer.write_index({"imported": description})

    def __getstate__(self) -> dict[str, Any]:
        """Replace the forest by `model_file`, so that a pickle names no other class of the project."""
        state = dict(vars(self))
        state["model_file"] = serialize_forest(state.pop("forest"))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "model_file" in state:  # A pickle of release 0.1.0 has `forest` instead.
            vars(self)["forest"] = deserialize_forest(vars(self).pop("model_file"))

    def _compute_outputs(self, X: Any) -> Floats:
        if type(X) is np.ndarray:
            return self.forest.outputs(self._round_array(X))
        if hasattr(X, "tocsr"):
            if self.absent_entries is None:
                raise ValueError("this model does not record how to read a sparse matrix; call import_model again")
            blocks = iter_dense_blocks(X, self.forest.features, self.absent_entries, self._round_array)
            return np.concatenate([self.forest.outputs(block) for block in blocks])
        if is_frame(X):
            dtype = np.float32 if self.rounds_to_float32 else np.float64
            return self.forest.outputs(convert_frame(X, self.feature_names, dtype))
        return self._compute_outputs(np.asarray(X))

    def _round_array(self, values: NDArray[Any]) -> NDArray[Any]:
        """Round integers as the source does. The thresholds account for the rounding of float64 only."""
        if values.dtype.kind in "iu" and (self.rounds_integers or self.rounds_to_float32):
            return values.astype(np.float32)
        return values
