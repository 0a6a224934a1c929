"""Summary statistics of a survey, and the galaxy-halo parameters that are inferred from them.

One galaxy does not constrain the zero point of the stellar mass scale, but number densities and
stacked satellite velocities do. A regression on such statistics estimates the SurveyParameters:
how the survey's universe differs from the mean of the training universes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from halo_rf import cosmology
from halo_rf.catalogs.universes import LOG_MSTAR_GRID, compute_tail_sums, tabulate_galaxy_density
from halo_rf.finder.survey import Survey
from halo_rf.spatial import Pairs
from halo_rf.types import Bools, Floats

OFFSET_MASSES = (11.3, 12.2, 13.3)  # estimated log halo masses at which offsets are measured
_RICH_LOG_MHALO = 12.8
_HALF_RELIABILITY_SIZE = 400  # the statistics of a survey with this many galaxies get weight 0.5
_RIDGE_PENALTY, _DESIGN_LENGTH_SCALES = 0.06, np.array([4.0, 3.0, 3.0, 2.0, 2.5, 5.0])
_NEIGHBOR_COUNT, _DESIGN_DISTANCE_WEIGHTS = 120, np.array([2, 2, 1, 2, 1, 4])
_MAX_INTERVAL_FACTOR = 2.0
_MIN_LOG_DENSITY_RATIO = -0.8  # relative to the mean galaxy density; almost all voids exceed it
# The fields of SurveyParameterModel, by their keys in networks.npz, which must not change.
_ARRAY_KEYS = {
    "summaries": "traits.summaries",
    "dual_coefficients": "traits.weights",
    "means": "traits.means",
    "stds": "traits.spreads",
    "errors": "traits.errors",
}

STATISTICS = (
    "the number density of low-mass galaxies",
    "the number density of massive galaxies",
    "the number density of isolated galaxies",
    "the number density of low-mass groups",
    "the number density of intermediate-mass groups",
    "the number density of rich groups",
    "the satellite fraction",
    "the velocity dispersion of low-mass groups",
    "the velocity dispersion of rich groups",
    "the velocity dispersion around rich groups",
    "the mean radius of satellites in low-mass groups",
    "the mean radius of satellites in rich groups",
    "the density in the cores of groups",
    "the density around rich groups",
    "the stellar mass of the centrals of rich groups",
    "the scatter in the stellar mass of those centrals",
    "the fraction of satellites within 0.3 dex of their central",
    "the satellite count of low-mass galaxies",
    "the satellite count of intermediate-mass galaxies",
)


class SurveyParameters(NamedTuple):
    """The differences between a survey's true values and the first round's estimates."""

    low_offset: float  # true minus estimated log halo mass, at each of OFFSET_MASSES
    middle_offset: float
    high_offset: float
    log_scatter: float  # of the masses of low-mass halos about their estimates
    central_excess: float  # true minus predicted central fraction, among ambiguous galaxies

    def interpolate_offset(self, log_mhalo: Floats) -> Floats:
        """Return the offset at the estimated masses `log_mhalo`."""
        return np.asarray(np.interp(log_mhalo, OFFSET_MASSES, self[:3]))


def compute_summary(
    survey: Survey,
    log_mhalo: Floats,
    central_probability: Floats,
    pairs: Pairs,
    pair_probability: Floats,
) -> Floats:
    """Return STATISTICS from the first round's results, followed by six design variables."""
    host, galaxy, separation, velocity = pairs
    above_limit = survey.log_mstar - survey.mass_limit
    richness = np.bincount(host, pair_probability, len(log_mhalo)) / survey.completeness
    log_mhost, host_weight = log_mhalo[host], central_probability[host]
    radius = separation / cosmology.compute_radius_mpc(log_mhost)
    log_radius = np.log(radius + 0.03)
    speed = np.abs(velocity) / cosmology.compute_circular_velocity_kms(log_mhost)
    gap = survey.log_mstar[host] - survey.log_mstar[galaxy]
    is_rich, inner_weight = log_mhost > _RICH_LOG_MHALO, pair_probability * (radius < 0.7)
    rich_weight = central_probability * (log_mhalo > _RICH_LOG_MHALO + 0.2)
    mstar_residual = survey.log_mstar - 11.05 - 0.45 * (log_mhalo - 13)
    mean_residual = _compute_mean(mstar_residual, rich_weight, 0.0, 3)
    low_mass_weight = central_probability * (above_limit > 0) * (above_limit < 0.5)
    middle_mass_weight = central_probability * (above_limit > 0.5) * (above_limit < 1.2)
    statistics = [
        *_compute_abundances(survey, log_mhalo, central_probability),
        _compute_mean(1 - central_probability, above_limit >= 0, 0.35, 100),
        _compute_mean(speed, inner_weight * ~is_rich, 0.55, 60),
        _compute_mean(speed, inner_weight * is_rich, 0.55, 60),
        _compute_mean(speed, is_rich * host_weight * (radius > 1), 0.9, 60),
        _compute_mean(log_radius, pair_probability * ~is_rich, -1.0, 40),
        _compute_mean(log_radius, pair_probability * is_rich, -0.9, 40),
        _compute_mean(radius < 0.25, host_weight * (radius < 1) * (speed < 1.5), 0.25, 60),
        _compute_mean(radius > 1, is_rich * host_weight * (speed < 1.5), 0.45, 60),
        mean_residual,
        _compute_mean(np.abs(mstar_residual - mean_residual), rich_weight, 0.17, 10),
        _compute_mean(gap < 0.3, inner_weight * host_weight * (above_limit[host] > 0.7), 0.12, 40),
        np.log(0.01 + _compute_mean(richness, low_mass_weight, 0.03, 30)),
        np.log(0.01 + _compute_mean(richness, middle_mass_weight, 0.25, 30)),
    ]
    design = [
        survey.mass_limit.mean(),
        survey.mass_limit.std(),
        survey.redshift.mean(),
        np.isnan(statistics[0]),  # the volume is unknown
        survey.completeness.mean(),
        np.log10(len(log_mhalo)),
    ]
    return np.array(statistics + design)


