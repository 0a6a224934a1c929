"""The coverage of a regressor's intervals."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import halo_rf
from halo_rf.models.estimators import resolve_estimator
from halo_rf.models.fitting import Problem
from halo_rf.models.intervals import (
    Conditions,
    Intervals,
    cross_validate_intervals,
    tabulate_coverage,
)
from halo_rf.models.model import build_conditions
from halo_rf.search.folds import make_folds, subsample_by_bin

TOP7 = [f"sm{rank}" for rank in range(1, 8)]


def test_intervals_follow_heteroscedastic_errors():
    rng = np.random.default_rng(0)
    predicted = rng.uniform(12, 14, 20_000)
    true_values = predicted + rng.normal(0, 0.1 * (predicted - 11))
    intervals = Intervals.calibrate(Conditions(predicted), true_values)
    estimates = intervals.predict(Conditions(np.array([12.2, 13.8])))
    lo68, hi68, lo95, hi95 = estimates.bounds.T
    assert (hi68 - lo68) / 2 == pytest.approx([0.12, 0.28], rel=0.08)
    assert (hi95 - lo95) / 2 == pytest.approx([0.235, 0.55], rel=0.08)
    expected = np.hypot([0.12, 0.28], 0.2)
    assert estimates.add_variance(0.2**2).half_width == pytest.approx(expected, rel=0.08)


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(16, 300), st.sampled_from([1, 2, 1000]), st.booleans())
def test_bounds_are_finite_and_nested(seed, halo_count, distinct_count, is_survey):
    rng = np.random.default_rng(seed)
    predicted = 12 + rng.integers(0, distinct_count, halo_count) / distinct_count
    covariates = (rng.integers(1, 12, halo_count), np.full(halo_count, 9.0)) if is_survey else ()
    true_values = predicted + rng.normal(rng.normal(0, 0.3), 0.1, halo_count)
    intervals = Intervals.calibrate(Conditions(predicted, *covariates), true_values)
    new_estimates = predicted + rng.normal(0, 2, halo_count)
    lo68, hi68, lo95, hi95 = intervals.predict(Conditions(new_estimates, *covariates)).bounds.T
    assert (np.diff([lo95, lo68, new_estimates, hi68, hi95], axis=0) >= 0).all()
    assert 0 < (hi95 - lo95).min() <= (hi95 - lo95).max() < 20


@given(st.integers(0, 999))
def test_subsample_by_bin_retains_every_rare_group(seed):
    estimates = 11 + np.random.default_rng(seed).exponential(0.4, 30_000)
    row_indices = subsample_by_bin(estimates, 3000, seed)
    assert len(row_indices) == pytest.approx(3000, rel=0.1)
    assert set(np.flatnonzero(estimates > 13.5)) <= set(row_indices)


@pytest.mark.parametrize("estimator_name", ["forest", "smooth"])
def test_coverage_is_nominal_on_excerpt(excerpt, estimator_name):
    sample = halo_rf.select_sample(excerpt)
    true_values = sample.log_mhalo
    predicted = Problem(sample, TOP7, resolve_estimator(estimator_name)).cross_validate().predicted
    estimates = cross_validate_intervals(
        Conditions(predicted), true_values, make_folds(len(true_values), 0)
    )
    overall_row = tabulate_coverage(true_values, estimates, sample.members.counts).iloc[0]
    assert [overall_row["coverage68"], overall_row["coverage95"]] == pytest.approx(
        [0.68, 0.95], abs=0.05
    )


def test_coverage_of_table_model_holds_in_each_richness_class(real_data):
    columns = {"group": "CentralGalaxyIndex", "stellar_mass": "StellarMass"}
    sage = halo_rf.load_catalog(
        "table",
        path=real_data / "sage-mini-millennium" / "galaxies.csv",
        columns=columns | {"halo_mass": "CentralMvir"},
        units=dict.fromkeys(["stellar_mass", "halo_mass"], "1e10_msun_h"),
        h=0.73,
    )
    model = halo_rf.fit(halo_rf.select_sample(sage, min_members=1), "central", "smooth")
    masses = halo_rf.predict(model, sage).assign(true_mass=sage.halos["log_mhalo"]).dropna()
    assert (masses["sigma_sys"] == 0).all()
    is_covered = masses["true_mass"].between(masses["lo68"], masses["hi68"])
    class_coverage = is_covered.groupby(np.digitize(masses["n_members"], [2, 7])).mean()
    assert len(class_coverage) == 3
    assert class_coverage.between(0.6, 0.87).all(), class_coverage


@pytest.mark.slow
@pytest.mark.parametrize("estimator_name", ["smooth", "forest"])
@pytest.mark.parametrize(
    ("selection", "features", "overrides"),
    [
        ("paper", "top7", {}),
        ("survey", "top7", {}),
        ("survey", "all_members", {"mass_limit": [9, 10.5]}),
    ],
)
def test_coverage_is_nominal_on_independent_mock(estimator_name, selection, features, overrides):
    train, test = (
        halo_rf.select_sample(halo_rf.load_catalog(seed=seed), selection, seed=seed, **overrides)
        for seed in (0, 1)
    )
    model = halo_rf.fit(train, features, estimator_name)
    predicted = model.estimator.predict(test.compute_inputs(model.card.features).to_numpy())
    estimates = model.intervals.predict(build_conditions(test, predicted))
    table = tabulate_coverage(test.log_mhalo, estimates, test.members.counts)
    coverage_errors = (table[["coverage68", "coverage95"]] - [0.68, 0.95]).abs().to_numpy()
    assert len(table) == (7 if selection == "survey" else 5)
    assert coverage_errors[0].max() <= 0.02
    assert coverage_errors.max() <= 0.05
