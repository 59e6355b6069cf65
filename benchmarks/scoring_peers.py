"""One ensemble in each library that benchmarks/scoring.py times. Each peer returns a call that scores the rows.

Whatever a library can prepare beforehand, of the model or of the rows, is prepared here and so is not timed.
"""

import json
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import daal4py
import numpy as np
import tl2cgen
import treelite
import xgboost
from numpy.typing import NDArray
from peer_process import call_peer, time_peer_call

from algorithms import Forest
from algorithms.trees.decision_tree import DecisionTree

MAX_COMPILED_LINES = 100_000
"""Beyond this, gcc takes minutes over tl2cgen's code, which has a line for each node and for each class of a leaf."""


class ScoringCase(NamedTuple):
    source: Any
    """XGBoost's estimator, or scikit-learn-intelex's forest, which scores with daal4py's library."""
    reference_model: Any
    """The same, but scikit-learn's own forest in place of intelex's."""
    forest: Forest
    rows: NDArray[np.float32]
    thread_count: int
    cache_stem: Path
    """For the files that are worth keeping between runs."""

    @property
    def is_boosted(self) -> bool:
        return isinstance(self.source, xgboost.XGBModel)


ScoringCall = Callable[[], Any]


class PeerCall(NamedTuple):
    """A call in the peers' own environment. It is timed there, so the transfers do not count."""

    name: str

    def __call__(self) -> Any:
        return call_peer(self.name)

    def measure_time_s(self) -> float:
        return time_peer_call(self.name)[1]


def prepare_daal4py(case: ScoringCase) -> ScoringCall:
    daal4py.daalinit(case.thread_count)
    model = (
        daal4py.mb.convert_model(case.source) if case.is_boosted else case.source.set_params(n_jobs=case.thread_count)
    )
    return lambda: (model.predict_proba if case.forest.classes else model.predict)(case.rows)


def prepare_xgboost(case: ScoringCase) -> ScoringCall:
    booster = case.source.get_booster() if case.is_boosted else _convert_to_booster(case.forest)
    booster.set_param({"nthread": case.thread_count})
    return lambda: booster.inplace_predict(case.rows)


def prepare_tl2cgen(case: ScoringCase) -> ScoringCall | None:
    outputs = 1 if case.is_boosted else case.forest.classes or 1
    if sum(len(tree.feature) for tree in case.forest) * (1 + outputs) // 2 > MAX_COMPILED_LINES:
        return None
    if not (library := case.cache_stem.with_suffix(".so")).exists():
        if case.is_boosted:
            model = treelite.frontend.from_xgboost(case.source.get_booster())
        else:
            model = treelite.sklearn.import_model(case.reference_model)
        tl2cgen.export_lib(model, "gcc", library, {"parallel_comp": 16, "quantize": 1}, nthread=1)
    predictor = tl2cgen.Predictor(library, nthread=case.thread_count)
    rows = tl2cgen.DMatrix(case.rows.astype(predictor.threshold_type), dtype=predictor.threshold_type)
    return lambda: predictor.predict(rows)


def prepare_ydf(case: ScoringCase) -> ScoringCall:
    forest, trees, start = case.forest, list(case.forest), None
    if case.is_boosted:
        start = [*map(float, trees.pop(0).vote_value if forest.combination.float32 else forest.combination.start)]
    plain_trees = [
        SimpleNamespace(
            feature=tree.feature,
            left=tree.left,
            thresholds=_compute_min_right_values(tree),
            votes=_densify_votes(tree, forest.classes or 1),
        )
        for tree in trees
    ]
    ensemble = SimpleNamespace(trees=plain_trees, classes=forest.classes, start=start)
    call_peer(
        "with_ydf.prepare_scoring",
        ensemble,
        case.rows,
        str(case.cache_stem.with_suffix(".ydf").resolve()),
        case.thread_count,
    )
    return PeerCall("with_ydf.score_rows")


def _densify_votes(tree: DecisionTree, outputs: int) -> NDArray[np.float64]:
    votes = np.zeros((len(tree.feature), outputs))
    votes[np.repeat(np.arange(len(votes)), np.diff(tree.first_vote)), tree.vote_output] = tree.vote_value
    return votes


def _compute_min_right_values(tree: DecisionTree) -> list[float]:
    """Among float32 values."""
    nearest = tree.threshold.astype(np.float32)
    return np.where(nearest > tree.threshold, nearest, np.nextafter(nearest, np.float32(np.inf))).tolist()


def _convert_to_booster(forest: Forest) -> xgboost.Booster:
    """A forest's mean is a regression with a target for each class, and with a vector in each leaf."""
    outputs, trees = forest.classes or 1, []
    sample = xgboost.DMatrix(np.zeros((2, forest.features)), np.zeros((2, outputs)))
    options = {"base_score": 0, "multi_strategy": "multi_output_tree" if forest.classes else "one_output_per_tree"}
    stored = json.loads(xgboost.train(options, sample, 1).save_raw("json"))
    model = stored["learner"]["gradient_booster"]["model"]
    for index, tree in enumerate(forest):
        votes, inner, count = _densify_votes(tree, outputs) / forest.trees, tree.feature >= 0, len(tree.feature)
        arrays = {
            "left_children": np.where(inner, tree.left, -1),
            "right_children": np.where(inner, tree.left + 1, (~inner).cumsum() - 1 if forest.classes else -1),
            "parents": np.append(-1 if forest.classes else 2**31 - 1, np.flatnonzero(inner).repeat(2)),
            "split_indices": tree.feature.clip(0),
            "split_conditions": np.where(inner, _compute_min_right_values(tree), votes[:, 0]),
            "base_weights": votes.ravel(),
        }
        arrays |= dict.fromkeys(["default_left", "split_type"], np.zeros(count, int))
        arrays |= dict.fromkeys(["loss_changes", "sum_hessian"], np.ones(count))
        arrays |= {"leaf_weights": votes[~inner].ravel()} if forest.classes else {}
        tree_fields = {"id": index, "tree_param": model["trees"][0]["tree_param"] | {"num_nodes": str(count)}}
        trees.append(model["trees"][0] | tree_fields | {name: array.tolist() for name, array in arrays.items()})
    model |= {"trees": trees, "tree_info": [0] * len(trees), "iteration_indptr": list(range(len(trees) + 1))}
    model["gbtree_model_param"]["num_trees"] = str(len(trees))
    return xgboost.Booster(model_file=bytearray(json.dumps(stored).encode()))


PEERS = {"ydf": prepare_ydf, "daal4py": prepare_daal4py, "tl2cgen": prepare_tl2cgen, "xgboost": prepare_xgboost}
