"""A survey model as a `Predictor`: masses for the groups that a catalogue already defines."""

from contextlib import suppress
from typing import Self

import numpy as np
import pandas as pd

from halo_rf.catalogs.catalog import (
    AB_MINUS_VEGA,
    DEC,
    RA,
    RADIUS,
    REDSHIFT,
    VELOCITY,
    Catalog,
    Origin,
    RequiredData,
    build_frame,
)
from halo_rf.catalogs.members import Members
from halo_rf.catalogs.universes import MIN_LOG_MSTAR
from halo_rf.config import load_preset
from halo_rf.cosmology import compute_circular_velocity_kms
from halo_rf.errors import InputError, Message, Setting, Text
from halo_rf.finder.mass_limit import estimate_limit
from halo_rf.finder.model import SurveyModel
from halo_rf.finder.survey import SurveySettings, build_survey, select_usable_rows
from halo_rf.finder.training import load_builtin_model
from halo_rf.models.prediction import Prediction, PredictOptions, build_prediction_table
from halo_rf.models.reference import Reference
from halo_rf.models.validation import (
    mask_invalid_limits,
    reject_real_data,
    require_magnitude_system,
    require_members,
)
from halo_rf.samples.completeness import validate_mass_limit
from halo_rf.samples.sample import Sample
from halo_rf.samples.selections import Selection, parse_selection
from halo_rf.statuses import Status, count_statuses
from halo_rf.types import Bools, Floats, HaloMass

# The absolute magnitude at the knee of the luminosity function: AB, but Vega in upper-case bands.
_KNEE_MAGNITUDES = {"u": -18.9, "g": -20.3, "r": -21.2, "i": -21.6, "z": -21.9}
_KNEE_MAGNITUDES |= {"U": -20.1, "B": -20.4, "V": -21.0, "R": -21.5, "I": -22.1}
_KNEE_MAGNITUDES |= {"J": -23.1, "H": -23.9, "K": -24.2, "Ks": -24.2}
_KNEE_LOG_MSTAR = 10.6
_MASS_LUMINOSITY_SLOPE = 1.2
_MASS_TO_LIGHT_ERROR_DEX = 0.2

_MIN_GALAXIES_FOR_LIMIT = 200
_MAX_DISPERSION_RATIO = 1.3  # velocity dispersion over halo circular velocity; 0.6 is typical
_MAX_DISPERSION_GROUPS = 5000  # the subsample on which that ratio is measured
_MAX_RADIUS_KPC = 10_000


