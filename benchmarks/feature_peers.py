"""What someone would write in place of each of our commands. It imports only what the command needs.

python benchmarks/feature_peers.py COMMAND [ARGUMENT ...]
"""

import pickle
import sys
from pathlib import Path
from typing import Any

TREE_COUNTS, THREAD_COUNT, TARGET = {"forest": 20, "extra-trees": 20, "boosting": 100, "mondrian": 10}, 2, "outcome"
PEER_NAMES = {"forest": "scikit-learn", "extra-trees": "scikit-learn", "boosting": "XGBoost", "mondrian": "river"}


class RiverMondrianForest:
    """river's Mondrian forest, with scikit-learn's calls. It wants features from 0 to 1, and none missing."""

    def fit(self, features: Any, target: Any) -> RiverMondrianForest:
        import numpy as np
        from river.forest import AMFClassifier

        self.model, self.feature_min = AMFClassifier(TREE_COUNTS["mondrian"], seed=0), np.nanmin(features, axis=0)
        self.feature_range = np.nanmax(features, axis=0) - self.feature_min
        for row, label in zip(self._iter_scaled_rows(features), target.tolist(), strict=True):
            self.model.learn_one(row, label)
        return self

    def predict(self, features: Any) -> list[Any]:
        return [self.model.predict_one(row) for row in self._iter_scaled_rows(features)]

    def _iter_scaled_rows(self, features: Any) -> Any:
        import numpy as np

        return (
            dict(enumerate(row)) for row in np.nan_to_num((features - self.feature_min) / self.feature_range).tolist()
        )


def create_estimator(model: str) -> Any:
    if model == "mondrian":
        return RiverMondrianForest()
    if model == "boosting":
        from xgboost import XGBClassifier

        return XGBClassifier(n_estimators=TREE_COUNTS[model], n_jobs=THREAD_COUNT)
    from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

    kind = RandomForestClassifier if model == "forest" else ExtraTreesClassifier
    return kind(TREE_COUNTS[model], n_jobs=THREAD_COUNT, random_state=0)


def read_encoded_csv(path: str | Path, categories: dict[str, Any] | None = None) -> tuple[Any, Any, dict[str, Any]]:
    """The features as numbers, the target's codes, and each text column's categories."""
    import pandas as pd

    table = pd.read_csv(path)
    if categories is None:
        categories = {name: pd.Index(table[name].dropna().unique()) for name in table.select_dtypes(exclude="number")}
    table = table.assign(**{name: known.get_indexer(table[name]) for name, known in categories.items()})
    return table.drop(columns=TARGET).to_numpy("float32"), table[TARGET].to_numpy(), categories


def describe_data(path: str) -> None:
    import pandas as pd

    pd.read_csv(path).info(show_counts=True)


def train_model(model: str, path: str, out: str) -> None:
    features, target, categories = read_encoded_csv(path)
    Path(out).write_bytes(pickle.dumps((create_estimator(model).fit(features, target), categories)))


def write_predictions(model: str, path: str, out: str) -> None:
    import pandas as pd

    fitted, categories = pickle.loads(Path(model).read_bytes())
    labels = categories[TARGET][fitted.predict(read_encoded_csv(path, categories)[0])]
    pd.DataFrame({TARGET: labels}).to_csv(out, index=False)


if __name__ == "__main__":
    sys.setrecursionlimit(10_000)  # river's trees are pickled node by node.
    {"data": describe_data, "train": train_model, "predict": write_predictions}[sys.argv[1]](*sys.argv[2:])
