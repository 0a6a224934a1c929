"""Comparing estimates with reference masses, such as X-ray or lensing masses, and calibrating them.

A calibration is an offset and a scale factor for each interval. Both are shrunk towards the
identity according to the number of references, which limits the effect of a small sample.
"""

from dataclasses import dataclass, replace
from typing import Self, cast, get_args

import numpy as np
import pandas as pd

from halo_rf.catalogs.catalog import UNSPECIFIED
from halo_rf.cosmology import convert_mass
from halo_rf.errors import InputError, Message, Setting, Text
from halo_rf.quantiles import QuantilePrediction
from halo_rf.types import Floats, HaloMass

MIN_REFERENCES = 5

_FOLD_COUNT = 10
_PRIOR_OFFSET_DEX = 0.25  # the typical offset between models of galaxy formation
_TAPER_DEX = 0.5  # the scale on which the calibration decays outside the references' range
_MEDIAN_ERROR_RATIO = 1.25  # the standard error of a median over that of a mean
# The reference counts at which the measured scatter has the same weight as the model's intervals.
_PRIOR_COUNT_68, _PRIOR_COUNT_95 = 5, 40
_MIN_COUNT_TO_NARROW = 50


@dataclass(frozen=True, kw_only=True)
class Reference:
    """Independent values of the target, converted to the estimates' mass definition if possible."""

    values: Floats  # (groups,) NaN for a group without one
    declared_definition: str = UNSPECIFIED  # before conversion
    estimate_definition: str = UNSPECIFIED
    config_group: str = "dataset"  # whose `definitions.halo_mass` declares the definition

    @classmethod
    def from_masses(
        cls,
        log_mhalo: Floats,
        redshift: Floats,
        declared_definition: str,
        estimate_definition: str,
        config_group: str = "dataset",
    ) -> Self:
        """Convert `log_mhalo` (groups,) between the two definitions. A NaN `redshift` means 0."""
        definitions = cast("tuple[HaloMass, HaloMass]", (declared_definition, estimate_definition))
        if UNSPECIFIED not in definitions and np.isfinite(log_mhalo).any():
            log_mhalo = convert_mass(log_mhalo, np.nan_to_num(redshift), *definitions)
        return cls(
            values=log_mhalo,
            declared_definition=declared_definition,
            estimate_definition=estimate_definition,
            config_group=config_group,
        )

    @property
    def definition(self) -> str:
        """The mass definition of `values`."""
        if UNSPECIFIED in (self.declared_definition, self.estimate_definition):
            return self.declared_definition
        return self.estimate_definition

    @property
    def definition_setting(self) -> Setting:
        """The setting that declares the references' mass definition."""
        return Setting(f"{self.config_group}.definitions.halo_mass")

    def describe_definition(self) -> Text:
        """Return a sentence on the conversion, or a warning if a definition is unspecified."""
        source, target = self.declared_definition, self.estimate_definition
        if UNSPECIFIED in (source, target):
            return (
                t"Warning: the mass definition is {target} for the estimates and {source} for "
                t"the references, so they were compared without conversion. Declare a table's "
                t"definition with {self.definition_setting}."
            )
        if source == target:
            return f"The references and the estimates are both M{target}."
        return f"The references were converted from M{source} to M{target}."


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A correction to the estimates from `min_log_mhalo` to `max_log_mhalo`."""

    offset_dex: float  # added to the estimates
    offset_error_dex: float
    factor68: float  # multiplies the 68% interval
    factor95: float
    min_log_mhalo: float
    max_log_mhalo: float

    @classmethod
    def fit(cls, estimates: QuantilePrediction, reference_masses: Floats) -> Self:
        """Fit to `reference_masses` (n,), with quantiles, which are robust to false matches."""
        count = len(reference_masses)
        differences = reference_masses - estimates.median
        median_difference = np.median(differences)
        residuals = ((differences - median_difference) * np.sqrt(count / (count - 1)))[:, None]
        widths = np.maximum(np.abs(estimates.offsets), 1e-3)
        # (n, 2): the factor at which each interval would just contain its reference.
        ratios = np.abs(residuals) / np.where(residuals < 0, widths[:, 0::2], widths[:, 1::2])
        weight68, weight95 = count / (count + _PRIOR_COUNT_68), count / (count + _PRIOR_COUNT_95)
        factor68 = _shrink_factor(np.quantile(ratios[:, 0], 0.68), 1.0, weight68)
        factor95 = _shrink_factor(np.quantile(ratios[:, 1], 0.95), factor68, weight95)
        if count < _MIN_COUNT_TO_NARROW:
            factor68, factor95 = max(factor68, 1.0), max(factor95, 1.0)

        variance = (_MEDIAN_ERROR_RATIO * factor68 * np.median(widths[:, :2])) ** 2 / count
        offset_weight = _PRIOR_OFFSET_DEX**2 / (_PRIOR_OFFSET_DEX**2 + variance)
        min_log_mhalo, max_log_mhalo = np.quantile(estimates.median, [0.05, 0.95])
        return cls(
            offset_dex=float(offset_weight * median_difference),
            offset_error_dex=float(np.sqrt(offset_weight * variance)),
            factor68=factor68,
            factor95=factor95,
            min_log_mhalo=float(min_log_mhalo),
            max_log_mhalo=float(max_log_mhalo),
        )

    def apply(self, estimates: QuantilePrediction) -> QuantilePrediction:
        """Return the calibrated `estimates`. The correction decays outside its range of mass."""
        distance = estimates.median - estimates.median.clip(self.min_log_mhalo, self.max_log_mhalo)
        # A large offset decays more slowly, so that the calibration stays monotonic.
        weight = np.exp(-0.5 * (distance / max(_TAPER_DEX, abs(self.offset_dex))) ** 2)
        calibrated_estimates = (
            estimates.shift(weight * self.offset_dex)
            .scale(self.factor68**weight, self.factor95**weight)
            .add_variance((weight * self.offset_error_dex) ** 2)
        )
        # factor95 may be below factor68, but the 95% interval must contain the 68% interval.
        lo68, hi68, lo95, hi95 = calibrated_estimates.offsets.T
        offsets = np.column_stack([lo68, hi68, np.minimum(lo95, lo68), np.maximum(hi95, hi68)])
        return replace(calibrated_estimates, offsets=offsets)


@dataclass(frozen=True, kw_only=True)
class ReferenceComparison:
    """The scores of estimates against reference masses, and the calibration fitted to them."""

    reference_count: int  # of groups with both an estimate and a reference mass
    scores: pd.DataFrame  # before calibration and, if there is one, after it and out of fold
    calibration: Calibration | None  # None for fewer than MIN_REFERENCES

    def describe(self, *, is_applied: bool) -> Message:
        """Return the scores and the calibration as lines of text."""
        lines: list[Text] = [
            f"Estimate minus reference, for {self.reference_count:,} groups (median, and half the "
            "68% range):"
        ]
        lines += [
            f"  {row['masses']}: offset {row['offset_dex']:+.2f} dex, scatter "
            f"{row['scatter_dex']:.2f} dex; coverage {row['coverage68']:.0%} and "
            f"{row['coverage95']:.0%}"
            for row in self.scores.to_dict("records")
        ]
        if (calibration := self.calibration) is None:
            lines.append(f"A calibration requires at least {MIN_REFERENCES} references.")
        else:
            apply_hint = t"To apply it, set {Setting('calibrate', True)}."
            lines.append(
                t"The calibration adds {calibration.offset_dex:+.2f} ± "
                t"{calibration.offset_error_dex:.2f} dex to log masses from "
                t"{calibration.min_log_mhalo:.1f} to {calibration.max_log_mhalo:.1f}, multiplies "
                t"their 68% intervals by {calibration.factor68:.2f}, and decays outside that "
                t"range. {'It is applied.' if is_applied else apply_hint}"
            )
        return Message.join("\n", lines)


def compare_with_references(
    estimates: QuantilePrediction, reference_masses: Floats
) -> ReferenceComparison | None:
    """Score `estimates` against `reference_masses` (groups,). Return None if no group has both."""
    is_matched = np.isfinite(reference_masses) & np.isfinite(estimates.median)
    if not is_matched.any():
        return None
    estimates, reference_masses = estimates[is_matched], reference_masses[is_matched]
    scores, calibration = [_compute_scores("as estimated", estimates, reference_masses)], None
    if len(reference_masses) >= MIN_REFERENCES:
        calibration = Calibration.fit(estimates, reference_masses)
        out_of_fold = _cross_validate_calibration(estimates, reference_masses)
        scores.append(_compute_scores("calibrated, out of fold", out_of_fold, reference_masses))
    return ReferenceComparison(
        reference_count=len(reference_masses), scores=pd.DataFrame(scores), calibration=calibration
    )


def require_calibration(
    comparison: ReferenceComparison | None, reference: Reference
) -> Calibration:
    """Return the calibration, or raise InputError if the references cannot support one."""
    if comparison is None or comparison.calibration is None:
        raise InputError(
            t"{comparison.reference_count if comparison else 0} groups have both an estimate and a "
            t"reference mass, and a calibration needs {MIN_REFERENCES}. Provide more in "
            t"{Setting(f'{reference.config_group}.columns.halo_mass')}, or set "
            t"{Setting('calibrate', False)}."
        )
    if reference.declared_definition == UNSPECIFIED:
        raise InputError(
            t"A calibration requires the references' mass definition, which is unspecified: M500c "
            t"is 0.3 dex below M200m. Set {reference.definition_setting} to one of "
            t"{', '.join(get_args(HaloMass))}."
        )
    return comparison.calibration


def _cross_validate_calibration(
    estimates: QuantilePrediction, reference_masses: Floats
) -> QuantilePrediction:
    """Calibrate each fold of `estimates` on the other folds."""
    # The folds are stratified by mass, and do not depend on the order of the rows.
    fold_indices = np.lexsort((reference_masses, estimates.median)).argsort() % _FOLD_COUNT
    median, offsets = np.empty_like(estimates.median), np.empty_like(estimates.offsets)
    for fold_index in np.unique(fold_indices):
        is_test = fold_indices == fold_index
        calibration = Calibration.fit(estimates[~is_test], reference_masses[~is_test])
        calibrated_estimates = calibration.apply(estimates[is_test])
        median[is_test], offsets[is_test] = (
            calibrated_estimates.median,
            calibrated_estimates.offsets,
        )
    return QuantilePrediction(median, offsets)


def _shrink_factor(measured_factor: float, prior_factor: float, weight: float) -> float:
    """Return the geometric mean of the factors, with `weight` on `measured_factor`."""
    return float(prior_factor ** (1 - weight) * max(measured_factor, 0.1) ** weight)


def _compute_scores(
    label: str, estimates: QuantilePrediction, reference_masses: Floats
) -> dict[str, str | float]:
    """Return one row of `calibration.csv`."""
    coverage68, coverage95 = estimates.contains(reference_masses).mean(axis=0)
    lower, median, upper = np.quantile(estimates.median - reference_masses, [0.16, 0.5, 0.84])
    return {
        "masses": label,
        "n": len(reference_masses),
        "offset_dex": median,
        "scatter_dex": (upper - lower) / 2,
        "coverage68": coverage68,
        "coverage95": coverage95,
    }