class FinderModel(SurveyModel):
    """A survey model that is also a `Predictor`. `load_model` returns every finder as one."""

    takes_members = True
    ranks_by_mass = True
    required_columns = RequiredData(columns=(RADIUS, VELOCITY))  # both are optional

    @classmethod
    def from_survey_model(cls, model: SurveyModel) -> Self:
        """Return a FinderModel that shares the card and the networks of `model`."""
        return cls(model.card, model.finder, model.external_network, model.uri)

    @classmethod
    def load_builtin(cls) -> Self:
        """Return the built-in model."""
        return cls.from_survey_model(load_builtin_model())

    def resolve_selection(self, halo_mass: str | None = None, default: str = "200m") -> Selection:
        """Return the survey selection, with the mass definition `halo_mass` or else `default`."""
        return parse_selection(load_preset("selection", "survey", halo_mass=halo_mass or default))

    def predict(
        self,
        sample: Sample,
        options: PredictOptions | None = None,
        *,
        halo_mass: HaloMass = "200m",
        has_central: Bools | None = None,
    ) -> Prediction:
        """Estimate a mass of definition `halo_mass` for every group of `sample`.

        `has_central` is ignored, because the most massive member is always the central.
        """
        options, origin = options or PredictOptions.from_defaults(), sample.about.origin
        if self.card.is_mock and not options.allow_mock:
            reject_real_data(origin)
        require_members(sample)
        member_counts = sample.members.counts
        nonempty_groups = mask_invalid_limits(sample.take(member_counts > 0))
        if not origin.boxes:
            validate_mass_limit(nonempty_groups, MIN_LOG_MSTAR)

        masses, notes = self._estimate_nonempty_groups(nonempty_groups, options, halo_mass)
        masses = masses.set_axis(np.flatnonzero(member_counts)).reindex(range(len(sample)))
        masses["status"] = masses["status"].fillna(Status.NO_CENTRAL.label)
        labels = {"mass_definition": halo_mass, "trained_on": self.card.label}
        hints = self._build_hints()
        return Prediction(
            table=build_prediction_table(sample, member_counts, masses, labels, self.uri),
            provenance=sample.about,
            reference=Reference.from_masses(
                sample.log_mhalo, sample.redshift, origin.definitions.halo_mass, halo_mass
            ),
            model_description=self.card.describe(),
            training_label=self.card.label,
            hints={status: hints[status] for status in count_statuses(masses) if status in hints},
            notes=tuple(filter(None, notes)),
        )

    def _estimate_nonempty_groups(
        self, sample: Sample, options: PredictOptions, halo_mass: HaloMass
    ) -> tuple[pd.DataFrame, list[Text]]:
        """Return the estimate table and the notes, for groups that each have a member."""
        origin, redshift = sample.about.origin, sample.redshift
        log_mstar, mass_limit = sample.members.log_mstar, sample.mass_limit
        scatter_dex = np.hypot(options.transfer_scatter_dex or 0, options.extra_scatter_dex)
        notes: list[Text] = []
        if origin.magnitudes:
            log_mstar = convert_luminosity(log_mstar, origin)
            mass_limit = convert_luminosity(mass_limit, origin)
            scatter_dex = np.hypot(scatter_dex, _MASS_TO_LIGHT_ERROR_DEX)
            notes.append(
                "Magnitudes were converted to stellar masses with a typical mass-to-light ratio, "
                f"for which sigma_sys includes {_MASS_TO_LIGHT_ERROR_DEX} dex."
            )
        columns = {
            name: sample.members[name]
            for name in self.required_columns.columns
            if name in sample.members.columns
        }
        members = Members.from_unsorted(
            len(sample), sample.members.group, log_mstar + options.shift_dex, None, columns
        )
        mass_limit, limit_note = _fill_mass_limits(
            members, mass_limit + options.shift_dex, redshift
        )
        if self._has_excess_dispersion(members, mass_limit, redshift):
            members = members.replace_columns(
                {RADIUS: members[RADIUS]} if RADIUS in columns else {}
            )
            notes.append(
                "The members' velocity dispersion is far above that of such halos, as it is with "
                "photometric redshifts, so velocities were not used."
            )
        interval_factor, shift_note = self._measure_shift(sample, options.shift_dex)
        masses = self.estimate_masses(
            members, mass_limit, redshift, halo_mass, float(scatter_dex), interval_factor
        )
        if RADIUS in columns:
            is_too_wide = members.sum(members[RADIUS] > _MAX_RADIUS_KPC) > 0
            masses.loc[is_too_wide, :] = np.nan
            masses.loc[is_too_wide, "status"] = Status.TOO_WIDE.label
        notes.append(
            f"The masses are M{halo_mass}, of the halo of each group's most massive galaxy. The "
            "intervals include the variation between group finders."
        )
        return masses, [*notes, limit_note, shift_note, _describe_inputs(members, origin)]

    def _has_excess_dispersion(
        self, members: Members, mass_limit: Floats, redshift: Floats
    ) -> bool:
        """Return whether measurement errors dominate the velocities, which would inflate masses."""
        if VELOCITY not in members.columns:
            return False
        row_mask = members.counts > 1
        row_mask &= np.cumsum(row_mask) <= _MAX_DISPERSION_GROUPS
        if not row_mask.any():
            return False
        subsample = members.take(row_mask)
        masses = self.estimate_masses(
            subsample.replace_columns({}), mass_limit[row_mask], redshift[row_mask]
        )
        circular_velocity = compute_circular_velocity_kms(masses["log_mhalo"].to_numpy())
        dispersion_ratios = subsample.summary("std", subsample[VELOCITY]) / circular_velocity
        return bool(pd.Series(dispersion_ratios).median() > _MAX_DISPERSION_RATIO)

    def _measure_shift(self, sample: Sample, shift_dex: float) -> tuple[float, Text]:
        """Return the interval factor for the distribution shift of `sample`, and a note on it."""
        members = sample.members
        # A catalogue that omits isolated galaxies would be out of distribution for that reason.
        includes_isolated_galaxies = 2 * np.sum(members.counts == 1) > len(sample)
        if includes_isolated_galaxies and {RA, DEC, REDSHIFT} <= set(members.columns):
            nan_column = np.full(len(members.log_mstar), np.nan)
            columns = {
                "ra": members[RA],
                "dec": members[DEC],
                "redshift": members[REDSHIFT],
                "log_mstar": members.log_mstar + shift_dex,
                "is_selected": np.isfinite(members[RA] + members[DEC] + members[REDSHIFT]),
                "mass_limit": nan_column,
                "log_mhalo": nan_column,
            }
            origin = sample.about.origin
            catalog = Catalog(kind="survey", origin=origin, galaxies=build_frame(columns))
            settings = SurveySettings.parse(load_preset("survey", "default"))
            with suppress(InputError):  # groups that are not a valid survey still get masses
                row_indices = select_usable_rows(catalog, self.card.max_redshift)
                shift = self.find_groups(build_survey(catalog, row_indices, settings)[0]).shift
                return shift.interval_factor, shift.description
        return 1.0, (
            "The galaxies were not compared with the training distribution. That requires a whole "
            "survey, including its isolated galaxies, with positions and redshifts."
        )

    def _build_hints(self) -> dict[Status, Text]:
        """Return a hint for each status that `predict` assigns, other than OK."""
        range_hint = "Their most massive galaxy is {} the training range. Check its units."
        return {
            Status.NO_CENTRAL: "No member has a valid stellar mass: correct their rows.",
            Status.TOO_SHALLOW: t"Their mass limit is above the training range. Check "
            t"{Setting('dataset.mass_limit')}.",
            Status.TOO_WIDE: t"A member is over {_MAX_RADIUS_KPC / 1000:g} Mpc from the central, "
            t"so several groups may share one ID. Name unique IDs in "
            t"{Setting('dataset.columns.group')}.",
            Status.REDSHIFT_OUT_OF_RANGE: "The model is valid only to redshift "
            f"{self.card.max_redshift:g}.",
            Status.BELOW_MASS_RANGE: range_hint.format("below"),
            Status.ABOVE_MASS_RANGE: range_hint.format("above"),
        }


