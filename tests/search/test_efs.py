from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.svm import SVR

from halo_rf.errors import InputError, Setting
from halo_rf.search.efs import SearchSettings, search_subsets, validate_search_size
from halo_rf.search.masks import encode_mask
from halo_rf.search.result import parse_subset
from halo_rf.search.workers import Parallel
from halo_rf.targets import Target
from tests.search.factories import make_forest, make_halos, make_linear, make_smooth

FOREST = make_forest(n_estimators=5)


def make_feature_names(count):
    return [f"sm{rank}" for rank in range(1, count + 1)]


@given(st.integers(1, 7), st.none() | st.integers(1, 8), st.sets(st.integers(0, 6)))
def test_enumerate_masks_matches_brute_force(feature_count, max_size, always_indices):
    feature_names = make_feature_names(feature_count)
    always = tuple(feature_names[index] for index in always_indices if index < feature_count)
    settings = SearchSettings(max_size=max_size, always=always)
    if len(always) > (max_size or feature_count):
        assert settings.count_subsets(feature_count) == 0
        return
    expected = sorted(
        encode_mask(subset, feature_names)
        for size in range(1, (max_size or feature_count) + 1)
        for subset in combinations(feature_names, size)
        if set(always) <= set(subset)
    )
    assert settings.enumerate_masks(feature_names).tolist() == expected
    assert settings.count_subsets(feature_count) == len(expected)


def test_search_subsets_ranks_subsets_overall_and_by_size():
    result = search_subsets(*make_halos(), FOREST)
    table, top_subsets = result.table, result.top(2)
    assert list(table)[:6] == ["features", "n_features", "r2", "r2_err", "rmse_dex", "r2_fold1"]
    assert table["r2"].is_monotonic_decreasing and len(table) == 15 and not result.is_pruned
    assert top_subsets["n_features"].tolist() == [1, 1, 2, 2, 3, 3, 4]
    assert top_subsets["rank"].tolist() == [1, 2, 1, 2, 1, 2, 1]
    assert top_subsets["features"][:2].tolist() == ["sm1", "sm2"]


def test_lattice_engine_matches_loop_engine():
    x, y = make_halos(feature_count=3)
    expected = search_subsets(x, y, FOREST, settings=SearchSettings(engine="sklearn"))
    pd.testing.assert_frame_equal(search_subsets(x, y, FOREST).table, expected.table, atol=1e-9)


@pytest.mark.parametrize("estimator", [FOREST, make_linear()])
def test_pruning_preserves_scores_of_remaining_subsets(estimator):
    x, y = make_halos()
    full_table = search_subsets(x, y, estimator).table.set_index("features")
    result = search_subsets(x, y, estimator, settings=SearchSettings(max_size=2, always=("sm3",)))
    assert result.is_pruned
    assert set(result.table["features"]) == {"sm3", "sm1+sm3", "sm2+sm3", "sm3+sm4"}
    actual = result.table.set_index("features")
    pd.testing.assert_frame_equal(actual, full_table.loc[actual.index], rtol=1e-12)


def test_pruning_allows_more_than_20_features():
    settings = SearchSettings(max_size=2)
    result = search_subsets(*make_halos(100, 40), make_forest(n_estimators=1), settings=settings)
    assert len(result.table) == 40 + 780


def test_context_columns_are_fitted_but_not_labelled():
    x, y = make_halos(feature_count=3)
    result = search_subsets(x, y, FOREST, context=["sm1"])
    reference = search_subsets(x, y, FOREST, settings=SearchSettings(always=("sm1",)))
    expected = reference.table.set_index("features")["r2"]["sm1+" + result.table["features"]]
    assert result.features == ("sm2", "sm3") and not result.is_pruned
    np.testing.assert_allclose(result.table["r2"], expected)


@pytest.mark.parametrize(
    ("feature_count", "settings", "estimator", "message"),
    [
        (21, SearchSettings(), make_forest(), r"2,097,151 subsets.*efs.max_size=3"),
        (21, SearchSettings(), make_smooth(), "all subsets of 20 features"),
        (17, SearchSettings(), SVR(), "subset by subset"),
        (1000, SearchSettings(max_size=1), make_forest(), "at most 62 features"),
        (7, SearchSettings(always=("sm9",)), make_forest(), "sm9, which is not among"),
        (7, SearchSettings(always=("sm1", "sm2"), max_size=1), make_forest(), "No subset"),
    ],
)
def test_validate_search_size_rejects_infeasible_search(
    feature_count, settings, estimator, message
):
    with pytest.raises(InputError, match=message):
        validate_search_size(make_feature_names(feature_count), settings, estimator)


def test_validate_search_size_error_includes_setting():
    with pytest.raises(InputError) as error:
        validate_search_size(make_feature_names(21), SearchSettings(), FOREST)
    assert error.value.message.settings == [Setting("efs.max_size", 3)]


def test_validate_search_size_accepts_maximum_size():
    for estimator in FOREST, make_smooth(), make_linear():
        validate_search_size(make_feature_names(20), SearchSettings(), estimator)
    validate_search_size(make_feature_names(21), SearchSettings(max_size=3), FOREST)
    validate_search_size(make_feature_names(21), SearchSettings(always=("sm1",)), FOREST)


def test_search_subsets_rejects_duplicate_columns_and_constant_target():
    x, y = make_halos()
    with pytest.raises(InputError, match="unique, non-empty strings"):
        search_subsets(x.rename(columns={"sm1": "sm2"}), y, FOREST)
    with pytest.raises(InputError, match="constant target"):
        search_subsets(x, np.full_like(y, 13.1), FOREST)


@pytest.mark.parametrize("estimator", [make_forest(n_estimators=40), make_smooth()])
def test_search_subsets_is_independent_of_thread_count(estimator, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 5)
    x, y = make_halos(2000, 2)
    expected, actual = (
        search_subsets(x, y, estimator, parallel=Parallel(workers=count)) for count in (1, 5)
    )
    pd.testing.assert_frame_equal(actual.table, expected.table, check_exact=True)


def test_search_subsets_reports_progress_from_zero_to_total():
    calls = []
    search_subsets(*make_halos(), FOREST, progress=lambda *call: calls.append(call))
    _, done, totals = zip(*calls, strict=True)
    assert done[0] == 0 and set(totals) == {done[-1]} and np.all(np.diff(done) > 0)


def test_search_subsets_accepts_arbitrary_feature_and_target_names():
    x, y = make_halos(feature_count=3)
    x.columns = feature_names = ["a+b", 'log(M*) "best"', "a"]
    result = search_subsets(x, y, make_linear(), target=Target(name="spin"))
    assert parse_subset(result.top(1)["features"].iloc[-1]) == tuple(feature_names)
    assert result.get_index("a+b") == result.get_index(["a+b"]) == result.get_index('"a+b"') == 0
    assert "rmse" in result.table and "spin" in repr(result) and len(repr(result)) < 120
    with pytest.raises(InputError, match="spin is missing"):
        search_subsets(x, y * np.nan, make_linear(), target=Target(name="spin"))
