"""QuantilePrediction, against the quantiles of normal distributions."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from halo_rf.quantiles import BOUND_LEVELS, EXACT_Z_SCORES, QuantilePrediction

MEANS = np.array([12.0, 14.0])


def build_normal_prediction(sigma):
    levels = np.array([0.975, 0.5, 0.16, 0.025, 0.84])  # not in ascending order
    quantiles = norm.ppf(levels, MEANS[:, None], np.reshape(sigma, (-1, 1)))
    return QuantilePrediction.from_quantiles(quantiles)


def test_from_quantiles_assigns_each_level_to_its_column():
    columns = build_normal_prediction(0.2).to_columns("target")
    assert columns.pop("target") == pytest.approx(MEANS)
    for name, values in columns.items():
        assert values == pytest.approx(norm.ppf(BOUND_LEVELS[name], MEANS, 0.2))


def test_from_frame_inverts_to_columns():
    expected = build_normal_prediction([0.1, 0.3])
    actual = QuantilePrediction.from_frame(pd.DataFrame(expected.to_columns()))
    assert actual.bounds == pytest.approx(expected.bounds)


@pytest.mark.parametrize(
    ("variance", "expected_sigma"),
    [(0.16, 0.5), (np.array([0.0, 0.16]), [0.3, 0.5]), (-0.05, 0.2)],
)
def test_add_variance_matches_normal_convolution(variance, expected_sigma):
    actual = build_normal_prediction(0.3).add_variance(variance, EXACT_Z_SCORES)
    assert actual.bounds == pytest.approx(build_normal_prediction(expected_sigma).bounds)


def test_add_variance_clips_negative_total_at_zero():
    assert (build_normal_prediction(0.3).add_variance(-1.0).offsets == 0).all()


def test_contains_reports_each_interval():
    is_covered = build_normal_prediction(0.1).contains(MEANS + np.array([0.15, -0.25]))
    assert is_covered.tolist() == [[False, True], [False, False]]


def test_sort_bounds_nests_crossed_intervals():
    lo68, hi68, lo95, hi95 = build_normal_prediction(0.1).scale(3, 1).sort_bounds().bounds.T
    assert (np.diff([lo95, lo68, MEANS, hi68, hi95], axis=0) > 0).all()