def _compute_mean(
    values: Floats | Bools, weight: Floats | Bools, prior_mean: float, prior_weight: float
) -> float:
    """Return the weighted mean of `values`, shrunk towards `prior_mean` for a small survey."""
    weighted_sum = float(np.sum(values * weight)) + prior_mean * prior_weight
    return weighted_sum / (float(np.sum(weight)) + prior_weight)


def _compute_abundances(
    survey: Survey, log_mhalo: Floats, central_probability: Floats
) -> list[float]:
    """Return log(measured / expected density) above two stellar masses and four halo masses."""
    indices = np.flatnonzero(survey.is_above_limit & (survey.volume_mpc3 > 0))
    if len(indices) == 0:
        return [np.nan] * 6
    galaxy_weight = 1 / (survey.volume_mpc3[indices] * survey.completeness[indices])
    pseudocount = 5 * galaxy_weight.min()  # limits the noise of the rarest objects
    mass_function = cosmology.tabulate_mass_function(float(survey.redshift.mean()))

    def compute_log_ratios(
        log_mass: Floats, weight: Floats, thresholds: list[float], grid: Floats, density: Floats
    ) -> list[float]:
        # Counts are incomplete below the survey's limit, and noisy in the small volume just above.
        cuts = np.maximum(thresholds, np.quantile(log_mass, 0.1))
        measured_density = np.array([np.sum(weight * (log_mass > cut)) for cut in cuts])
        expected_density = np.interp(cuts, grid, density)
        return list(np.log10((measured_density + pseudocount) / (expected_density + pseudocount)))

    galaxy_ratios = compute_log_ratios(
        survey.log_mstar[indices],
        galaxy_weight,
        [9.5, 10.9],
        LOG_MSTAR_GRID,
        tabulate_galaxy_density(),
    )
    halo_ratios = compute_log_ratios(
        log_mhalo[indices],
        galaxy_weight * central_probability[indices],
        [10.8, 11.5, 12.2, 13],
        cosmology.LOG_MHALO_GRID,
        compute_tail_sums(mass_function) * cosmology.GRID_STEP_DEX,
    )
    return galaxy_ratios + halo_ratios


