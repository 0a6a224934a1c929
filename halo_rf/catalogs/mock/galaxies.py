"""The mock's galaxies. The parameters are fitted to TNG100, as docs/mock.md describes.

Masses are log10 Msun, and a halo's `age` is a standard normal variate.
"""

from dataclasses import dataclass

import numpy as np

from halo_rf.catalogs.mock.halos import compute_radius_kpc
from halo_rf.cosmology import compute_circular_velocity_kms
from halo_rf.types import Bools, Floats, Ints

# Cumulative radial profiles, normalized to 1 at R200m. The radii are in units of R200m.
_PROFILE_RADII = (0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0)
_DWARF_PROFILE = (0, 0.001, 0.014, 0.087, 0.21, 0.5, 0.83, 1, 1.07, 1.1, 1.125, 1.15)
_GIANT_PROFILE = (0, 0.023, 0.075, 0.2, 0.33, 0.58, 0.84, 1, 1.07, 1.1, 1.125, 1.15)
_FRAGMENT_PROFILE = (0, 0.166, 0.43, 0.72, 0.84, 0.94, 0.987, 1, 1.016, 1.028, 1.04, 1.07)
_GIANT_MIN_LOG_MSTAR = 8.0
# Radii in units of R200m, and the 1D velocity dispersion there, in units of V200m.
_DISPERSION_PROFILE = ((0.075, 0.15, 0.25, 0.4, 0.75, 1.4), (1.0, 0.92, 0.81, 0.71, 0.62, 0.76))
# Log stellar mass, and the log of its fraction within twice the half-mass radius.
_APERTURE_FRACTION = (
    (6.4, 7.4, 8.5, 9.5, 10.5, 11.3, 12.1),
    (-0.2, -0.065, -0.08, -0.1, -0.126, -0.166, -0.184),
)
_APERTURE_SCATTER = ((6.4, 7.4, 8.5), (0.086, 0.047, 0.03))
# Quenched fractions, typical g - r colours and star formation rates on a grid of stellar mass.
_LOG_MSTAR_GRID = (6.5, 7.5, 8.5, 9.5, 10.5, 11.5)
_SATELLITE_QUENCHED_FRACTION = (0.99, 0.95, 0.79, 0.51, 0.52, 0.72)
_CENTRAL_QUENCHED_FRACTION = (0.05, 0.05, 0.05, 0.05, 0.5, 0.73)
_QUENCHED_COLOUR = (0.53, 0.61, 0.68, 0.73, 0.77, 0.75)
_STAR_FORMING_COLOUR = (0.05, 0.25, 0.39, 0.42, 0.45, 0.6)
_LOG_SPECIFIC_SFR = (-8.9, -9.7, -10.1, -10.2, -10.2, -10.8)  # per year, if star-forming

# The central's stellar mass is a double power law in halo mass.
_CENTRAL_NORMALIZATION = 11.28  # of the high-mass power law, in a halo of 10^13
_HIGH_MASS_SLOPE, _LOW_MASS_SLOPE, _BREAK_LOG_MHALO = 0.76, 2.0, 11.8
_CENTRAL_AGE_SLOPE = 0.057
_CENTRAL_SCATTER = 0.129
_UNMERGED_COEFFICIENT = 0.85  # of the central's decrease with the stellar mass in satellites
# The cumulative satellite mass function is Schechter-like, and nearly proportional to halo mass.
_SATELLITE_NORMALIZATION = 4.95  # the count above 10^9 in a halo of 10^13, within R200m
_FAINT_SLOPE, _TURNOVER, _TURNOVER_SHARPNESS = 0.332, 10.52, 0.64
_RICHNESS_SLOPE = 0.95
_RICHNESS_AGE_SLOPE = -0.034
# A logistic cutoff in satellite mass, in dex relative to the halo's typical central.
_CUTOFF_OFFSET, _CUTOFF_WIDTH = -0.35, 0.1


