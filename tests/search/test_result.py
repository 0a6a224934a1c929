from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halo_rf.errors import InputError
from halo_rf.search.efs import SearchSettings, search_subsets
from halo_rf.search.result import format_subset, parse_subset
from halo_rf.search.workers import Parallel
from tests.search.factories import make_forest, make_halos, make_linear

FOREST = make_forest(n_estimators=30)
SERIAL = Parallel(workers=1)
TRIAL_COUNT, NOMINAL_RATE = 500, 0.05


def make_proxies(rng, halo_count, scatters):
    """Return an independent measurement of the target for each of `scatters`, and the target."""
    y = rng.normal(13, 0.4, halo_count)
    columns = {f"f{index}": rng.normal(y, scatter) for index, scatter in enumerate(scatters)}
    return pd.DataFrame(columns), y


@pytest.fixture(scope="module")
def result():
    """A search of two informative features, one of noise, and a copy of the first."""
    x, y = make_proxies(np.random.default_rng(0), 1500, [0.15, 0.15, 100])
    return search_subsets(x.assign(copy=x["f0"]), y, FOREST)


def test_ties_is_consistent_with_table(result):
    ties = result.ties()
    shared_columns = ["features", "n_features", "rank", "r2"]
    pd.testing.assert_frame_equal(ties[shared_columns], result.top(40)[shared_columns])
    by_size = ties.groupby("n_features")
    expected_deltas = ties["r2"] - by_size["r2"].transform("max")
    np.testing.assert_allclose(ties["delta_r2"], expected_deltas, atol=1e-12)
    np.testing.assert_allclose(by_size["win_rate"].sum(), 1)
    assert by_size["tied_with_best"].first().all()
    assert ties["tied_with_best"].equals(-ties["delta_r2"] <= ties["tie_margin"])


@given(st.lists(st.text('ab+" \n', min_size=1), min_size=1))
def test_parse_subset_inverts_format_subset(feature_names):
    assert parse_subset(format_subset(feature_names)) == tuple(feature_names)


def test_tie_margin_is_unaffected_by_clearly_worse_subsets():
    x, y = make_proxies(np.random.default_rng(0), 1000, [0.2, 0.2] + [1] * 20)
    ties = search_subsets(x, y, make_linear(), settings=SearchSettings(max_size=1)).ties()
    assert ties["tied_with_best"].sum() == 2
    assert ties["tie_margin"][1] / ties["delta_err"][1] == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize(
    ("scatters", "expected_outcome"),
    [([0.2, 0.2, 1, 0.2], "best"), ([0.2] * 4, "tied"), ([0.2, 0.2, 0.2, 1], "beaten")],
)
def test_best_triple_outcome_compares_delta_r2_with_margin(scatters, expected_outcome):
    x, y = make_proxies(np.random.default_rng(0), 1000, scatters)
    result = search_subsets(x.assign(target_copy=y), y, make_linear())
    actual = result.evaluate_triple_hypothesis(list(x))
    assert (actual.outcome, actual.subset) == (expected_outcome, "f0+f1+f3")
    assert "target_copy" not in actual.alternative
    assert (actual.delta_r2, actual.err) == result.difference(actual.subset, actual.alternative)
    assert (actual.delta_r2 > actual.margin) == (expected_outcome == "best")
    assert (actual.delta_r2 < -actual.margin) == (expected_outcome == "beaten")


def test_hypothesis_tests_return_none_without_all_alternatives():
    result = search_subsets(*make_halos(), make_linear(), settings=SearchSettings(always=("sm1",)))
    assert result.evaluate_hypothesis(2, ["sm2"]) is None
    assert result.evaluate_triple_hypothesis(["sm1", "sm2", "sm3"]) is None


def test_ties_marks_duplicate_features_as_tied_and_rejects_noise(result):
    ties = result.ties().set_index("features")
    assert ties.loc[["f0", "copy", "f0+f1", "f1+copy"], "tied_with_best"].all()
    assert not ties.loc[["f2", "f0+copy"], "tied_with_best"].any()
    assert ties["win_rate"]["f0"] == ties["win_rate"]["copy"] > ties["win_rate"]["f2"] == 0


def test_difference_has_paired_standard_error(result):
    r2 = result.table.set_index("features")["r2"]
    value, standard_error = result.difference("f1+f0", "f0")
    assert value == pytest.approx(r2["f0+f1"] - r2["f0"]) and 0 < standard_error < value / 5
    assert result.difference("f0", "f0+f1") == (-value, standard_error)
    assert result.difference("f0", "copy") == (0, 0)
    with pytest.raises(InputError, match="did not score f9"):
        result.difference("f0", "f9")


def test_difference_accepts_ranks():
    result = search_subsets(*make_halos(), make_linear())
    assert result.difference([1, 2], [1]) == result.difference("sm1+sm2", "sm1")


