"""Seeded tables with the structure of real ones.

Rows fall into clusters, and each cluster has one class, or a separate intercept and coefficients. Several clusters
share a class, so no linear model fits. A column is continuous, a small integer or binary, and three in ten carry no
information.
"""

import numpy as np
from numpy.typing import NDArray

from algorithms.tables.limits import MAX_CLASSES, MAX_FEATURES
from harness.datasets.dataset import Dataset, Floats
from harness.errors import InputError

_CLUSTERS_PER_CLASS = 4
_REGRESSION_CLUSTER_COUNT = 16
_CENTROID_STD = 1.5  # In units of the standard deviation within a cluster.
_UNINFORMATIVE_INDICES = (3, 6, 9)  # Positions among every ten columns.


def generate(rows: int, features: int, classes: int, seed: int, noise: float, missing: float) -> Dataset:
    """Draw a table. `classes=0` means regression.

    `noise` is the fraction of labels that are drawn again, or for regression the noise's standard deviation over the
    signal's. `missing` is the fraction of missing cells. Changing either leaves everything else as it was.
    """
    _validate_parameters(rows, features, classes, seed, noise, missing)
    parameter_rng, sample_rng, noise_rng, missing_rng = np.random.default_rng(seed).spawn(4)
    try:
        table = np.empty((rows, features))
    except MemoryError, ValueError:
        raise InputError(f"generated data: {rows:,} rows of {features:,} features do not fit in memory") from None

    cluster_count = classes * _CLUSTERS_PER_CLASS or _REGRESSION_CLUSTER_COUNT
    cluster_ids = sample_rng.permutation(np.arange(rows) % cluster_count)
    signal = parameter_rng.normal(size=cluster_count)[cluster_ids]
    for feature_index in range(features):
        latent = sample_rng.normal(size=rows)
        if feature_index % 10 not in _UNINFORMATIVE_INDICES:
            signal += parameter_rng.normal(scale=features**-0.5, size=cluster_count)[cluster_ids] * latent
            latent += parameter_rng.normal(scale=_CENTROID_STD, size=cluster_count)[cluster_ids]
        table[:, feature_index] = _transform_latent(latent, feature_index, parameter_rng)
        if missing:
            table[missing_rng.random(rows) < missing, feature_index] = np.nan

    target: NDArray[np.generic]
    if classes:
        target = np.where(noise_rng.random(rows) < noise, noise_rng.integers(classes, size=rows), cluster_ids % classes)
    else:
        target = (signal + noise * signal.std() * noise_rng.normal(size=rows)).astype(np.float32)
    settings = {
        "rows": rows,
        "features": features,
        "classes": classes,
        "seed": seed,
        "noise": noise,
        "missing": missing,
    }
    return Dataset(
        table,
        target.astype(np.float64),
        tuple(f"x{feature_index}" for feature_index in range(features)),
        tuple(map(str, range(classes))),
        {"generator": "clusters"} | {key: str(value) for key, value in settings.items()},
    )


def _transform_latent(latent: Floats, feature_index: int, parameter_rng: np.random.Generator) -> NDArray[np.float32]:
    """Of every four columns, two are continuous, one is an integer from 0 to 15 and one is binary."""
    if feature_index % 4 == 2:
        return np.clip(np.floor(2 * latent + 8), 0, 15).astype(np.float32)
    if feature_index % 4 == 1:
        return (latent > parameter_rng.uniform(-1, 2)).astype(np.float32)
    return (latent * parameter_rng.uniform(1, 100) + parameter_rng.uniform(-100, 100)).astype(np.float32)


def _validate_parameters(rows: int, features: int, classes: int, seed: int, noise: float, missing: float) -> None:
    max_noise = 1 if classes else 1e6
    for key, value, is_valid, rule in (
        ("features", features, 1 <= features <= MAX_FEATURES, f"from 1 to {MAX_FEATURES:,}"),
        ("classes", classes, classes == 0 or 2 <= classes <= MAX_CLASSES, f"0 (regression) or 2 to {MAX_CLASSES:,}"),
        ("rows", rows, rows >= max(classes, 2), f"at least {max(classes, 2)}"),
        ("seed", seed, seed >= 0, "at least 0"),
        ("noise", noise, 0 <= noise <= max_noise, f"from 0 to {max_noise:,.0f}"),
        ("missing", missing, 0 <= missing < 1, "at least 0 and less than 1"),
    ):
        if not is_valid:
            raise InputError(f"generated data: {key} is {value}, and must be {rule}")
