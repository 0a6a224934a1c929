import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.svm import SVR

from halo_rf.errors import InputError
from halo_rf.search import gram
from halo_rf.search.efs import SearchSettings, search_subsets
from halo_rf.search.engines import fit_rows, predict_splits, select_engine
from halo_rf.search.folds import make_folds
from tests.search.factories import make_forest, make_halos, make_linear, make_smooth


@pytest.mark.parametrize(
    "estimator", [make_linear(), make_smooth(), make_forest(n_estimators=3, max_features="sqrt")]
)
def test_predict_splits_matches_cross_val_predict(estimator):
    x, y = make_halos()
    splits = make_folds(len(y), 3)
    expected = cross_val_predict(estimator, x.to_numpy(), y, cv=splits)
    np.testing.assert_allclose(predict_splits(x, y, estimator, splits), expected, atol=1e-9)


def test_predict_splits_accepts_unsorted_partial_split():
    x, y = make_halos(1000, 1)
    shuffled_indices = np.random.default_rng(0).permutation(1000)
    train_indices, validation_indices, unused_indices = np.split(shuffled_indices, [100, 900])
    forest = make_forest(n_estimators=5)
    actual = predict_splits(x, y, forest, [(train_indices, validation_indices)])
    expected = (
        clone(forest)
        .fit(x.iloc[train_indices], y[train_indices])
        .predict(x.iloc[validation_indices])
    )
    np.testing.assert_allclose(actual[validation_indices], expected, rtol=0, atol=1e-9)
    assert np.isnan(actual[unused_indices]).all()


@pytest.mark.parametrize("feature_count", [63, 64, 70])
def test_predict_splits_accepts_more_columns_than_mask_bits(feature_count):
    x, y = make_halos(100, feature_count)
    x.iloc[:, :-1] = 0
    actual, expected = (
        predict_splits(columns, y, make_forest(n_estimators=2), make_folds(100, 0))
        for columns in (x, x.iloc[:, -1:])
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_predict_splits_rejects_non_finite_value(value):
    x, y = make_halos()
    x.loc[7, "sm2"] = value
    with pytest.raises(InputError, match="sm2 is missing or infinite for 1 of 300"):
        predict_splits(x, y, make_forest(), make_folds(len(y), 0))


def test_predict_splits_rejects_target_length_mismatch():
    x, y = make_halos()
    with pytest.raises(InputError, match="one value of log_mhalo for each row"):
        predict_splits(x, y[1:], make_forest(), make_folds(len(y), 0))


def test_fit_rows_rejects_value_beyond_float32_range():
    x, y = make_halos()
    with pytest.raises(InputError, match=r"sm2 reaches 1e\+300.*logarithm"):
        fit_rows(x.assign(sm2=1e300), y, make_forest())


@pytest.mark.parametrize(
    ("estimator", "log_offset"), [(make_linear(), 1), (make_forest(n_estimators=5), -22)]
)
def test_validate_scales_rejects_column_that_estimator_would_ignore(estimator, log_offset):
    x, y = make_halos(feature_count=2)
    linear_x = x.assign(sm1=10 ** (x["sm1"] + log_offset))
    for function in (search_subsets, fit_rows):
        with pytest.raises(InputError, match=r"^sm1 .*logarithm"):
            function(linear_x, y, estimator)
    log_x = linear_x.assign(sm1=np.log10(linear_x["sm1"]))
    assert search_subsets(log_x, y, estimator).r2.min() > 0.6
    assert search_subsets(linear_x, y, make_smooth()).r2[1] > 0.6


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (RandomForestRegressor(random_state=1, n_jobs=2), "lattice"),
        (RandomForestRegressor(random_state=1, max_features=None), "lattice"),
        (RandomForestRegressor(random_state=1, max_features=1), "loop"),
        (RandomForestRegressor(random_state=1, min_samples_leaf=0.1), "loop"),
        (RandomForestRegressor(random_state=1, bootstrap=False), "loop"),
        (RandomForestRegressor(random_state=1, monotonic_cst=np.ones(3)), "loop"),
        (RandomForestRegressor(), "loop"),
        (ExtraTreesRegressor(random_state=1, bootstrap=True), "loop"),
        (LinearRegression(), "gram"),
        (LinearRegression(positive=True), "loop"),
        (make_smooth(n_knots=6), "gram"),
        (make_smooth(ridgecv__cv=3), "loop"),
        (make_smooth(featureunion__splines__degree=2), "loop"),
    ],
)
def test_select_engine_falls_back_to_loop_for_unsupported_parameters(estimator, expected):
    assert select_engine(estimator, 3, is_search=True) == expected


def assert_matches_loop_engine(x, y, estimator, atol, always=(), **options):
    actual, expected = (
        search_subsets(
            x, y, estimator, settings=SearchSettings(always=always, engine=engine), **options
        )
        for engine in ("auto", "sklearn")
    )
    np.testing.assert_allclose(actual.r2, expected.r2, rtol=0, atol=atol)


@settings(max_examples=12)
@given(
    st.integers(0, 999),
    st.lists(st.sampled_from([1, 2, 5, 1000]), min_size=2, max_size=2),
    st.sampled_from([make_linear(), make_smooth(), make_smooth(n_knots=2, product_weight=0)]),
)
def test_gram_engine_matches_loop_on_discrete_and_collinear_columns(seed, level_counts, estimator):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(10 + rng.integers(0, level_counts, (80, 2)) / level_counts, columns=["a", "b"])
    y = np.sin(3 * x).sum(axis=1).to_numpy() + rng.normal(0, 0.1, 80)
    assert_matches_loop_engine(x.assign(gap=x["a"] - x["b"]), y, estimator, atol=1e-6)


def test_gram_engine_is_close_to_loop_with_approximate_leverage():
    x, y = make_halos(4 * gram.EXACT_ROW_COUNT)
    assert_matches_loop_engine(x, y, make_smooth(), atol=2e-4, context=["sm4"])


def test_gram_engine_supports_20_features():
    x, y = make_halos(feature_count=20)
    assert_matches_loop_engine(x, y, make_smooth(), atol=1e-6, always=tuple(x.columns[1:]))


def test_loop_engine_converts_value_error_to_input_error():
    with pytest.raises(InputError, match=r"KNeighborsRegressor cannot be used on 24 halos"):
        search_subsets(*make_halos(30), KNeighborsRegressor(n_neighbors=25))


def test_loop_engine_propagates_convergence_warning():
    with pytest.warns(ConvergenceWarning):
        search_subsets(*make_halos(feature_count=2), SVR(max_iter=2))
