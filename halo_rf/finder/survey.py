"""The group finder's input: galaxies with distances, a mass limit, volumes and edge distances.

The results are invariant to the order of the rows and to rotations of the sky.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
import pandas as pd
from pydantic import Field, field_validator

from halo_rf.catalogs.catalog import Catalog, Origin, get_extra_columns
from halo_rf.config import Settings
from halo_rf.constants import LIGHT_KMS
from halo_rf.errors import InputError, Placeholder, Setting
from halo_rf.finder.footprint import MIN_GALAXIES, Footprint, estimate_footprint
from halo_rf.finder.mass_limit import estimate_limit, find_count_deficit
from halo_rf.types import Bools, Floats, Ints

if TYPE_CHECKING:
    from astropy.cosmology import FLRW

MIN_REDSHIFT = 0.002  # below this, peculiar velocity dominates the Hubble flow
_MIN_COMPLETENESS = 0.2
_DEG2_PER_STERADIAN = (180 / np.pi) ** 2
_MAX_EDGE_DISTANCE_MPC = 3.0  # exceeds any halo's radius
_DUPLICATE_ARCSEC, _DUPLICATE_KMS, _DUPLICATE_DEX = 2.0, 200.0, 0.3
_MAX_REDSHIFT_STEP = 0.002  # 600 km/s
_MIN_REGION_GALAXIES = 1000  # a patch of this size gets a separate limit and redshift range


class SurveySettings(Settings):
    """The settings in `conf/survey/`."""

    completeness: float | str
    cosmology: Any  # a name or, in Python, an astropy cosmology
    H0: float | None
    Om0: Annotated[float, Field(gt=0, le=1)] | None

    @field_validator("completeness")
    @classmethod
    def _validate_completeness(cls, value: float | str) -> float | str:
        if not (isinstance(value, str) or _MIN_COMPLETENESS <= value <= 1):
            raise ValueError(f"it must be a fraction from {_MIN_COMPLETENESS} to 1, or a column")
        return value

    @field_validator("cosmology")
    @classmethod
    def _validate_cosmology(cls, value: object) -> object:
        from astropy.cosmology import FLRW, available

        if not (isinstance(value, FLRW) or value in available):
            raise ValueError(f"it must be one of {', '.join(available)}")
        return value

    @property
    def columns(self) -> tuple[str, ...]:
        """The extra columns that these settings require of the table."""
        return (self.completeness,) if isinstance(self.completeness, str) else ()

    def build_cosmology(self) -> FLRW:
        """Return the astropy cosmology, with `H0` and `Om0` applied."""
        import astropy.cosmology

        cosmology = self.cosmology
        if isinstance(cosmology, str):
            cosmology = getattr(astropy.cosmology, cosmology)
        hubble = cosmology.H0.value if self.H0 is None else self.H0
        if not 60 <= hubble <= 80:
            raise InputError(
                t"{Setting('survey.H0')} must be 60 to 80 km/s/Mpc, got {hubble:g}: masses and "
                t"lengths have no factor of h. Declare stellar masses that have one with "
                t"{Setting('dataset.units.stellar_mass')} and {Setting('dataset.h')}."
            )
        return cosmology.clone(**self.model_dump(include={"H0", "Om0"}, exclude_none=True))


@dataclass(frozen=True, kw_only=True)
class Survey:
    """The usable galaxies of a Catalog, in descending order of stellar mass.

    It includes the galaxies below `mass_limit`, although they are an incomplete sample.
    """

    catalog_row: Ints  # in `Catalog.galaxies`
    direction: Floats  # (n, 3), unit vectors
    redshift: Floats
    distance_mpc: Floats  # comoving
    log_mstar: Floats  # or -0.4 × absolute magnitude
    mass_limit: Floats  # completeness limit at the galaxy's distance, in the units of `log_mstar`
    completeness: Floats  # local fraction of the galaxies above the limit that are observed
    edge_mpc: Floats  # comoving transverse distance to the footprint's boundary; inf if large
    edge_kms: Floats  # line-of-sight velocity to the nearer end of the redshift range
    volume_mpc3: Floats  # comoving volume in which the galaxy is above the limit; NaN if unknown
    area_deg2: float | None
    cosmology: FLRW
    magnitudes: bool = False
    footprint: Footprint | None = None

    @property
    def is_above_limit(self) -> Bools:
        """The mask of the complete sample."""
        return self.log_mstar >= self.mass_limit

    def select_galaxies(self, indices: Ints) -> Self:
        """Return a survey of the galaxies at `indices`."""
        arrays: dict[str, Any] = {
            name: value[indices]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)


def compute_directions(ra: Floats, dec: Floats) -> Floats:
    """Return (n, 3) unit vectors for `ra` and `dec` in degrees."""
    ra, dec = np.radians(ra), np.radians(dec)
    cos_dec = np.cos(dec)
    return np.column_stack([cos_dec * np.cos(ra), cos_dec * np.sin(ra), np.sin(dec)])


def compute_ra_dec(direction: Floats) -> tuple[Floats, Floats]:
    """Return RA and Dec in degrees, for (n, 3) vectors of any length."""
    x, y, z = direction.T
    return np.degrees(np.arctan2(y, x)) % 360, np.degrees(np.arctan2(z, np.hypot(x, y)))


def select_usable_rows(catalog: Catalog, max_redshift: float) -> Ints:
    """Return the indices of the selected galaxies from MIN_REDSHIFT to `max_redshift`."""
    redshift = catalog.galaxies["redshift"].to_numpy()
    in_range = (redshift >= MIN_REDSHIFT) & (redshift <= max_redshift)
    row_indices = np.flatnonzero(catalog.galaxies["is_selected"].to_numpy() & in_range)
    if not len(row_indices):
        raise InputError(
            f"The model is valid at redshifts {MIN_REDSHIFT:g} to {max_redshift:g}, but no galaxy "
            f"is in that range. The median redshift is {np.nanmedian(redshift):.4g}."
        )
    return row_indices


def build_survey(
    catalog: Catalog, row_indices: Ints, settings: SurveySettings
) -> tuple[Survey, Ints]:
    """Build the Survey of the galaxies at `row_indices`, estimating any undeclared limit and area.

    Also returns each catalogue row's index in the Survey, or -1. Duplicate rows share an index.
    """
    galaxies, origin = catalog.galaxies, catalog.origin
    row_indices, direction = _sort_by_mass(galaxies, row_indices)
    _validate_measurements(galaxies.iloc[row_indices[:: max(1, len(row_indices) // 2000)]], origin)
    redshift, log_mstar = (
        galaxies[name].to_numpy()[row_indices] for name in ("redshift", "log_mstar")
    )
    first_index = _find_first_occurrences(direction, redshift, log_mstar)
    is_unique = first_index == np.arange(len(row_indices))
    survey_index = np.full(len(galaxies), -1)
    survey_index[row_indices] = (np.cumsum(is_unique) - 1)[first_index]
    row_indices, direction = row_indices[is_unique], direction[is_unique]
    redshift, log_mstar = redshift[is_unique], log_mstar[is_unique]

    cosmology = settings.build_cosmology()
    grid = np.linspace(0, redshift.max(), 129)
    distance = np.interp(redshift, grid, cosmology.comoving_transverse_distance(grid).value)
    footprint = estimate_footprint(direction)
    area_deg2 = _resolve_area(catalog.area_deg2, footprint, origin)

    declared_limit = galaxies["mass_limit"].to_numpy()[row_indices]
    limit, volume, edge_kms = np.zeros((3, len(row_indices)))
    for region, area_fraction in _split_regions(footprint, direction):
        z, region_limit = redshift[region], declared_limit[region]
        estimated_limit = estimate_limit(log_mstar[region], np.log10(distance[region] * (1 + z)))
        _validate_limit(log_mstar[region], region_limit, estimated_limit, origin)
        limit[region] = np.where(np.isnan(region_limit), estimated_limit, region_limit)
        z_min, z_max = _estimate_redshift_range(z)
        edge_kms[region] = LIGHT_KMS * np.maximum(np.minimum(z - z_min, z_max - z), 0) / (1 + z)
        vmax = _compute_full_sky_vmax(log_mstar, z, limit[region], (z_min, z_max), cosmology)
        volume += area_fraction * vmax
    sky_fraction = (area_deg2 or np.nan) / (4 * np.pi * _DEG2_PER_STERADIAN)

    if footprint:
        max_angle = _MAX_EDGE_DISTANCE_MPC / distance
        edge_mpc = distance * footprint.compute_edge_angles(direction, max_angle)
    else:  # too few galaxies to estimate any boundary
        edge_mpc = edge_kms = np.full(len(row_indices), np.inf)
    survey = Survey(
        catalog_row=row_indices,
        direction=direction,
        redshift=redshift,
        distance_mpc=distance,
        log_mstar=log_mstar,
        mass_limit=limit,
        completeness=_resolve_completeness(galaxies, row_indices, settings.completeness),
        edge_mpc=edge_mpc,
        edge_kms=edge_kms,
        volume_mpc3=np.where(volume > 0, sky_fraction * volume, np.nan),
        area_deg2=area_deg2,
        cosmology=cosmology,
        magnitudes=origin.magnitudes,
        footprint=footprint,
    )
    return survey, survey_index


def _sort_by_mass(galaxies: pd.DataFrame, row_indices: Ints) -> tuple[Ints, Floats]:
    """Return `row_indices` in descending order of stellar mass, and their directions.

    Ties are broken by redshift, then by the angle from the mean direction.
    """
    ra, dec, redshift, log_mstar = (
        galaxies[name].to_numpy() for name in ("ra", "dec", "redshift", "log_mstar")
    )
    sort_key = 1e-6 * redshift[row_indices] - log_mstar[row_indices]  # much faster than a lexsort
    order = np.argsort(sort_key)
    row_indices, sort_key = row_indices[order], sort_key[order]
    direction = compute_directions(ra[row_indices], dec[row_indices])
    equals_next = sort_key[1:] == sort_key[:-1]
    ties = np.flatnonzero(np.r_[equals_next, False] | np.r_[False, equals_next])
    centrality = np.sum(direction[ties] * direction.mean(axis=0), axis=1)
    sorted_ties = ties[np.lexsort((row_indices[ties], -centrality, sort_key[ties]))]
    row_indices[ties], direction[ties] = row_indices[sorted_ties], direction[sorted_ties]
    return row_indices, direction


def _validate_measurements(subsample: pd.DataFrame, origin: Origin) -> None:
    """Raise InputError for apparent magnitudes, repeated positions or coarse redshifts."""
    median = origin.to_user_units(float(subsample["log_mstar"].median()))
    if origin.magnitudes and median > -5:
        raise InputError(
            t"{Setting('dataset.columns.magnitude')} must be absolute magnitudes, but its median "
            t"of {median:.1f} indicates apparent magnitudes. Subtract each galaxy's distance "
            t"modulus and K-correction."
        )
    repeat_count = np.unique(subsample[["ra", "dec"]], axis=0, return_counts=True)[1].max()
    if repeat_count > 20:
        raise InputError(
            t"{repeat_count / len(subsample):.0%} of the galaxies have an identical position. "
            t"{Setting('dataset.columns.ra')} and {Setting('dataset.columns.dec')} must be the "
            t"position of each galaxy, not that of its field or group."
        )
    redshifts = np.unique(subsample["redshift"])
    if len(subsample) >= MIN_GALAXIES and np.all(np.diff(redshifts) > _MAX_REDSHIFT_STEP):
        raise InputError(
            f"The redshifts have too few distinct values ({len(redshifts)}) to separate groups "
            "from their background. Provide each galaxy's spectroscopic redshift at full precision."
        )


def _find_first_occurrences(direction: Floats, redshift: Floats, log_mstar: Floats) -> Ints:
    """Return each galaxy's first duplicate in position, redshift and mass, or else its index."""
    from scipy.spatial import KDTree

    angle = np.radians(_DUPLICATE_ARCSEC / 3600)
    points = np.column_stack([direction / angle, np.log1p(redshift) * LIGHT_KMS / _DUPLICATE_KMS])
    tree = KDTree(points, leafsize=32, balanced_tree=False, compact_nodes=False)
    left_index, right_index = tree.query_pairs(1.0, output_type="ndarray").T
    is_duplicate = np.abs(log_mstar[left_index] - log_mstar[right_index]) < _DUPLICATE_DEX
    first_index = np.arange(len(points))
    np.minimum.at(first_index, right_index[is_duplicate], left_index[is_duplicate])
    while not np.array_equal(first_index[first_index], first_index):
        first_index = first_index[first_index]
    return first_index