@dataclass(frozen=True)
class Satellites:
    """Galaxies that orbit a central."""

    host_row: Ints
    log_mstar: Floats
    distance: Floats  # in units of the host's R200m


def _compute_typical_log_mstar(log_mhalo: Floats) -> Floats:
    """Return the log stellar mass of a central of mean age whose satellites have all merged."""
    low_mass_term = 10 ** ((_LOW_MASS_SLOPE - _HIGH_MASS_SLOPE) * (_BREAK_LOG_MHALO - log_mhalo))
    power_law = _CENTRAL_NORMALIZATION + _HIGH_MASS_SLOPE * (log_mhalo - 13)
    return power_law - np.log10(1 + low_mass_term)


def draw_satellites(
    log_mhalo: Floats, age: Floats, min_log_mstar: float, rng: np.random.Generator
) -> Satellites:
    """Draw every satellite above `min_log_mstar`, including those beyond R200m."""
    grid = np.linspace(12.5, min_log_mstar, 400)
    exponential = np.exp(-(10 ** (_TURNOVER_SHARPNESS * (grid - _TURNOVER))))
    cumulative_count = _SATELLITE_NORMALIZATION * 10 ** (_FAINT_SLOPE * (9 - grid)) * exponential
    amplitude = 10 ** (_RICHNESS_SLOPE * (log_mhalo - 13) + _RICHNESS_AGE_SLOPE * age)
    host_row = _draw_host_rows(amplitude * cumulative_count[-1] * _DWARF_PROFILE[-1], rng)
    log_mstar = np.interp(rng.random(len(host_row)) * cumulative_count[-1], cumulative_count, grid)

    cutoff = (_compute_typical_log_mstar(log_mhalo) + _CUTOFF_OFFSET)[host_row]
    is_below_cutoff = log_mstar < cutoff + rng.logistic(0, _CUTOFF_WIDTH, len(host_row))
    host_row, log_mstar = host_row[is_below_cutoff], log_mstar[is_below_cutoff]

    is_giant = log_mstar > _GIANT_MIN_LOG_MSTAR
    distance = np.empty(len(host_row))
    distance[is_giant] = _draw_distances(_GIANT_PROFILE, int(is_giant.sum()), rng)
    distance[~is_giant] = _draw_distances(_DWARF_PROFILE, int((~is_giant).sum()), rng)
    return Satellites(host_row, log_mstar, distance)


def draw_centrals(
    log_mhalo: Floats, age: Floats, satellites: Satellites, rng: np.random.Generator
) -> Floats:
    """Draw log stellar masses, which rise with `age` and fall with the mass in `satellites`."""
    typical_log_mstar = _compute_typical_log_mstar(log_mhalo)
    mstar_within_r200m = 10**satellites.log_mstar * (satellites.distance < 1)
    satellite_mstar = np.bincount(satellites.host_row, mstar_within_r200m, len(log_mhalo))
    unmerged_dex = np.log10(1 + satellite_mstar / 10**typical_log_mstar)
    scatter = _CENTRAL_AGE_SLOPE * age + rng.normal(0, _CENTRAL_SCATTER, len(log_mhalo))
    return typical_log_mstar - _UNMERGED_COEFFICIENT * unmerged_dex + scatter


def draw_concentrations(
    log_mhalo: Floats, central_log_mstar: Floats, rng: np.random.Generator
) -> Floats:
    """Draw log(R200m / NFW scale radius), which rises with the central's excess stellar mass."""
    excess_dex = central_log_mstar - _compute_typical_log_mstar(log_mhalo)
    return rng.normal(0.96 - 0.06 * (log_mhalo - 13) + 0.6 * excess_dex, 0.2)


