"""From a galaxy survey to tables of its groups and galaxies, with their halo masses."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
import pandas as pd

from halo_rf.catalogs.catalog import Catalog, Origin, RequiredData
from halo_rf.catalogs.load import load_dataset, parse_dataset
from halo_rf.config import load_preset
from halo_rf.constants import LIGHT_KMS
from halo_rf.cosmology import compute_circular_velocity_kms, compute_radius_mpc, convert_mass
from halo_rf.errors import InputError, Message, Setting, Text, format_keyword, rename_settings
from halo_rf.finder.magnitudes import convert_to_stellar_masses
from halo_rf.finder.model import FinderGroups, SurveyModel
from halo_rf.finder.survey import (
    MIN_REDSHIFT,
    Survey,
    SurveySettings,
    build_survey,
    compute_directions,
    select_usable_rows,
)
from halo_rf.models.finder_model import convert_luminosity
from halo_rf.models.prediction import Prediction
from halo_rf.models.reference import Reference
from halo_rf.models.validation import reject_real_data
from halo_rf.quantiles import BOUND_LEVELS, QuantilePrediction
from halo_rf.samples.sample import Provenance
from halo_rf.statuses import (
    Status,
    build_status_column,
    count_statuses,
    get_status_codes,
    select_status,
)
from halo_rf.types import Bools, Floats, HaloMass, Ints, Progress, ignore_progress

_STATUS_DESCRIPTIONS = {
    Status.DUPLICATE: "duplicates another row's galaxy, and has its group and mass",
    Status.MISSING_VALUE: "no mass: lacks a position, a redshift or a stellar mass",
    Status.CUT: "no mass: removed by the configured cuts",
    Status.TOO_SHALLOW: "no mass: the mass limit at its distance is above the training range",
    Status.REDSHIFT_OUT_OF_RANGE: f"no mass: below redshift {MIN_REDSHIFT:g}, or above the "
    "model's range",
    Status.BELOW_MASS_RANGE: "no mass: all its galaxies are below the training range",
    Status.ABOVE_MASS_RANGE: "no mass: its stellar mass is above the training range; check it",
}

# The error of each bound, in the order of BOUND_LEVELS, for a group that lies exactly on an edge,
# as measured by truncating simulated surveys. It is larger at a redshift edge, where a cluster's
# high-velocity members resemble small groups.
_SKY_EDGE_DEX = np.array([0, 0.4, 0, 0.9])
_REDSHIFT_EDGE_DEX = np.array([0, 0.85, 0, 1.9])
_MAX_EDGE_LOG_MHALO = 15.5  # the maximum to which the edge correction raises a bound
_MATCH_RADIUS_MPC, _MATCH_VELOCITY_KMS = 0.5, 1000.0
# The rms error that cosmic variance adds to masses from magnitudes, as a power law in volume,
# fitted to patches of simulated surveys.
_COSMIC_VARIANCE_DEX, _PIVOT_VOLUME_MPC3, _COSMIC_VARIANCE_SLOPE = 0.35, 4e4, -0.4


@dataclass(frozen=True, kw_only=True, repr=False)
class GroupCatalog:
    """The groups of a survey: the prediction for them, and each galaxy's membership."""

    prediction: Prediction  # with one row per group, by decreasing stellar mass of the central
    galaxies: pd.DataFrame  # every input row in order, with the mass of its host
    halo_mass: HaloMass  # the definition of the masses
    survey: Survey
    central_indices: Ints  # (groups,) in `survey`
    is_out_of_distribution: bool  # the survey is out of the training distribution

    def __repr__(self) -> str:
        return (
            f"<{len(self.groups):,} groups among {len(self.galaxies):,} galaxies: see .groups, "
            ".galaxies, .summary>"
        )

    @property
    def groups(self) -> pd.DataFrame:
        """The table of `group_masses`."""
        return self.prediction.table

    @property
    def origin(self) -> Origin:
        """The metadata of the input catalogue."""
        return self.prediction.provenance.origin

    @property
    def label(self) -> str:
        """The catalogue's name, which labels its figures."""
        return self.origin.source or self.origin.name

    @property
    def summary(self) -> str:
        """The text of `describe`, with settings as Python keywords."""
        return self.describe().format(format_keyword)

    def describe(self) -> Message:
        """Return paragraphs on the model, the survey, the statuses and any reference masses."""
        prediction = self.prediction
        paragraphs = [prediction.model_description, *prediction.notes]
        if prediction.comparison:
            paragraphs.append(prediction.reference.describe_definition())
        groups, member_counts = self.groups, self.groups["n_members"]
        lines = [
            f"Groups: {len(groups):,}. With two or more members: {(member_counts > 1).sum():,}. "
            f"The richest has {member_counts.max():,}. Masses are log10 of M{self.halo_mass} in "
            "Msun, with no h.",
            f"{'galaxies':>9}{'groups':>9}  status",
        ]
        group_counts = count_statuses(groups)
        for status, galaxy_count in count_statuses(self.galaxies).items():
            description = ": ".join(filter(None, [status.label, _STATUS_DESCRIPTIONS.get(status)]))
            lines.append(f"{galaxy_count:>9,}{group_counts.get(status, 0):>9,}  {description}")
        if fragment_count := (groups["p_central"] < 0.5).sum():
            lines.append(
                "Groups that are probably fragments of a larger halo (p_central below 0.5): "
                f"{fragment_count:,}. They may have that halo's mass, so weight halo counts by "
                "p_central."
            )
        if edge_count := groups["near_edge"].sum():
            lines.append(
                f"Groups that may cross an edge (near_edge) have wider intervals: {edge_count:,}."
            )
        return Message.join("\n\n", [*paragraphs, "\n".join(lines)])