def _describe_inputs(members: Members, origin: Origin) -> Text:
    """Return a note on which member columns were used, and on how a table provides them."""
    labels = {RADIUS: "projected radii", VELOCITY: "velocities"}
    description = " and ".join(label for name, label in labels.items() if name in members.columns)
    source_note = Message(
        t"the columns ra, dec, and cz or redshift, unless {Setting('dataset.columns')} names others"
    )
    if not description:
        return (
            t"Only stellar masses were used. The members' positions and spectroscopic redshifts "
            t"would narrow the intervals. They are read from {source_note}."
        )
    if origin.boxes:
        return f"The members' {description} were used."
    return t"The members' {description} were used. They are from {source_note}."


def _fill_mass_limits(
    members: Members, declared_limits: Floats, redshift: Floats
) -> tuple[Floats, Text]:
    """Return `declared_limits` (groups,) with estimates in place of NaN, and a note on them."""
    if np.isfinite(declared_limits).all():
        return declared_limits, ""
    estimated_limits = _estimate_mass_limits(members, redshift)
    description = "Each group is assumed to be complete only down to its least massive member"
    if np.isfinite(estimated_limits).any():
        minimum, maximum = np.nanmin(estimated_limits), np.nanmax(estimated_limits)
        maximum_text = f" to 10^{maximum:.2f}" if maximum - minimum > 0.01 else ""
        description = f"The estimated stellar mass limit is 10^{minimum:.2f}{maximum_text} Msun"
    note = (
        t"{description}. If the limit is known, set {Setting('dataset.mass_limit')} or "
        t"{Setting('dataset.columns.mass_limit')}."
    )
    return np.where(np.isnan(declared_limits), estimated_limits, declared_limits), note


def _estimate_mass_limits(members: Members, redshift: Floats) -> Floats:
    """Return each group's mass limit from the galaxy counts; NaN if they do not determine it."""
    log_mstar, member_redshift = members.log_mstar, redshift[members.group]
    if len(log_mstar) < _MIN_GALAXIES_FOR_LIMIT:
        return np.full(len(members), np.nan)
    has_redshift = member_redshift > 0
    log_distance = np.log10(member_redshift[has_redshift] * (1 + member_redshift[has_redshift]))
    if has_redshift.mean() > 0.9 and np.ptp(log_distance) > 0.1:
        member_limits = np.full(len(log_mstar), np.nan)
        member_limits[has_redshift] = estimate_limit(log_mstar[has_redshift], log_distance)
        return members.rank(1, member_limits)
    # Counts rise towards a sharp limit. A long low-mass tail implies a limit that varies by group.
    percentile1, percentile15, median = np.quantile(log_mstar, [0.01, 0.15, 0.5])
    is_sharp = percentile15 - percentile1 < 0.55 * (median - percentile15)
    return np.full(len(members), percentile1 if is_sharp else np.nan)


def convert_luminosity(log_luminosity: Floats, origin: Origin) -> Floats:
    """Return approximate log stellar masses, for `log_luminosity` = -0.4 × absolute magnitude."""
    band, system = origin.definitions.stellar_mass, origin.definitions.magnitudes
    if band not in _KNEE_MAGNITUDES:
        raise InputError(
            t"The magnitudes' band is {band}, and conversion to stellar masses requires one of "
            t"{', '.join(_KNEE_MAGNITUDES)}. Name the nearest in "
            t"{Setting('dataset.definitions.stellar_mass')}."
        )
    require_magnitude_system(origin)
    system_offset = AB_MINUS_VEGA[band] * ((system == "ab") - band.islower())
    knee_log_luminosity = origin.from_user_units(_KNEE_MAGNITUDES[band] + system_offset)
    return _KNEE_LOG_MSTAR + _MASS_LUMINOSITY_SLOPE * (log_luminosity - knee_log_luminosity)