def _resolve_area(
    declared_area: float | None, footprint: Footprint | None, origin: Origin
) -> float | None:
    """Return `declared_area` if `footprint` agrees with it, or the estimate if it is None."""
    if footprint is None:
        if declared_area is None and origin.magnitudes:
            raise InputError(
                t"Converting magnitudes to stellar masses by number density requires the survey's "
                t"area, and there are too few galaxies to estimate it. Set "
                t"{Setting('dataset.area_deg2', Placeholder('AREA'))}."
            )
        return declared_area
    estimated_area = float(footprint.patch_areas.sum() * _DEG2_PER_STERADIAN)
    # Masks and unresolved gaps can make the true area much smaller than the estimate, never larger.
    if declared_area and not estimated_area / 20 < declared_area < 3 * estimated_area:
        raise InputError(
            t"{Setting('dataset.area_deg2')} is {declared_area:g}, but the galaxies cover about "
            t"{estimated_area:.4g} square degrees, so their number density would be wrong. Set "
            t"{Setting('dataset.area_deg2', None)}."
        )
    return declared_area or estimated_area


def _split_regions(
    footprint: Footprint | None, direction: Floats
) -> list[tuple[Ints | slice, float]]:
    """Return the galaxy indices and area fraction of each large patch, and of all small patches."""
    if not footprint or len(footprint.patch_areas) == 1 or len(direction) < _MIN_REGION_GALAXIES:
        return [(slice(None), 1.0)]
    patch_index = footprint.find_patches(direction)
    patch_sizes = np.bincount(patch_index, minlength=len(footprint.patch_areas))
    is_small = patch_sizes < _MIN_REGION_GALAXIES
    # If the small patches have too few galaxies to estimate a limit, they join the largest patch.
    can_pool = patch_sizes[is_small].sum() >= _MIN_REGION_GALAXIES / 5
    pooled_region = -1 if can_pool else patch_sizes.argmax()
    region_by_patch = np.where(is_small, pooled_region, np.arange(len(patch_sizes)))
    area_fractions = footprint.patch_areas / footprint.patch_areas.sum()
    patch_masks = (region_by_patch == region for region in np.unique(region_by_patch))
    return [
        (np.flatnonzero(mask[patch_index]), float(area_fractions[mask].sum()))
        for mask in patch_masks
    ]


