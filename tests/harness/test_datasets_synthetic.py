import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, RidgeClassifier

from harness.datasets import generate
from harness.errors import InputError


def generate_table(**changes):
    return generate(**{"rows": 4000, "features": 12, "classes": 3, "seed": 1, "noise": 0.0, "missing": 0.0} | changes)


def test_the_seed_fixes_the_table():
    assert_array_equal(generate_table().features, generate_table().features)
    assert_array_equal(generate_table().target, generate_table().target)
    assert not np.array_equal(generate_table().features, generate_table(seed=2).features)
    assert generate_table().source["seed"] == "1"


@pytest.mark.parametrize("classes", [0, 3])
def test_values_are_exact_in_float32(classes):
    dataset = generate_table(classes=classes, noise=0.1, missing=0.1)
    assert dataset.features.shape == (4000, 12)
    assert len(dataset.classes) == classes
    for values in (dataset.features, dataset.target):
        assert values.dtype == np.float64
        assert_array_equal(values, values.astype(np.float32))


def test_columns_are_continuous_small_integer_and_binary():
    distinct_counts = np.array([len(np.unique(column)) for column in generate_table().features.T])
    assert [
        (distinct_counts == 2).sum(),
        ((distinct_counts > 2) & (distinct_counts <= 16)).sum(),
        (distinct_counts > 3900).sum(),
    ] == [3, 3, 6]


def test_every_class_appears_even_in_the_smallest_table():
    assert sorted(generate_table(rows=5, classes=5, features=1).target) == [0, 1, 2, 3, 4]


def test_noise_redraws_that_fraction_of_labels_and_nothing_else():
    noisy = generate_table(noise=0.3)
    assert_array_equal(noisy.features, generate_table().features)
    # A redrawn label stays the same one time in three.
    assert (noisy.target != generate_table().target).mean() == pytest.approx(0.2, abs=0.02)


def test_regression_noise_is_relative_to_the_signal():
    signal = generate_table(classes=0).target
    assert (generate_table(classes=0, noise=0.5).target - signal).std() / signal.std() == pytest.approx(0.5, abs=0.02)


def test_missing_sets_that_fraction_of_cells_to_nan_and_nothing_else():
    with_missing = generate_table(missing=0.25)
    present = ~np.isnan(with_missing.features)
    assert present.mean() == pytest.approx(0.75, abs=0.01)
    assert_array_equal(with_missing.features[present], generate_table().features[present])
    assert_array_equal(with_missing.target, generate_table().target)


@pytest.mark.parametrize(
    ("classes", "forest", "linear"),
    [(3, RandomForestClassifier, RidgeClassifier), (0, RandomForestRegressor, LinearRegression)],
)
def test_a_forest_learns_what_a_linear_model_cannot(classes, forest, linear):
    dataset = generate_table(classes=classes)
    forest_score, linear_score = (
        model.fit(dataset.features[:3000], dataset.target[:3000]).score(dataset.features[3000:], dataset.target[3000:])
        for model in (forest(10, random_state=0), linear())
    )
    assert forest_score > max(0.5, linear_score + 0.1)


@pytest.mark.parametrize(
    ("key", "value"),
    [("rows", 2), ("features", 0), ("classes", 1), ("seed", -1), ("noise", 1.5), ("noise", np.nan), ("missing", 1)],
)
def test_a_bad_setting_is_named(key, value):
    with pytest.raises(InputError, match=f"{key} is {value}, and must be"):
        generate_table(**{key: value})
