"""Calibration on reference masses whose true offset and scatter are known."""

import numpy as np
import pytest

from halo_rf import InputError
from halo_rf.models.reference import Reference, compare_with_references, require_calibration
from halo_rf.quantiles import ROUNDED_Z_SCORES, QuantilePrediction


def build_estimates(log_mhalo, sigma=0.2):
    offsets = np.tile(sigma * ROUNDED_Z_SCORES, (len(log_mhalo), 1))
    return QuantilePrediction(np.asarray(log_mhalo), offsets)


def fit_calibration(estimates, reference_masses):
    return compare_with_references(estimates, reference_masses).calibration


@pytest.mark.parametrize(("offset", "scatter"), [(0.3, 0.4), (-0.4, 0.1), (0.0, 0.2)])
def test_calibration_recovers_offset_and_scatter_from_many_references(offset, scatter):
    rng = np.random.default_rng(0)
    estimates = build_estimates(rng.uniform(13, 14.5, 4000))
    true_values = estimates.median + rng.normal(offset, scatter, 4000)
    comparison = compare_with_references(
        estimates, np.where(np.arange(4000) < 1000, true_values, np.nan)
    )
    assert comparison.reference_count == 1000
    assert comparison.calibration.offset_dex == pytest.approx(offset, abs=0.04)
    uncalibrated_scores, calibrated_scores = comparison.scores.to_dict("records")
    assert uncalibrated_scores["offset_dex"] == pytest.approx(-offset, abs=0.04)
    assert calibrated_scores["offset_dex"] == pytest.approx(0, abs=0.03)
    assert calibrated_scores["scatter_dex"] == pytest.approx(scatter, rel=0.1)
    coverage = comparison.calibration.apply(estimates).contains(true_values).mean(axis=0)
    assert coverage == pytest.approx([0.68, 0.95], abs=0.04)


@pytest.mark.parametrize("reference_count", [5, 12, 60])
def test_calibration_preserves_coverage_with_few_references(reference_count):
    rng = np.random.default_rng(reference_count)
    train, test = slice(reference_count), slice(reference_count, None)
    coverages = []
    for _ in range(100):
        estimates = build_estimates(rng.uniform(13.5, 14.5, 300))
        true_values = estimates.median + rng.normal(rng.normal(0, 0.25), 0.2, 300)
        calibrated_estimates = fit_calibration(estimates[train], true_values[train]).apply(
            estimates[test]
        )
        coverages.append(calibrated_estimates.contains(true_values[test]).mean(axis=0))
    assert (np.mean(coverages, axis=0) > [0.64, 0.92]).all()


def test_calibration_does_not_narrow_intervals_with_few_references():
    estimates = build_estimates(np.linspace(13.5, 14.5, 10))
    calibrated_estimates = fit_calibration(estimates, estimates.median).apply(estimates)
    assert (calibrated_estimates.half_width >= 0.2).all()


@pytest.mark.parametrize("offset", [-1.0, 0.4])
def test_calibration_is_monotonic_and_decays_outside_reference_range(offset):
    clusters = build_estimates(np.linspace(14, 15, 30))
    estimates = build_estimates(np.linspace(10, 15, 200))
    calibrated_estimates = fit_calibration(clusters, clusters.median + offset).apply(estimates)
    corrections_dex = calibrated_estimates.median - estimates.median
    assert corrections_dex[-10] == pytest.approx(offset, rel=0.1)
    assert np.abs(corrections_dex[estimates.median < 11]).max() < 0.02
    assert (np.diff(calibrated_estimates.median) >= 0).all()


def test_comparison_scores_calibration_out_of_fold():
    # An offset fitted in sample would shift all estimates equally, and not change the scatter.
    estimates = build_estimates(np.full(5, 14.0), sigma=0.01)
    comparison = compare_with_references(estimates, 14 + np.array([-0.2, -0.1, 0, 0.1, 0.2]))
    uncalibrated_scatter, calibrated_scatter = comparison.scores["scatter_dex"]
    assert calibrated_scatter > 1.2 * uncalibrated_scatter


def test_comparison_has_no_calibration_below_five_references():
    estimates = build_estimates([14.0, 14.2, np.nan, 13.0])
    reference = Reference(values=np.array([14.3, 14.5, 14.0, np.nan]), declared_definition="200m")
    comparison = compare_with_references(estimates, reference.values)
    description = str(comparison.describe(is_applied=False))
    assert "offset -0.30 dex" in description
    assert "requires at least 5" in description
    with pytest.raises(InputError, match=r"^2 groups .* a calibration needs 5"):
        require_calibration(comparison, reference)
    assert compare_with_references(estimates, np.full(4, np.nan)) is None