def _validate_limit(
    log_mstar: Floats, declared_limit: Floats, estimated_limit: Floats, origin: Origin
) -> None:
    """Raise InputError if the counts contradict `declared_limit`."""
    hint = (
        t"To estimate the limit, set {Setting('dataset.mass_limit', None)} "
        t"{Setting('dataset.columns.mass_limit', None)}."
    )
    if np.mean(log_mstar < declared_limit) > 0.99:
        raise InputError(
            t"Over 99% of the galaxies are fainter than the declared mass limit, whose median is "
            t"{origin.to_user_units(float(np.nanmedian(declared_limit))):.2f}. {hint}"
        )
    if deficit := find_count_deficit(log_mstar, declared_limit, estimated_limit):
        actual_count, expected_count = deficit
        min_limit = origin.to_user_units(float(estimated_limit.min()))
        max_limit = origin.to_user_units(float(estimated_limit.max()))
        estimate = f"{min_limit:.2f}"
        if min_limit != max_limit:
            estimate += f" at low redshift and {max_limit:.2f} at high redshift"
        raise InputError(
            t"The survey is not complete to its declared mass limit, so halo masses would be "
            t"underestimated. The estimated limit is {estimate}, and {actual_count:,} galaxies lie "
            t"between the two limits, where at least {expected_count:,} are expected. {hint}"
        )