def test_smallest_sufficient_excludes_duplicates_and_noise(result):
    assert result.find_smallest_sufficient() in {"f0+f1", "f1+copy"}


def test_smallest_sufficient_returns_none_without_full_subset():
    result = search_subsets(*make_halos(), FOREST, settings=SearchSettings(max_size=2))
    assert result.find_smallest_sufficient() is None


def test_ties_marks_all_subsets_as_tied_on_10_halos():
    result = search_subsets(*make_halos(10), FOREST)
    assert result.ties()["tied_with_best"].all()
    assert result.find_smallest_sufficient() == "sm1"


def compute_rejection_rate(
    estimator, scatters, *, halo_count=300, trial_count=TRIAL_COUNT, context=()
):
    """Return the fraction of trials in which `ties` rejects a tested feature.

    With a `context`, all features are tested. Otherwise, those with a scatter under 0.3 are.
    """
    rng, rejection_count = np.random.default_rng(0), 0
    for seed in range(trial_count):
        result = search_subsets(
            *make_proxies(rng, halo_count, scatters),
            estimator,
            seed=seed,
            settings=SearchSettings(max_size=1),
            parallel=SERIAL,
            context=context,
        )
        is_tied = result.ties(seed).set_index("features")["tied_with_best"]
        rejection_count += not all(
            is_tied[name] for name in is_tied.index if context or scatters[int(name[1:])] < 0.3
        )
    return rejection_count / trial_count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "scatters", "context"),
    [
        (make_forest(), [0.2] * 4, ()),
        (FOREST, [0.2] * 10, ()),
        (FOREST, [0.2] + [100] * 4, ("f0",)),
        (make_forest(n_estimators=30, min_samples_leaf=1, min_samples_split=2), [0.2] * 4, ()),
        (make_linear(), [0.2] * 4, ()),
        (make_linear(), [0.2] * 3 + [0.3, 0.4, 1], ()),
    ],
    ids=["table 2", "10 features", "added noise", "leaf size 1", "linear", "unequal scatters"],
)
def test_ties_has_nominal_false_positive_rate(estimator, scatters, context):
    binomial_error = np.sqrt(NOMINAL_RATE * (1 - NOMINAL_RATE) / TRIAL_COUNT)
    rate = compute_rejection_rate(estimator, scatters, context=context)
    assert rate == pytest.approx(NOMINAL_RATE, abs=3 * binomial_error)


def test_ties_detects_true_difference():
    assert compute_rejection_rate(FOREST, [0.2, 0.2, 0.25], halo_count=1000, trial_count=20) >= 0.9


@pytest.mark.parametrize("feature_count", [1, 4])
def test_shapley_matches_mean_gain_over_permutations(feature_count):
    result = search_subsets(*make_halos(feature_count=feature_count), make_forest(n_estimators=5))

    def get_r2(subset):
        return result.r2[result.get_index("+".join(subset))] if subset else 0

    gains = {name: [] for name in result.features}
    for order in permutations(result.features):
        for index, name in enumerate(order):
            gains[name].append(get_r2(order[: index + 1]) - get_r2(order[:index]))
    actual = result.shapley()
    assert result.shapley_skip_reason is None
    assert actual["feature"].tolist() == list(gains)
    np.testing.assert_allclose(actual["shapley"], list(map(np.mean, gains.values())))


def test_shapley_satisfies_efficiency_symmetry_and_null_feature_axioms():
    x, y = make_halos(2000, 5)
    x = x.assign(copy=x["sm2"], noise=np.random.default_rng(1).normal(size=len(y)))
    result = search_subsets(x, y, FOREST)
    values = result.shapley().set_index("feature")["shapley"]
    assert values.sum() == pytest.approx(result.r2[-1], abs=1e-12)
    assert values["copy"] == pytest.approx(values["sm2"], abs=1e-5)
    assert -0.03 < values["noise"] < 0.005


def test_shapley_rejects_pruned_search():
    settings = SearchSettings(max_size=2)
    result = search_subsets(*make_halos(), make_forest(n_estimators=1), settings=settings)
    assert "all 15 subsets" in str(result.shapley_skip_reason)
    with pytest.raises(InputError, match=r"efs\.max_size"):
        result.shapley()


@pytest.mark.slow
def test_shapley_errors_match_scatter_between_samples():
    results = (
        search_subsets(*make_halos(600, 3, seed), FOREST, parallel=SERIAL) for seed in range(150)
    )
    trials = np.array([result.shapley()[["shapley", "shapley_err"]] for result in results])
    ratios = trials[..., 0].std(axis=0) / np.sqrt(np.mean(trials[..., 1] ** 2, axis=0))
    assert np.all((ratios > 0.7) & (ratios < 1.3))
