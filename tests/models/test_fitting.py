"""Cross-validation, tuning and the final fit of a Problem."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.svm import SVR

import halo_rf
from halo_rf.config import load_preset
from halo_rf.errors import InputError
from halo_rf.models import fitting
from halo_rf.models.estimators import resolve_estimator
from halo_rf.models.fitting import Problem, build_tuning_grid
from halo_rf.search.efs import SearchSettings
from halo_rf.search.tune import TuneSettings

FEATURE_NAMES = ["sm1", "sm2", "sm7"]
FOREST = resolve_estimator("forest", n_estimators=8)


@pytest.fixture(scope="module")
def sample(small_mock):
    return halo_rf.select_sample(small_mock)


def make_settings(**grid):
    return TuneSettings.parse(load_preset("tuning", "default", grid=grid))


@pytest.mark.parametrize("name", ["forest", "smooth", "boosting"])
def test_default_grid_contains_default_hyperparameters(name):
    estimator = resolve_estimator(name)
    for hyperparameter, values in build_tuning_grid(estimator, make_settings()).items():
        assert estimator.params[hyperparameter] in values


def test_grid_overrides_replace_add_and_remove_entries():
    overrides = {"max_depth": [3, None], "max_features": [1], "min_samples_split": None}
    grid = build_tuning_grid(FOREST, make_settings(**overrides))
    assert list(grid) == ["n_estimators", "max_depth", "min_samples_leaf", "max_features"]
    assert (grid["max_depth"], repr(grid["max_features"])) == ([3, None], "[1.0]")


@pytest.mark.parametrize(
    "grid", [{"max_depth": []}, {"max_depth": 3}, {"min_samples_split": [1]}, {"depth": [3]}]
)
def test_invalid_grid_is_rejected_with_its_key(grid):
    with pytest.raises(InputError, match=rf"tune\.grid\.{next(iter(grid))}"):
        build_tuning_grid(FOREST, make_settings(**grid))


def test_estimator_without_default_grid_requires_explicit_grid(sample):
    problem = Problem(sample, FEATURE_NAMES, resolve_estimator(SVR()))
    with pytest.raises(InputError, match=r"tune\.grid\.NAME"):
        problem.tune(make_settings(), holdout=0.2)
    tuning = problem.tune(make_settings(C=[1e-4, 1]), holdout=0.2)
    assert tuning.best.params["C"] == 1 and len(repr(tuning.best)) < 125
    with pytest.raises(InputError, match=r"tuning\.best"):
        halo_rf.fit(sample, FEATURE_NAMES, tuning)
    assert halo_rf.fit(sample, FEATURE_NAMES, tuning.best).estimator.C == 1


def test_holdout_differs_from_folds_and_is_excluded_from_tuning_for_every_seed(sample):
    linear = resolve_estimator("linear")
    problem = Problem(sample, FEATURE_NAMES, linear)
    _, holdout_indices = problem.split_holdout(0.2)
    _, predicted = problem.predict_holdout(0.2)
    out_of_fold = problem.cross_validate().predicted
    assert not np.isclose(predicted, out_of_fold[holdout_indices], rtol=0, atol=1e-9).any()
    for seed in (0, 1):
        problem = Problem(sample, FEATURE_NAMES, linear, seed)
        tuning = problem.tune(make_settings(fit_intercept=[True]), holdout=0.2)
        assert sorted([*tuning.row_indices, *holdout_indices]) == list(range(len(sample)))


def test_fit_model_reuses_search_predictions(sample, monkeypatch):
    problem = Problem(sample, FEATURE_NAMES, FOREST)
    search = problem.search_subsets(SearchSettings())
    subset_problem = problem.with_features(FEATURE_NAMES[::2])
    expected = subset_problem.cross_validate().predicted
    fitted_sizes, original_fit = [], RandomForestRegressor.fit

    def record_fit(forest, x, y):
        fitted_sizes.append((forest.n_estimators, forest.max_depth))
        return original_fit(forest, x, y)

    monkeypatch.setattr(RandomForestRegressor, "fit", record_fit)
    monkeypatch.setattr(fitting, "predict_splits", None)
    model, validation = subset_problem.fit_model(search=search)
    np.testing.assert_array_equal(validation.predicted, expected)
    assert fitted_sizes == [(1, 1)] and len(model.estimator.estimators_) == 8


def test_search_predictions_are_not_reused_when_training_rows_are_subsampled(sample):
    problem = Problem(sample.with_provenance(max_fit_halos=100), FEATURE_NAMES, FOREST)
    actual = problem.cross_validate(search=problem.search_subsets(SearchSettings()))
    np.testing.assert_array_equal(actual.predicted, problem.cross_validate().predicted)