def _estimate_redshift_range(redshift: Floats) -> tuple[float, float]:
    """Return the range of `redshift`, excluding distant outliers."""
    quantiles = np.quantile(redshift, [0, 0.005, 0.1, 0.9, 0.995, 1])
    minimum, outer_low, inner_low, inner_high, outer_high, maximum = quantiles
    return (
        max(minimum, outer_low - (inner_low - outer_low)),
        min(maximum, outer_high + (outer_high - inner_high)),
    )


def _compute_full_sky_vmax(
    log_mstar: Floats,
    redshift: Floats,
    limit: Floats,
    redshift_range: tuple[float, float],
    cosmology: FLRW,
) -> Floats:
    """Return the full-sky volume in which each `log_mstar` is above the limit.

    `redshift` and `limit` sample the limit as a function of redshift.
    """
    subsample = slice(None, None, max(1, len(redshift) // 20_000))
    order = np.argsort(redshift[subsample], kind="stable")
    edges = np.linspace(*redshift_range, 129)
    centers = (edges[1:] + edges[:-1]) / 2
    shell_limit = np.interp(centers, redshift[subsample][order], limit[subsample][order])
    shell_order = np.argsort(shell_limit)
    volume = np.cumsum(np.diff(cosmology.comoving_volume(edges).value)[shell_order])
    shell_count = np.searchsorted(shell_limit[shell_order], log_mstar, side="right")
    return np.asarray(volume[np.maximum(shell_count - 1, 0)])


def _resolve_completeness(
    galaxies: pd.DataFrame, row_indices: Ints, completeness: float | str
) -> Floats:
    """Return `completeness`, a fraction or a column name, as a value for each of `row_indices`."""
    if not isinstance(completeness, str):
        return np.full(len(row_indices), completeness)
    values = get_extra_columns(galaxies)[completeness][row_indices]
    is_finite = np.isfinite(values)
    low, median, high = np.quantile(values[is_finite] if is_finite.any() else [np.nan], [0, 0.5, 1])
    if not (low >= 0 and median >= _MIN_COMPLETENESS and high <= 1):
        actual = f"ranges from {low:g} to {high:g}" if is_finite.any() else "is empty"
        raise InputError(
            t"{Setting('survey.completeness')} must be the fraction of galaxies with a redshift, "
            t"with a median from {_MIN_COMPLETENESS} to 1, but the column {completeness} {actual}."
        )
    return np.maximum(np.where(is_finite, values, median), _MIN_COMPLETENESS)