def load_reference_clusters(settings: Mapping[str, Any] | None) -> Catalog | None:
    """Read the positions, redshifts and masses of clusters; None if `settings` has no path."""
    if not settings or settings.get("path") is None:
        return None
    values = load_preset("dataset", "table", **settings)
    columns = values["columns"]
    columns |= {"stellar_mass": None, "halo_mass": columns["halo_mass"] or "halo_mass"}
    with rename_settings({"dataset": "reference"}):
        return load_dataset(parse_dataset(values), RequiredData(sky=True))


def build_group_catalog(
    catalog: Catalog,
    model: SurveyModel,
    settings: SurveySettings,
    *,
    halo_mass: HaloMass,
    clusters: Catalog | None = None,
    calibrate: bool = False,
    allow_mock: bool = False,
    progress: Progress = ignore_progress,
) -> GroupCatalog:
    """Find the groups in the survey `catalog`, and compare their masses with any references.

    The reference masses are those of `clusters`, or else those in `catalog`.
    """
    origin = catalog.origin
    if halo_mass not in get_args(HaloMass):
        raise InputError(
            t"{Setting('selection.halo_mass', halo_mass)} is invalid. Choose from "
            t"{', '.join(get_args(HaloMass))}."
        )
    if model.card.is_mock and not allow_mock:
        reject_real_data(origin)
    row_indices = select_usable_rows(catalog, model.card.max_redshift)
    # An invalid stellar mass would become a cluster's central, and invalidate its estimate.
    is_too_massive = catalog.galaxies["log_mstar"].to_numpy() > model.max_log_mstar
    is_too_massive &= not origin.magnitudes
    if not is_too_massive[row_indices].all():
        row_indices = row_indices[~is_too_massive[row_indices]]
    survey, survey_indices = build_survey(catalog, row_indices, settings)

    magnitude_error_dex = _estimate_magnitude_error(survey, origin) if survey.magnitudes else 0.0
    finder_groups = model.find_groups(survey, halo_mass, progress, magnitude_error_dex)
    is_central = finder_groups.central_index == np.arange(len(survey.catalog_row))
    central_indices = np.flatnonzero(is_central)
    groups = _build_group_table(catalog, survey, finder_groups, central_indices, halo_mass)
    reference, match_note = _build_reference(
        catalog, clusters, survey, finder_groups.group_index, groups, halo_mass
    )
    notes = [_describe_survey(catalog, survey), finder_groups.shift.description]
    if magnitude_error_dex:
        notes.append(
            "Magnitudes were converted to stellar masses by number density, which is subject to "
            f"cosmic variance. The intervals include {magnitude_error_dex:.2f} dex for that. "
            "Stellar masses would be more accurate."
        )
    prediction = Prediction(
        table=groups,
        provenance=Provenance(origin=origin, selection="learnt", observed=True, cuts=catalog.cuts),
        reference=reference,
        model_description=model.card.describe(),
        training_label=model.card.label,
        notes=(*notes, match_note),
    ).compare_with_reference(calibrate=calibrate)

    groups = prediction.table
    if prediction.comparison:
        groups = groups.assign(log_mhalo_reference=reference.values)
    groups = groups.round(dict.fromkeys(groups.filter(regex="^(log_mhalo|lo|hi)"), 4))
    return GroupCatalog(
        prediction=replace(prediction, table=groups),
        galaxies=_build_galaxy_table(
            catalog, survey, survey_indices, finder_groups, groups, is_too_massive
        ),
        halo_mass=halo_mass,
        survey=survey,
        central_indices=central_indices,
        is_out_of_distribution=finder_groups.shift.is_out_of_distribution,
    )