@dataclass(frozen=True)
class DistributionShift:
    """The distance of a survey's statistics from those of the training surveys."""

    distance: float  # relative to the 90th percentile of the training surveys
    interval_factor: float
    description: str

    @property
    def is_out_of_distribution(self) -> bool:
        """Whether the survey is an outlier among the training surveys."""
        return self.distance > 1


@dataclass(frozen=True)
class SurveyParameterModel:
    """Kernel ridge regression from a summary to SurveyParameters; slopes vary with the design.

    A network would overfit a few hundred training surveys.
    """

    summaries: Floats  # (training surveys, statistics + design variables)
    dual_coefficients: Floats  # (training surveys, parameters)
    means: Floats  # (parameters,)
    stds: Floats
    errors: Floats  # leave-one-out rms

    @classmethod
    def fit(cls, summaries: Floats, targets: Floats) -> tuple[Self, Floats]:
        """Fit (surveys, parameters) `targets`, ignoring NaN. Also return leave-one-out values."""
        kernel = _compute_kernel(summaries, summaries)
        coefficients, predictions = np.zeros(targets.shape), np.zeros(targets.shape)
        means, stds, errors = np.zeros((3, targets.shape[1]))
        for column, values in enumerate(targets.T):
            indices = np.flatnonzero(np.isfinite(values))
            if len(indices) < 2:
                continue
            means[column], stds[column] = values[indices].mean(), values[indices].std()
            reliability = _compute_reliability(summaries[indices])
            penalty = _RIDGE_PENALTY * np.eye(len(indices)) / reliability
            inverse = np.linalg.inv(kernel[np.ix_(indices, indices)] + penalty)
            coefficients[indices, column] = inverse @ (values[indices] - means[column])
            predictions[:, column] = means[column] + kernel @ coefficients[:, column]
            residuals = coefficients[indices, column] / np.diag(inverse)
            predictions[indices, column] = values[indices] - residuals
            errors[column] = np.sqrt(np.average(residuals**2, weights=reliability**4))
        return cls(summaries, coefficients, means, stds, errors), predictions

    def predict(self, summary: Floats) -> SurveyParameters:
        """Return the estimated parameters of the survey that has `summary`."""
        similarity = _compute_kernel(summary[None], self.summaries)[0]
        return SurveyParameters(*self.means + similarity @ self.dual_coefficients)

    def predict_errors(self, summary: Floats) -> SurveyParameters:
        """Return the rms errors of `predict`: larger for a small survey or an unknown volume."""
        weight = _compute_reliability(summary) * (1 - 0.5 * np.isnan(summary[0]))
        return SurveyParameters(*np.sqrt(weight * self.errors**2 + (1 - weight) * self.stds**2))

    def measure_shift(self, summary: Floats) -> DistributionShift:
        """Return the shift of `summary` from the training surveys, with its interval factor."""
        distance, residuals = self._compute_mahalanobis_distance(summary)
        outlier_prefix = "This survey is unlike the model's training surveys:"
        if summary[0] < _MIN_LOG_DENSITY_RATIO:  # `distance` is insensitive in a small survey
            description = (
                f"{outlier_prefix} it has {10 ** -summary[0]:.0f} times too few galaxies for its "
                "volume and limit. If it is a sparse sample, its groups lack members and their "
                "masses are underestimated. Its intervals are widened by a factor of "
                f"{_MAX_INTERVAL_FACTOR:.0f}."
            )
            return DistributionShift(max(distance, 2), _MAX_INTERVAL_FACTOR, description)
        if distance <= 1:
            description = "This survey is consistent with the model's training surveys."
            if _compute_reliability(summary) < 0.5:
                description = "This survey has too few galaxies to compare with the training data."
            return DistributionShift(distance, 1.0, description)
        deviations = " and ".join(
            f"{STATISTICS[index]} is {'high' if residuals[index] > 0 else 'low'}"
            for index in np.argsort(-np.abs(residuals))[:2]
        )
        factor = min(1.1 + 2 * (distance - 1), _MAX_INTERVAL_FACTOR)
        description = (
            f"{outlier_prefix} {deviations}. Its intervals are widened by a factor of "
            f"{factor:.2f}, and its masses may have a systematic offset."
        )
        return DistributionShift(distance, factor, description)

    def _compute_mahalanobis_distance(self, summary: Floats) -> tuple[float, Floats]:
        """Return `DistributionShift.distance`, and the standardized residual of each statistic."""
        summaries = np.vstack([self.summaries, summary])
        statistics, design = _standardize_summaries(summaries, self.summaries)
        statistics *= np.isfinite(summary[: len(STATISTICS)])
        # The statistics depend on depth and size. So compare with the surveys of the most similar
        # design, and remove the remaining linear trend.
        design_offsets = (design[:-1] - design[-1]) * _DESIGN_DISTANCE_WEIGHTS
        indices = [*np.argsort(np.sum(design_offsets**2, axis=1))[:_NEIGHBOR_COUNT], -1]
        statistics = statistics[indices]
        design = np.column_stack([np.ones(len(indices)), design[indices]])
        # The fits include this survey, so that it is exchangeable with the training surveys.
        residuals = statistics - design @ np.linalg.lstsq(design, statistics, rcond=1e-3)[0]
        residuals *= _compute_reliability(summaries[indices])[:, None]
        residuals /= np.maximum(1.25 * np.abs(residuals).mean(axis=0), 0.1)
        # The diagonal term regularizes spurious correlations among the training surveys.
        covariance = residuals.T @ residuals / len(indices) + 0.5 * np.eye(len(STATISTICS))
        chi2 = np.einsum("ij,jk,ik->i", residuals, np.linalg.inv(covariance), residuals)
        distances = np.sqrt(chi2 / (1 - chi2 / len(indices)))  # leave-one-out correction
        return float(distances[-1] / max(np.quantile(distances[:-1], 0.9), 1)), residuals[-1]

    def to_arrays(self) -> dict[str, Any]:
        """Return the fields for storage."""
        return {key: getattr(self, field) for field, key in _ARRAY_KEYS.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Floats]) -> Self:
        """Return the model that `to_arrays` stored."""
        return cls(**{field: arrays[key] for field, key in _ARRAY_KEYS.items()})


