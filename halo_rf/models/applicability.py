"""Whether a regressor applies to each group: its status, and a hint for each status."""

from dataclasses import replace

import numpy as np
import pandas as pd

from halo_rf.errors import Setting, Text
from halo_rf.models.card import Card
from halo_rf.models.validation import BUILTIN_MODEL_HINT, format_retraining_hint
from halo_rf.samples.sample import Sample
from halo_rf.statuses import Status, count_statuses, get_status_codes, select_status
from halo_rf.types import Bools, Floats, Ints

# The extrapolation allowed beyond a feature's training range: in dex for a logarithmic feature,
# and otherwise as a fraction of the range.
_MARGIN_DEX, _MARGIN_FRACTION = 0.1, 0.05
_LIMIT_TOLERANCE = 1e-6


def match_training_depth(card: Card, sample: Sample, shift_dex: float) -> Sample:
    """Add `shift_dex` to the stellar masses, and drop members below the training mass limit."""
    mass_limit = sample.mass_limit + shift_dex
    if card.counts_members and card.limit_range:
        mass_limit = np.maximum(mass_limit, card.limit_range[0])
    members = replace(sample.members, log_mstar=sample.members.log_mstar + shift_dex)
    if card.counts_members or not sample.about.origin.boxes:
        members = members.drop_satellites_below(mass_limit)
        return replace(sample, members=members, mass_limit=mass_limit)
    # All members in a box are resolved, including those below the limit of its member counts.
    return replace(sample, members=members, mass_limit=np.full(len(sample), np.nan))


def count_members(sample: Sample) -> Ints:
    """Return each group's member count, which is 0 if its central is below its mass limit."""
    return np.where(sample.members.rank(1) < sample.mass_limit, 0, sample.members.counts)


def classify_inputs(
    card: Card, sample: Sample, member_counts: Ints, has_central: Bools, max_redshift_offset: float
) -> Ints:
    """Return each group's status code, from the conditions that do not depend on its estimate."""
    max_limit = card.limit_range[1] if card.counts_members and card.limit_range else np.inf
    min_redshift, max_redshift = card.redshift_range or (np.nan, np.nan)
    redshift_offset = np.maximum(min_redshift - sample.redshift, sample.redshift - max_redshift)
    return select_status(
        {
            Status.NO_CENTRAL: ~has_central,
            Status.NO_MASS_LIMIT: np.isnan(sample.mass_limit) & card.counts_members,
            Status.TOO_SHALLOW: sample.mass_limit > max_limit + _LIMIT_TOLERANCE,
            Status.TOO_FEW_MEMBERS: member_counts < card.required_member_count,
            Status.REDSHIFT_OUT_OF_RANGE: redshift_offset > max_redshift_offset,
        }
    )


def classify_estimates(card: Card, sample: Sample, inputs: Floats, predicted: Floats) -> Ints:
    """Return each group's status code, from its `inputs` (groups, features) and its estimate."""
    below_status, above_status = Status.BELOW_MASS_RANGE, Status.ABOVE_MASS_RANGE
    if not card.target.is_halo_mass:
        below_status, above_status = Status.BELOW_TARGET_RANGE, Status.ABOVE_TARGET_RANGE
    is_central_too_faint = sample.members.rank(1) < (card.least_central or -np.inf)
    return select_status(
        {
            Status.MISSING_FEATURE: ~np.isfinite(inputs).all(axis=1),
            below_status: (predicted < card.min_estimate) | is_central_too_faint,
            above_status: predicted > card.max_estimate,
            Status.FEATURES_OUT_OF_RANGE: _find_outliers(card, sample, inputs, predicted),
        }
    )


def _find_outliers(card: Card, sample: Sample, inputs: Floats, predicted: Floats) -> Bools:
    """Return a mask of the groups with a feature out of range, overall or at their estimate."""
    is_outlier = np.zeros(len(inputs), dtype=bool)
    member_features = sample.get_member_features(card.features)
    for name, values in zip(card.features, inputs.T, strict=False):  # context columns follow
        minimum, maximum = card.feature_ranges[name]
        is_in_dex = name in member_features and member_features[name].is_logarithmic
        margin = _MARGIN_DEX if is_in_dex else _MARGIN_FRACTION * (maximum - minimum)
        is_outlier |= (values < minimum - margin) | (values > maximum + margin)
        if name in card.bands:
            is_outlier |= card.bands[name].find_outliers(values, predicted)
    return is_outlier


def build_hints(
    card: Card, sample: Sample, table: pd.DataFrame, shift_dex: float
) -> dict[Status, Text]:
    """Return a hint for each status in `table` other than OK."""
    status_codes = get_status_codes(table)
    return {
        status: _build_hint(status, card, sample, status_codes == status, shift_dex)
        for status in count_statuses(table)
        if status != Status.OK
    }


def _build_hint(
    status: Status, card: Card, sample: Sample, row_mask: Bools, shift_dex: float
) -> Text:
    """Return the hint for the groups in `row_mask`, which have `status`."""
    is_builtin_applicable = card.target.is_halo_mass and card.trained_on.has_members
    builtin_hint = t" {BUILTIN_MODEL_HINT}" if is_builtin_applicable else ""
    has_configured_limits = "mass_limit" in card.trained_on.selection_settings
    match status:
        case Status.NO_CENTRAL:
            return (
                t"No valid central: correct their rows, or set "
                t"{Setting('dataset.columns.central', None)}."
            )
        case Status.NO_MASS_LIMIT:
            return (
                t"Their mass limit is blank or invalid: correct the column in "
                t"{Setting('dataset.columns.mass_limit')}."
            )
        case Status.TOO_SHALLOW if has_configured_limits and card.limit_range:
            max_limit = np.ceil(100 * (sample.mass_limit[row_mask].max() + shift_dex)) / 100
            limits = sample.about.origin.to_user_units(np.array([card.limit_range[0], max_limit]))
            setting = Setting("selection.mass_limit", [float(f"{limit:.4g}") for limit in limits])
            return (
                t"Their mass limit is above the training range. {format_retraining_hint(setting)}"
            )
        case Status.TOO_SHALLOW:
            return t"Their mass limit is above the training range.{builtin_hint}"
        case Status.TOO_FEW_MEMBERS if card.required_member_count == 1:
            return "No galaxy is above their mass limit, or above the model's deepest limit."
        case Status.TOO_FEW_MEMBERS:
            return t"Fewer than {card.required_member_count} members.{builtin_hint}"
        case Status.REDSHIFT_OUT_OF_RANGE:
            return (
                t"Their median redshift is {np.median(sample.redshift[row_mask]):.2f}. Train on a "
                t"snapshot near it, or increase {Setting('max_redshift_offset')}."
            )
        case Status.MISSING_FEATURE:
            return "A column that the model requires is blank."
        case Status.BELOW_MASS_RANGE | Status.BELOW_TARGET_RANGE:
            return (
                t"Below the training range, which starts at {card.min_estimate:.4g}.{builtin_hint}"
            )
        case Status.ABOVE_MASS_RANGE:
            return (
                t"Above {card.max_estimate:.4g}, where this estimator saturates. Train "
                t"{Setting('model', 'smooth')} instead."
            )
        case Status.ABOVE_TARGET_RANGE:
            return f"Above the training range, which ends at {card.max_estimate:.4g}."
        case _:
            return t"A feature is outside its training range. Check its units.{builtin_hint}"