def _estimate_magnitude_error(survey: Survey, origin: Origin) -> float:
    """Return the error, in dex, of assuming that `survey` has the cosmic mean number density."""
    volume_ratio = np.nanmedian(survey.volume_mpc3[survey.is_above_limit]) / _PIVOT_VOLUME_MPC3
    error_dex = min(_COSMIC_VARIANCE_DEX * volume_ratio**_COSMIC_VARIANCE_SLOPE, 0.7)
    # In a declared band, a typical mass-to-light ratio gives an independent test of the density.
    with suppress(InputError):
        luminosity_log_mstar = convert_luminosity(survey.log_mstar, origin)
        differences = convert_to_stellar_masses(survey).log_mstar - luminosity_log_mstar
        error_dex = max(error_dex, 0.7 * abs(np.median(differences[survey.is_above_limit])))
    return float(error_dex)


def _build_group_table(
    catalog: Catalog,
    survey: Survey,
    finder_groups: FinderGroups,
    central_indices: Ints,
    halo_mass: HaloMass,
) -> pd.DataFrame:
    """Return one row per group, at its central's position and its members' mean redshift."""
    group_index, catalog_indices = finder_groups.group_index, survey.catalog_row[central_indices]
    member_counts = np.bincount(group_index)
    redshift = (np.bincount(group_index, survey.redshift) / member_counts).round(7)
    estimates, is_near_edge = _widen_near_edges(
        QuantilePrediction.from_frame(finder_groups.masses),
        halo_mass,
        redshift=redshift,
        edge_mpc=survey.edge_mpc[central_indices],
        edge_kms=np.bincount(group_index, survey.edge_kms) / member_counts,
    )
    return pd.DataFrame(
        {
            "group_id": np.arange(len(central_indices)),
            "n_members": member_counts,
            "ra": catalog.galaxies["ra"].to_numpy()[catalog_indices],
            "dec": catalog.galaxies["dec"].to_numpy()[catalog_indices],
            "redshift": redshift,
            **estimates.to_columns(),
            "status": finder_groups.masses["status"],
            "p_central": finder_groups.p_central[central_indices].round(3),
            "near_edge": is_near_edge.astype(np.int16),
        }
    )


