"""Validation of a whole sample against a model, which rejects data that would give wrong masses."""

import re
from dataclasses import replace

import numpy as np

from halo_rf.catalogs.catalog import AB_MINUS_VEGA, UNSPECIFIED, Origin
from halo_rf.errors import InputError, Message, Placeholder, Setting, Text
from halo_rf.models.card import Card
from halo_rf.models.prediction import PredictOptions
from halo_rf.samples.completeness import validate_mass_limit
from halo_rf.samples.sample import Sample

BUILTIN_MODEL_HINT = t"The built-in model ({Setting('model_uri', None)}) accepts any groups."

# The apertures and bands that a simulation measures. Only these are known to differ.
_SIMULATED_APERTURES = ("total", "2rhalf")
_SIMULATED_BANDS = ("U", "B", "V", "K", "g", "r", "i", "z")
_MAX_DEPTH_DEX = 8  # below the central; more than from a cluster's central to its smallest dwarf


def format_retraining_hint(*settings: Setting) -> Text:
    """Return a hint to repeat the training with only `settings` changed."""
    return t"Train the model again with `{Message.join(' ', settings)}`."


def validate_sample(card: Card, sample: Sample, options: PredictOptions) -> tuple[Sample, float]:
    """Raise InputError unless the regressor of `card` applies to the catalogue of `sample`.

    Return `sample` with invalid mass limits masked, and the offset to add to its `log_mstar`.
    """
    origin = sample.about.origin
    if card.trained_on.origin.is_mock and not options.allow_mock:
        reject_real_data(origin)
    _validate_table_kind(card, sample)
    _validate_measure(card, origin)
    shift_dex = options.shift_dex
    if card.trained_on.origin.magnitudes:
        _validate_magnitudes(card, sample)
        shift_dex += _compute_system_offset(card, origin)
    if card.counts_members:
        sample = mask_invalid_limits(sample)
        _validate_depth(card, sample)
        _validate_membership(card, origin)
        if not origin.boxes and card.limit_range:
            # The catalogue must be complete only to the depth to which the model counts members.
            validate_mass_limit(sample, card.limit_range[0] - shift_dex)
    return sample, shift_dex


def reject_real_data(origin: Origin) -> None:
    """Raise InputError unless `origin` is a mock. Call this for a model trained on the mock."""
    if not origin.is_mock:
        raise InputError(
            t"This model was trained on the mock, and the dataset {origin.name} is treated as real "
            t"data. Train on a simulation, or set {Setting('allow_mock', True)} for a test. "
            t"{BUILTIN_MODEL_HINT}"
        )


def require_members(sample: Sample) -> None:
    """Raise InputError if `sample` is from a table with one row per halo."""
    if not sample.about.has_members:
        raise InputError(
            t"This model computes its features from each group's members, and a table of halos has "
            t"none. Provide one row per galaxy, with {Setting('dataset', 'table')}."
        )


def require_magnitude_system(origin: Origin) -> None:
    """Raise InputError if `origin` has magnitudes whose system is not declared."""
    if origin.magnitudes and origin.definitions.magnitudes == UNSPECIFIED:
        raise InputError(
            t"The system of the magnitudes is not declared, and a wrong system shifts masses by up "
            t"to 0.8 dex. Set {Setting('dataset.definitions.magnitudes', 'ab')} or vega. For "
            t"M - 5 log h, use ab_h or vega_h, and set {Setting('dataset.h')}."
        )


def mask_invalid_limits(sample: Sample) -> Sample:
    """Return `sample` with NaN for each mass limit that is implausibly deep, such as a sentinel."""
    is_too_deep = sample.members.rank(1) - sample.mass_limit > _MAX_DEPTH_DEX
    return replace(sample, mass_limit=np.where(is_too_deep, np.nan, sample.mass_limit))


def _validate_table_kind(card: Card, sample: Sample) -> None:
    """Reject a table of halos for a model of members, and the reverse."""
    if card.member_feature_names:
        require_members(sample)
    if sample.about.has_members and not card.trained_on.has_members:
        raise InputError(
            t"This model was trained on a table with one row per halo. Provide such a table, with "
            t"{Setting('dataset', 'halos')} and the columns {', '.join(card.features)}."
        )


def _validate_measure(card: Card, origin: Origin) -> None:
    """Reject magnitudes for stellar masses or the reverse, another band, or another aperture."""
    training_origin = card.trained_on.origin
    actual, expected = origin.definitions.stellar_mass, training_origin.definitions.stellar_mass
    if origin.magnitudes:
        are_definitions_known = UNSPECIFIED not in (actual, expected)
    else:
        are_definitions_known = actual in _SIMULATED_APERTURES and expected in _SIMULATED_APERTURES
    is_same_quantity = origin.magnitudes == training_origin.magnitudes
    if is_same_quantity and (actual == expected or not are_definitions_known):
        return

    hint: Text = (
        t"Name a column of {training_origin.ranking_quantity} in {Setting('dataset.columns')}, "
        t"or train on {origin.ranking_quantity}."
    )
    has_photometry = training_origin.boxes and not training_origin.is_mock
    if training_origin.boxes and is_same_quantity and not origin.magnitudes:
        hint = format_retraining_hint(Setting("dataset.stellar_aperture", actual))
    elif has_photometry and (actual in _SIMULATED_BANDS or not origin.magnitudes):
        settings = [Setting("dataset.band", actual if origin.magnitudes else None)]
        if card.trained_on.observed and not is_same_quantity:
            # These limits are typical of a nearby flux-limited survey.
            limits = [-18, -21] if origin.magnitudes else [9, 10.5]
            settings.append(Setting("selection.mass_limit", limits))
        hint = format_retraining_hint(*settings)
    raise InputError(
        t"The catalogue has {origin.ranking_quantity}, and this model takes "
        t"{training_origin.ranking_quantity}. {hint}"
    )


