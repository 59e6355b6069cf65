"""Timing the fit of a forest with scikit-learn's interface. Both environments use it."""

import time
from importlib import import_module
from types import SimpleNamespace
from typing import Any


def fit_estimator(module_name: str, problem: SimpleNamespace, **parameters: Any) -> tuple[float, Any]:
    """Return the time to fit the module's random forest, and its predictions for the held-out rows."""
    library = import_module(module_name)
    estimator_class = library.RandomForestClassifier if problem.classes else library.RandomForestRegressor
    model = estimator_class(
        n_estimators=problem.trees,
        max_features=problem.candidates,
        n_jobs=problem.threads,
        random_state=0,
        **parameters,
    )
    started_s = time.perf_counter()
    model.fit(problem.features, problem.target)
    return time.perf_counter() - started_s, model.predict(problem.held_out)
