"""The lattice engine, compared with scikit-learn and with single-subset runs."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor

from halo_rf.search import lattice
from halo_rf.search.efs import SearchSettings, search_subsets
from halo_rf.search.engines import fit_rows, predict_splits
from halo_rf.search.folds import make_folds, score_folds, split_holdout
from halo_rf.search.kernel import allocate_workspace
from halo_rf.search.workers import Parallel
from tests.search.factories import make_forest, make_halos

SERIAL = Parallel(workers=1)
SEEDS = st.integers(0, 2**32 - 1)
FORESTS = st.builds(
    make_forest,
    seed=SEEDS,
    n_estimators=st.integers(1, 4),
    max_depth=st.none() | st.integers(1, 12),
    min_samples_leaf=st.integers(1, 12),
    min_samples_split=st.integers(2, 30),
)
NODE_ATTRIBUTES = (
    "feature",
    "threshold",
    "impurity",
    "n_node_samples",
    "weighted_n_node_samples",
    "missing_go_to_left",
)


@st.composite
def draw_edge_case_halos(draw, feature_counts, min_halo_count):
    """Draw halos whose columns are continuous, discrete, constant, or equal up to rounding."""
    rng = np.random.default_rng(draw(SEEDS))
    count = draw(st.integers(min_halo_count, 20) | st.integers(min_halo_count, 200))
    y = rng.normal(13, 0.5, count)
    column_factories = {
        "continuous": lambda: y + rng.normal(0, 0.3, count),
        "rounded": lambda: np.round(y + rng.normal(0, 0.3, count), 1),
        "three values": lambda: rng.integers(-1, 2, count).astype(float),
        "constant": lambda: np.full(count, 10.0),
        "adjacent floats": lambda: 10 + 1e-6 * rng.integers(0, 9, count),
        "nearly equal": lambda: np.where(
            np.arange(count) % 3, y, 1e-7 * rng.uniform(0, count / 3, count)
        ),
    }
    keys = [draw(st.sampled_from(list(column_factories))) for _ in range(draw(feature_counts))]
    return pd.DataFrame({f"f{index}": column_factories[key]() for index, key in enumerate(keys)}), y


def assert_predictions_match_sklearn(x, y, forest):
    train_indices, validation_indices = split = split_holdout(np.arange(len(y)), 0.3)
    expected = (
        clone(forest)
        .fit(x.iloc[train_indices], y[train_indices])
        .predict(x.iloc[validation_indices])
    )
    actual = predict_splits(x, y, forest, [split], parallel=SERIAL)
    np.testing.assert_allclose(actual[validation_indices], expected, rtol=0, atol=1e-9)


@given(draw_edge_case_halos(st.just(1), min_halo_count=4), FORESTS)
def test_kernel_matches_sklearn_on_one_feature_for_any_hyperparameters(halos, forest):
    assert_predictions_match_sklearn(*halos, forest)


@settings(max_examples=15)
@given(draw_edge_case_halos(st.integers(2, 4), min_halo_count=10), FORESTS, SEEDS)
def test_kernel_scores_match_separate_runs_of_subsets(halos, forest, seed):
    x, y = halos
    table = search_subsets(x, y, forest, seed=seed, parallel=SERIAL).table.set_index("features")
    splits = make_folds(len(y), seed)
    for subset, actual in table.filter(like="mse_fold").iterrows():
        predicted = predict_splits(x[subset.split("+")], y, forest, splits, parallel=SERIAL)
        expected = score_folds(y, predicted, splits).fold_mse
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("seed", "min_samples_leaf"), [(0, 10), (1, 15), (2, 25)])
def test_kernel_matches_sklearn_on_multiple_features(seed, min_samples_leaf):
    forest = make_forest(seed, n_estimators=5, min_samples_leaf=min_samples_leaf)
    assert_predictions_match_sklearn(*make_halos(500, 4, seed), forest)


def test_kernel_supports_row_counts_beyond_16_bits():
    forest = make_forest(n_estimators=1, max_depth=6)
    assert_predictions_match_sklearn(*make_halos(170_000, 1), forest)


def test_lattice_engine_retries_after_workspace_overflow(monkeypatch):
    capacity_factors = []

    def record_allocation(fold, subset_count, capacity_factor):
        capacity_factors.append(capacity_factor)
        return allocate_workspace(fold, subset_count, capacity_factor)

    monkeypatch.setattr(lattice, "INITIAL_CAPACITY_FACTOR", 1)
    monkeypatch.setattr(lattice, "allocate_workspace", record_allocation)
    forest = make_forest(n_estimators=3, max_depth=None, min_samples_leaf=1, min_samples_split=2)
    assert_predictions_match_sklearn(*make_halos(2000, 1), forest)
    assert max(capacity_factors) > 1


@pytest.mark.parametrize("name", ["max_depth", "min_samples_leaf", "min_samples_split"])
def test_kernel_matches_sklearn_at_maximum_hyperparameter_value(name):
    forest = make_forest(n_estimators=2, **{name: 2**31 - 1})
    assert_predictions_match_sklearn(*make_halos(50, 1), forest)


def test_kernel_matches_sklearn_on_partly_constant_target():
    x, y = make_halos(400, 1)
    forest = make_forest(n_estimators=5, max_depth=None, min_samples_leaf=1)
    assert_predictions_match_sklearn(x, np.where(x["sm1"] < 11, 12.3, y), forest)


def test_lattice_engine_is_independent_of_batch_and_chunk_sizes(monkeypatch):
    x, y = make_halos(200, 5)
    expected = search_subsets(x, y, make_forest(n_estimators=7))
    monkeypatch.setattr(lattice, "MAX_PREDICTIONS", 1)
    monkeypatch.setattr(lattice, "MIN_BATCH_SIZE", 4)
    monkeypatch.setattr(lattice, "JOB_SECONDS", (0, 0))
    actual = search_subsets(x, y, make_forest(n_estimators=7))
    pd.testing.assert_frame_equal(actual.table, expected.table, check_exact=True)


def test_search_subsets_reproduces_127_reference_scores_on_tng100(real_data):
    directory = real_data / "TNG100-1-excerpt"
    sample = pd.read_csv(directory / "expected_sample.csv")
    expected = pd.read_csv(directory / "expected_efs.csv", index_col="features")
    result = search_subsets(sample.filter(like="sm"), sample["log_mhalo"].to_numpy(), make_forest())
    actual = result.table.set_index("features")
    assert len(actual) == 127
    np.testing.assert_allclose(actual.loc[expected.index, expected.columns], expected, atol=5e-4)


@pytest.mark.slow
def test_kernel_matches_sklearn_on_random_subsets_of_12_features():
    (x, y), forest = make_halos(1000, 12), make_forest()
    for actual in search_subsets(x, y, forest).table.sample(8, random_state=0).itertuples():
        feature_names = actual.features.split("+")
        loop_settings = SearchSettings(always=feature_names, engine="sklearn")
        expected = search_subsets(x[feature_names], y, forest, settings=loop_settings)
        assert actual.r2 == pytest.approx(expected.r2[0], abs=5e-4)


def flatten_tree(tree, node=0):
    """Return the attributes of each node in preorder, which is independent of node numbering."""
    values = [tree.value[node, 0, 0], *(getattr(tree, name)[node] for name in NODE_ATTRIBUTES)]
    left, right = tree.children_left[node], tree.children_right[node]
    return [values] if left < 0 else [values, *flatten_tree(tree, left), *flatten_tree(tree, right)]


def assert_forest_matches_sklearn(x, y, forest):
    actual, expected = fit_rows(x, y, forest), clone(forest).fit(x.to_numpy(), y)
    assert type(actual) is RandomForestRegressor and vars(actual).keys() == vars(expected).keys()
    assert actual.get_params() == expected.get_params()
    np.testing.assert_equal(actual.estimators_samples_, expected.estimators_samples_)
    np.testing.assert_allclose(actual.feature_importances_, expected.feature_importances_)
    for actual_tree, expected_tree in zip(actual.estimators_, expected.estimators_, strict=True):
        assert actual_tree.get_params() == expected_tree.get_params()
        assert actual_tree.get_depth() == expected_tree.get_depth()
        np.testing.assert_allclose(
            flatten_tree(actual_tree.tree_), flatten_tree(expected_tree.tree_), atol=1e-9
        )


@given(draw_edge_case_halos(st.just(1), min_halo_count=4), FORESTS)
def test_fit_forest_matches_sklearn_for_any_hyperparameters(halos, forest):
    assert_forest_matches_sklearn(*halos, forest)


def test_fit_forest_matches_sklearn_on_multiple_features(monkeypatch):
    monkeypatch.setattr(lattice, "JOB_SECONDS", (0, 0))
    forest = make_forest(n_estimators=5, min_samples_leaf=15)
    assert_forest_matches_sklearn(*make_halos(500, 4), forest)
