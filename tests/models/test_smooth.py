import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import halo_rf
from halo_rf.models.estimators import get_predict_function, resolve_estimator

LEVEL_COUNTS = st.lists(st.sampled_from([1, 2, 3, 1000]), min_size=1, max_size=4)


@given(st.integers(0, 999), LEVEL_COUNTS, st.integers(2, 6))
def test_smooth_predictor_matches_pipeline_inside_and_outside_range(seed, level_counts, n_knots):
    rng = np.random.default_rng(seed)
    x = 10 + rng.integers(0, level_counts, (80, len(level_counts))) / level_counts
    pipeline = resolve_estimator("smooth", n_knots=n_knots).build(0)
    pipeline.fit(x, np.sin(3 * x).sum(axis=1) + rng.normal(0, 0.1, 80))
    points = np.vstack([x, rng.uniform(8, 13, x.shape)])
    expected = pipeline.predict(points)
    pipeline.predict = None  # the fast path must not call it
    np.testing.assert_allclose(get_predict_function(pipeline)(points), expected, atol=1e-9)


def compute_rmse(sample, features, model):
    return halo_rf.fit(sample, features, model).card.rmse_dex


def test_smooth_meets_rmse_bounds_for_members_inside_true_radius(excerpt):
    sample = halo_rf.select_sample(excerpt)
    assert compute_rmse(sample, "top7", "smooth") <= 0.098
    assert compute_rmse(sample, "all_members", "smooth") <= 0.060


def test_smooth_meets_rmse_bound_for_members_in_cylinder(excerpt):
    noiseless_settings = {"mass_limit": 6, "noise_dex": 0}
    samples = [
        halo_rf.select_sample(excerpt, "survey", centres="halos", axis=axis, **noiseless_settings)
        for axis in "xyz"
    ]
    assert np.mean([compute_rmse(sample, "all_members", "smooth") for sample in samples]) <= 0.110


def test_smooth_is_no_worse_than_forest_with_noise(excerpt):
    samples = [
        halo_rf.select_sample(excerpt, "survey", centres="halos", seed=seed) for seed in range(5)
    ]
    smooth_rmse, forest_rmse = (
        np.mean([compute_rmse(sample, "all_members", model) for sample in samples])
        for model in ("smooth", "forest")
    )
    assert smooth_rmse <= forest_rmse


@pytest.mark.parametrize(
    ("model", "min_bias", "max_bias"), [("smooth", -0.2, 0.2), ("forest", -1, -0.5)]
)
def test_smooth_extrapolates_and_forest_does_not(excerpt, model, min_bias, max_bias):
    sample = halo_rf.select_sample(excerpt)
    x, y = sample.features([f"sm{rank}" for rank in range(1, 8)]).to_numpy(), sample.log_mhalo
    regressor = resolve_estimator(model).build(0).fit(x[y < 13.5], y[y < 13.5])
    assert min_bias < np.mean(regressor.predict(x[y > 13.8]) - y[y > 13.8]) < max_bias