def _validate_magnitudes(card: Card, sample: Sample) -> None:
    """Reject apparent magnitudes, and magnitudes that cannot be compared with those of training."""
    training_origin, log_luminosity = card.trained_on.origin, sample.members.log_mstar
    is_apparent = len(log_luminosity) and training_origin.to_user_units(log_luminosity.max()) > 0
    if training_origin.boxes and is_apparent:
        raise InputError(
            t"Every magnitude is positive, so they are apparent magnitudes, and this model takes "
            t"absolute magnitudes. Name such a column in {Setting('dataset.columns.magnitude')}."
        )
    band = training_origin.definitions.stellar_mass
    is_undeclared = card.requires_magnitude_system and UNSPECIFIED in (band, card.magnitude_system)
    if is_undeclared and not card.is_training_table(sample):
        hint = format_retraining_hint(
            Setting("dataset.definitions.stellar_mass", Placeholder("BAND")),
            Setting("dataset.definitions.magnitudes", "ab"),
        )
        raise InputError(
            t"This model's training table did not declare the band and the system of its "
            t"magnitudes, so those of another catalogue cannot be validated. {hint} For Vega "
            t"magnitudes, use vega."
        )
    if band != UNSPECIFIED and sample.about.origin.definitions.stellar_mass == UNSPECIFIED:
        raise InputError(
            t"This model takes magnitudes in the {band} band, and the catalogue's band is not "
            t"declared. If it is the same, set {Setting('dataset.definitions.stellar_mass', band)}."
        )


def _compute_system_offset(card: Card, origin: Origin) -> float:
    """Return the offset in log luminosity from the magnitude system of `origin` to the model's."""
    training_origin = card.trained_on.origin
    actual, expected = origin.definitions.magnitudes, card.magnitude_system
    if expected in (actual, UNSPECIFIED):
        return 0.0
    require_magnitude_system(origin)
    band = training_origin.definitions.stellar_mass
    if band not in AB_MINUS_VEGA:
        raise InputError(
            f"The catalogue's magnitudes are {actual}, and this model takes {expected}. No offset "
            f"between the systems is tabulated for the band {band}. Convert the column first."
        )
    return training_origin.from_user_units(AB_MINUS_VEGA[band] * (1 if expected == "ab" else -1))


def _validate_depth(card: Card, sample: Sample) -> None:
    """Require a mass limit in `card` and in `sample`, since a member count depends on it."""
    limit_setting = Setting("dataset.mass_limit", Placeholder("LIMIT"))
    if card.limit_range is None:
        raise InputError(
            t"This model counts members, and its training table declared no mass limit. "
            t"{format_retraining_hint(limit_setting)}"
        )
    is_nonempty = sample.members.counts > 0
    if is_nonempty.any() and np.isnan(sample.mass_limit[is_nonempty]).all():
        unit = "an absolute magnitude" if sample.about.origin.magnitudes else "a log stellar mass"
        raise InputError(
            t"This model counts members, so it requires the catalogue's completeness limit, as "
            t"{unit}. Set {limit_setting}, or "
            t"{Setting('dataset.columns.mass_limit', Placeholder('COLUMN'))} for one per group."
        )


def _validate_membership(card: Card, origin: Origin) -> None:
    """Require the training membership rule in `origin`, since a member count depends on it."""
    training_origin, key = card.trained_on.origin, "dataset.definitions.membership"
    actual, expected = origin.definitions.membership, training_origin.definitions.membership
    if expected == UNSPECIFIED:
        raise InputError(
            t"This model counts members, and its training table declared no membership rule. "
            t"{format_retraining_hint(Setting(key, Placeholder('RULE')))}"
        )
    if actual == UNSPECIFIED:
        raise InputError(
            t"This model counts the members in {expected}, and the catalogue's membership rule is "
            t"not declared. If it is the same, set {Setting(key, expected)}. {BUILTIN_MODEL_HINT}"
        )
    if actual == expected:
        return
    hint: Text = f"Use a model trained on groups in {actual}."
    cylinder = re.fullmatch(r"cylinder_([\d.]+)kpc_([\d.]+)kms", actual)
    if cylinder and expected.startswith("cylinder") and training_origin.boxes:
        hint = format_retraining_hint(
            Setting("selection.aperture_kpc", Placeholder(cylinder[1])),
            Setting("selection.velocity_kms", Placeholder(cylinder[2])),
        )
    raise InputError(
        t"The catalogue's membership rule is {actual}, and this model counts the members in "
        t"{expected}. {hint} {BUILTIN_MODEL_HINT}"
    )