def _widen_near_edges(
    estimates: QuantilePrediction,
    halo_mass: HaloMass,
    *,
    redshift: Floats,
    edge_mpc: Floats,
    edge_kms: Floats,
) -> tuple[QuantilePrediction, Bools]:
    """Raise the upper bounds of groups that may extend past an edge, and return their mask too.

    `edge_mpc` and `edge_kms` (groups,) are the distances to the edges on the sky and in redshift.
    """
    upper_log_mhalo = estimates.median + estimates.offsets[:, 1]
    log_m200m = convert_mass(upper_log_mhalo, float(np.median(redshift)), halo_mass, "200m")
    extent_kms = 2 * compute_circular_velocity_kms(log_m200m) * np.sqrt(1 + redshift)
    sky_overlap = np.maximum(1 - edge_mpc / compute_radius_mpc(log_m200m), 0)
    redshift_overlap = np.maximum(1 - edge_kms / extent_kms, 0)
    errors_dex = np.maximum(
        np.outer(sky_overlap, _SKY_EDGE_DEX), np.outer(redshift_overlap, _REDSHIFT_EDGE_DEX)
    )
    max_offsets = np.maximum(_MAX_EDGE_LOG_MHALO - estimates.median[:, None], estimates.offsets)
    offsets = np.minimum(estimates.add_variance(errors_dex**2, z_scores=1).offsets, max_offsets)
    return replace(estimates, offsets=offsets), (sky_overlap > 0) | (redshift_overlap > 0)


def _build_reference(
    catalog: Catalog,
    clusters: Catalog | None,
    survey: Survey,
    group_index: Ints,
    groups: pd.DataFrame,
    halo_mass: HaloMass,
) -> tuple[Reference, str]:
    """Return the groups' reference masses, and a note on the matching of any `clusters`."""
    log_mhalo, redshift = np.full(len(groups), np.nan), groups["redshift"].to_numpy()
    if clusters is None:
        # Use the first finite `log_mhalo` in each group, by decreasing stellar mass.
        galaxy_log_mhalo = catalog.galaxies["log_mhalo"].to_numpy()[survey.catalog_row]
        has_mass = np.isfinite(galaxy_log_mhalo)
        group_indices, first_indices = np.unique(group_index[has_mass], return_index=True)
        log_mhalo[group_indices] = galaxy_log_mhalo[has_mass][first_indices]
        definition = catalog.origin.definitions.halo_mass
        return Reference.from_masses(log_mhalo, redshift, definition, halo_mass), ""

    table = clusters.galaxies
    valid_clusters = table[table["is_selected"] & (table["redshift"] > 0)]
    matches = _match_clusters(valid_clusters, survey, group_index, redshift)
    is_matched = matches >= 0
    np.fmax.at(log_mhalo, matches[is_matched], valid_clusters["log_mhalo"].to_numpy()[is_matched])
    note = (
        f"{is_matched.sum():,} of {len(table):,} reference clusters have a group within "
        f"{_MATCH_RADIUS_MPC:g} Mpc and {_MATCH_VELOCITY_KMS:g} km/s. If several match one group, "
        "the most massive is used."
    )
    definition = clusters.origin.definitions.halo_mass
    return Reference.from_masses(log_mhalo, redshift, definition, halo_mass, "reference"), note


def _match_clusters(
    clusters: pd.DataFrame, survey: Survey, group_index: Ints, group_redshift: Floats
) -> Ints:
    """Return, for each row of `clusters`, the group with the most stellar mass near it, or -1."""
    from scipy.spatial import KDTree

    redshift = clusters["redshift"].to_numpy()
    directions = compute_directions(clusters["ra"].to_numpy(), clusters["dec"].to_numpy())
    angles = _MATCH_RADIUS_MPC / survey.cosmology.angular_diameter_distance(redshift).value
    tree = KDTree(survey.direction, balanced_tree=False)
    matches = np.full(len(clusters), -1)
    for cluster_index, neighbours in enumerate(tree.query_ball_point(directions, angles)):
        galaxy_indices, cluster_redshift = np.array(neighbours, np.int64), redshift[cluster_index]
        redshift_offsets = np.abs(group_redshift[group_index[galaxy_indices]] - cluster_redshift)
        velocities = LIGHT_KMS * redshift_offsets / (1 + cluster_redshift)
        galaxy_indices = galaxy_indices[velocities < _MATCH_VELOCITY_KMS]
        if len(galaxy_indices):
            candidates, inverse = np.unique(group_index[galaxy_indices], return_inverse=True)
            stellar_masses = np.bincount(inverse, 10 ** survey.log_mstar[galaxy_indices])
            matches[cluster_index] = candidates[stellar_masses.argmax()]
    return matches


