"""The scikit-learn estimators. No other package of the project requires that library."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ImportError('the estimators need scikit-learn: install the extra, as in pip install ".[sklearn]"')
