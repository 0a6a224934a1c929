"""Verdicts on synthetic samples for which the correct outcome is known."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halo_rf.catalogs.catalog import Definitions, Origin
from halo_rf.paper.verdicts import (
    Evidence,
    Outcome,
    Verdict,
    compute_partial_correlations,
    evaluate_claims,
)

FIVE_RANKS = ("sm1", "sm2", "sm4", "sm5", "sm7")  # 31 subsets instead of 127
# Options of the synthetic sample.
PRECISE_RANK_4 = {
    "halo_count": 2000,
    "autocorrelation": 0,
    "satellite_scatter": (0.4, 0.4, 0.06, 0.4, 0.4, 0.4),
}
INDEPENDENT_RANKS = {"halo_count": 2000, "autocorrelation": 0, "central_scatter": 0.2}
NOISY_CENTRAL = {"halo_count": 2000, "central_scatter": 0.6}
COUNTEREXAMPLES = {
    "central_is_best": NOISY_CENTRAL,
    "satellites_help": {"halo_count": 2000, "central_scatter": 0.01},
    "best_pair_has_central": NOISY_CENTRAL,
    "no_outstanding_satellite": PRECISE_RANK_4,
    "best_triple": PRECISE_RANK_4,
    "few_are_enough": INDEPENDENT_RANKS,
    "triple_fixes_mass_function": PRECISE_RANK_4,
    "faint_members_add_more": {"halo_count": 2000, "richness_slope": 0},
}


@pytest.fixture(scope="module")
def get_verdicts(make_sample, make_study):
    """A memoized function that returns the verdicts of a linear model, by key."""
    cache = {}

    def get_verdicts(sample_options=None, **study_options):
        cache_key = repr((sample_options, study_options))
        if cache_key not in cache:
            study = make_study(make_sample(**sample_options or {}), "linear", **study_options)
            cache[cache_key] = {verdict.key: verdict for verdict in evaluate_claims(study)}
        return cache[cache_key]

    return get_verdicts


def parse_compared_subsets(verdict):
    return re.findall(r"\[(\d+)]", verdict.evidence[0].quantity)


def test_counterexamples_cover_all_claims(get_verdicts):
    assert list(get_verdicts()) == list(COUNTEREXAMPLES)


@pytest.mark.parametrize("key", COUNTEREXAMPLES)
def test_claim_holds_by_default_and_fails_on_counterexample(get_verdicts, key):
    assert get_verdicts()[key].outcome == Outcome.HOLDS
    assert (
        get_verdicts(COUNTEREXAMPLES[key], feature_names=FIVE_RANKS)[key].outcome == Outcome.FAILS
    )


def test_equivalent_subsets_are_inconclusive(get_verdicts):
    verdicts = get_verdicts(INDEPENDENT_RANKS, feature_names=FIVE_RANKS)
    for key in ("central_is_best", "best_pair_has_central", "best_triple"):
        assert verdicts[key].outcome == Outcome.INCONCLUSIVE


def test_evidence_ignores_extra_features(get_verdicts):
    expected = get_verdicts(feature_names=FIVE_RANKS)
    actual = get_verdicts(feature_names=(*FIVE_RANKS, "richness"))
    assert expected["central_is_best"].outcome == Outcome.HOLDS
    for key, verdict in expected.items():
        assert list(map(str, actual[key].evidence)) == list(map(str, verdict.evidence))


def test_claims_are_skipped_without_central(get_verdicts):
    for verdict in get_verdicts(feature_names=("sm2", "sm3", "sm7")).values():
        assert verdict.outcome == Outcome.NOT_JUDGED
        assert re.search("requires sm1", verdict.skip_reason)


def test_claims_are_skipped_without_predictive_power(get_verdicts):
    for verdict in get_verdicts(
        {"halo_count": 200, "mass_slope": 0}, feature_names=FIVE_RANKS
    ).values():
        assert verdict.outcome == Outcome.NOT_JUDGED
        assert "No subset predicts" in verdict.skip_reason


def test_claims_are_skipped_beyond_max_size(get_verdicts):
    verdicts = get_verdicts(feature_names=FIVE_RANKS, search={"max_size": 2})
    assert verdicts["best_pair_has_central"].outcome == Outcome.HOLDS
    assert verdicts["best_triple"].outcome == Outcome.NOT_JUDGED
    assert "efs.max_size" in verdicts["best_triple"].skip_reason


def test_faint_member_claim_is_skipped_without_faint_members(get_verdicts):
    verdicts = get_verdicts({"richness_slope": None}, feature_names=FIVE_RANKS)
    assert verdicts["faint_members_add_more"].outcome == Outcome.NOT_JUDGED


@pytest.mark.parametrize("sample_options", [None, INDEPENDENT_RANKS, NOISY_CENTRAL])
def test_alternative_subset_contradicts_claim(get_verdicts, sample_options):
    verdicts = get_verdicts(sample_options, feature_names=FIVE_RANKS)
    for key in ("central_is_best", "best_pair_has_central"):
        subset, alternative = parse_compared_subsets(verdicts[key])
        assert "1" in subset
        assert "1" not in alternative
    subset, alternative = parse_compared_subsets(verdicts["best_triple"])
    assert subset == "127" != alternative


def test_faint_member_claim_uses_only_fixed_aperture(make_sample, make_study):
    def get_verdict(sample):
        study = make_study(sample, "linear", feature_names=("sm1", "sm2", "sm7"))
        return evaluate_claims(study)[-1]

    sample = make_sample(2000)
    random_counts = np.random.default_rng(1).poisson(30.0, 2000).astype(float)
    verdict = get_verdict(replace(sample, columns={"cylinder_richness": random_counts}))
    aperture_evidence, member_evidence = verdict.evidence
    assert verdict.outcome == aperture_evidence.outcome == Outcome.FAILS
    assert member_evidence.outcome == Outcome.HOLDS

    verdict = get_verdict(replace(sample, columns={}))
    assert verdict.outcome == Outcome.NOT_JUDGED
    assert member_evidence.format_estimate() in verdict.skip_reason

    origin = Origin(name="toy", definitions=Definitions(membership="cylinder_1000kpc_1000kms"))
    verdict = get_verdict(replace(make_sample(2000, origin=origin), columns={}))
    assert verdict.outcome == Outcome.HOLDS


@given(st.floats(-10, 10), st.floats(-1, 1), st.floats(0.01, 10))
def test_evidence_outcome_inverts_with_direction(value, margin, tolerance):
    evidence = Evidence("x", value, tolerance / 2, margin, tolerance)
    inverse = {Outcome.HOLDS: Outcome.FAILS, Outcome.FAILS: Outcome.HOLDS}
    outcome = evidence.outcome
    assert replace(evidence, must_exceed=False).outcome == inverse.get(outcome, outcome)
    assert (outcome == Outcome.HOLDS) == (value - margin > tolerance)


def test_verdict_outcome_is_minimum_over_evidence():
    positive, inconclusive, negative = (Evidence("x", value, 1, 0, 2) for value in (3, 0, -3))
    assert Verdict("", "", [positive, inconclusive]).outcome == Outcome.INCONCLUSIVE
    assert Verdict("", "", [inconclusive, negative, positive]).outcome == Outcome.FAILS
    assert Verdict("", "", [positive, replace(negative, decides=False)]).outcome == Outcome.HOLDS


def test_partial_correlations_remove_confounder():
    confounder, y_noise, x_noise = np.random.default_rng(0).normal(size=(3, 20_000))
    y = confounder**2 + y_noise
    x = np.column_stack([confounder**2 + x_noise, confounder + y_noise + x_noise, np.ones_like(y)])
    actual = compute_partial_correlations(y, x, confounder[:, None])
    np.testing.assert_allclose(actual, [0, 0.5**0.5, 0], atol=0.02)