def _build_galaxy_table(
    catalog: Catalog,
    survey: Survey,
    survey_indices: Ints,
    finder_groups: FinderGroups,
    groups: pd.DataFrame,
    is_too_massive: Bools,
) -> pd.DataFrame:
    """Return one row per row of `catalog`, whose index in `survey` is `survey_indices`, or -1."""
    galaxies, is_used = catalog.galaxies, survey_indices >= 0
    group_id = np.where(is_used, finder_groups.group_index[survey_indices], -1)
    is_duplicate = is_used & (survey.catalog_row[survey_indices] != np.arange(len(galaxies)))
    is_central = finder_groups.central_index[survey_indices] == survey_indices
    # The appended element is the value for a group_id of -1.
    masses = {
        name: np.append(groups[name], np.nan)[group_id] for name in ("log_mhalo", *BOUND_LEVELS)
    }
    measurements = galaxies[["ra", "dec", "redshift", "log_mstar"]]
    status_codes = select_status(
        {
            Status.MISSING_VALUE: measurements.isna().any(axis=1).to_numpy(),
            Status.CUT: (~galaxies["is_selected"] & (galaxies["redshift"] > 0)).to_numpy(),
            Status.ABOVE_MASS_RANGE: is_too_massive,
            Status.REDSHIFT_OUT_OF_RANGE: ~is_used,
            Status.DUPLICATE: is_duplicate & np.isfinite(masses["log_mhalo"]),
        },
        default=get_status_codes(groups)[group_id],
    )
    columns = {
        "group_id": group_id,
        "is_central": (is_used & ~is_duplicate & is_central).astype(np.int16),
        "p_central": np.where(is_used, finder_groups.p_central[survey_indices], np.nan).round(3),
        **masses,
        "status": build_status_column(status_codes),
        "near_edge": np.append(groups["near_edge"], np.int16(0))[group_id],
    }
    if "galaxy_id" in galaxies:
        columns["galaxy_id"] = galaxies["galaxy_id"].to_numpy()
    return pd.DataFrame(columns, copy=False)


def _describe_survey(catalog: Catalog, survey: Survey) -> Text:
    """Return the survey's redshift range, mass limit, area and completeness, and their sources."""

    def describe_source(key: str, *, is_declared: bool) -> Text:
        return "declared" if is_declared else t"estimated; {Setting(key)} overrides it"

    origin, cosmology = catalog.origin, survey.cosmology
    min_limit = origin.to_user_units(float(survey.mass_limit.min()))
    max_limit = origin.to_user_units(float(survey.mass_limit.max()))
    limit_text = f"{min_limit:.2f}"
    if min_limit != max_limit:
        limit_text = f"from {limit_text} to {max_limit:.2f}"
    declared_limits = catalog.galaxies["mass_limit"].to_numpy()[survey.catalog_row]
    is_limit_declared = bool(np.isfinite(declared_limits).all())
    limit_source = describe_source("dataset.mass_limit", is_declared=is_limit_declared)
    area_text: Text = "unknown, since there are too few galaxies, so edges are not flagged"
    if survey.area_deg2:
        area_source = describe_source("dataset.area_deg2", is_declared=bool(catalog.area_deg2))
        area_text = t"{survey.area_deg2:,.5g} square degrees ({area_source})"
    return (
        t"{len(survey.catalog_row):,} galaxies at redshifts {survey.redshift.min():.4f} to "
        t"{survey.redshift.max():.4f}, with H0 = {cosmology.H0.value:g} and Om0 = "
        t"{cosmology.Om0:g}.\n"
        t"  Limit: {'magnitude' if origin.magnitudes else 'log M*'} {limit_text} ({limit_source}). "
        t"{survey.is_above_limit.mean():.0%} of the galaxies are above it.\n"
        t"  Area: {area_text}.\n"
        t"  Completeness: {survey.completeness.mean():.0%} ({Setting('survey.completeness')})."
    )