def draw_fragments(
    log_mhalo: Floats, central_log_mstar: Floats, rng: np.random.Generator
) -> Satellites:
    """Draw the galaxy fragments that Subfind identifies as subhalos and `SubhaloFlag` marks."""
    mean_count = 7.5 * 10 ** (0.5 * (log_mhalo - 13)) / (1 + 10 ** (12 - log_mhalo))
    # The counts are overdispersed: most halos have a few fragments, and a minority have dozens.
    shape = np.clip(0.7 * 10 ** (0.7 * (log_mhalo - 13)), 0.3, None)
    host_row = _draw_host_rows(mean_count * rng.gamma(shape, 1 / shape), rng)
    log_mstar = rng.triangular(5.7, 8.9, 10.0, len(host_row))
    is_minor = log_mstar < central_log_mstar[host_row] - 1
    distance = _draw_distances(_FRAGMENT_PROFILE, int(is_minor.sum()), rng)
    return Satellites(host_row[is_minor], log_mstar[is_minor], distance)


def draw_position_offsets(
    satellites: Satellites, log_mhalo: Floats, rng: np.random.Generator
) -> Floats:
    """Draw (n, 3) isotropic positions relative to the central, in kpc."""
    offsets = rng.standard_normal((len(satellites.host_row), 3))
    distance_kpc = satellites.distance * compute_radius_kpc(log_mhalo)[satellites.host_row]
    offsets *= (distance_kpc / np.sqrt(np.einsum("ij,ij->i", offsets, offsets)))[:, None]
    return offsets


def draw_velocity_offsets(
    satellites: Satellites, log_mhalo: Floats, rng: np.random.Generator
) -> Floats:
    """Draw (n, 3) isotropic Gaussian velocities relative to the central, in km/s."""
    circular_velocity = compute_circular_velocity_kms(log_mhalo)[satellites.host_row]
    dispersion = np.interp(satellites.distance, *_DISPERSION_PROFILE) * circular_velocity
    return rng.standard_normal((len(dispersion), 3)) * dispersion[:, None]


def draw_aperture_masses(log_mstar: Floats, rng: np.random.Generator) -> Floats:
    """Draw the log stellar mass within twice the half-mass radius: 0.5 to 1 times the total."""
    log_fraction = rng.normal(
        np.interp(log_mstar, *_APERTURE_FRACTION), np.interp(log_mstar, *_APERTURE_SCATTER)
    )
    return log_mstar + np.clip(log_fraction, np.log10(0.5), 0)


def draw_star_formation(
    log_mstar: Floats, is_central: Bools, rng: np.random.Generator
) -> dict[str, Floats]:
    """Draw the columns `sfr` and `g_r`. A galaxy is quenched and red, or star-forming and blue."""

    def interpolate_grid(values: tuple[float, ...]) -> Floats:
        return np.interp(log_mstar, _LOG_MSTAR_GRID, values)

    quenched_fraction = np.where(
        is_central,
        interpolate_grid(_CENTRAL_QUENCHED_FRACTION),
        interpolate_grid(_SATELLITE_QUENCHED_FRACTION),
    )
    is_quenched = rng.random(len(log_mstar)) < quenched_fraction
    residual = rng.standard_normal(len(log_mstar))  # raises the SFR and makes the colour bluer
    sfr = 10 ** (log_mstar + interpolate_grid(_LOG_SPECIFIC_SFR) + 0.4 * residual)
    colour = np.where(
        is_quenched,
        interpolate_grid(_QUENCHED_COLOUR) - 0.06 * residual,
        interpolate_grid(_STAR_FORMING_COLOUR) - 0.13 * residual,
    )
    return {"sfr": np.where(is_quenched, 0, sfr), "g_r": colour}


def _draw_host_rows(mean_counts: Floats, rng: np.random.Generator) -> Ints:
    """Return each halo's row, repeated a Poisson number of times."""
    return np.repeat(np.arange(len(mean_counts)), rng.poisson(mean_counts))


def _draw_distances(profile: tuple[float, ...], count: int, rng: np.random.Generator) -> Floats:
    return np.interp(rng.random(count) * profile[-1], profile, _PROFILE_RADII)