def _compute_reliability(summaries: Floats) -> Floats:
    """Return a weight from 0 to 1, which is low for a small survey with noisy statistics."""
    return np.asarray(1 / (1 + _HALF_RELIABILITY_SIZE / 10 ** summaries[..., -1]))


def _standardize_summaries(summaries: Floats, training_summaries: Floats) -> tuple[Floats, Floats]:
    """Return the standardized statistics, and the design, clipped to its training range."""
    statistics, design = np.hsplit(summaries, [len(STATISTICS)])
    training_statistics, training_design = np.hsplit(training_summaries, [len(STATISTICS)])
    reference = np.ma.masked_invalid(training_statistics)
    z_scores = (statistics - reference.mean(axis=0)) / np.maximum(reference.std(axis=0), 0.02)
    design = np.clip(design, training_design.min(axis=0), training_design.max(axis=0))
    design = (design - training_design.mean(axis=0)) / _DESIGN_LENGTH_SCALES
    return np.nan_to_num(z_scores.filled(0)), design


def _compute_kernel(summaries: Floats, training_summaries: Floats) -> Floats:
    """Return the product of a linear kernel in the statistics and a Gaussian in the design."""
    from scipy.spatial.distance import cdist

    def transform_summaries(values: Floats) -> tuple[Floats, Floats]:
        statistics, design = _standardize_summaries(values, training_summaries)
        # Taper outliers to 0: they indicate a different cause, such as a wrong area.
        statistics = np.interp(statistics, [-6, -3, 3, 6], [0, -3, 3, 0])
        return statistics * _compute_reliability(values)[:, None], design

    statistics, design = transform_summaries(summaries)
    training_statistics, training_design = transform_summaries(training_summaries)
    gaussian = np.exp(-cdist(design, training_design, "sqeuclidean") / 2)
    return np.asarray((1 + statistics @ training_statistics.T / len(STATISTICS)) * gaussian)
