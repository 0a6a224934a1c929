"""Halo theory in the Planck 2015 cosmology: mass function, bias, radii and mass definitions.

Lengths are comoving Mpc and masses are Msun, with no h. Masses are M200m unless stated otherwise.

colossus computes linear theory and the mass function. The closed-form functions are tested against
it and do not call it. They define the inputs of stored networks and the random streams of
generated datasets, so their values must not change, and colossus takes only a scalar redshift.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from threading import Lock
from typing import Any

import numpy as np

from halo_rf.types import Floats, HaloMass

# Planck 2015, as in IllustrisTNG.
COSMOLOGY = {"H0": 67.74, "Om0": 0.3089, "Ob0": 0.0486, "sigma8": 0.8159, "ns": 0.9667}
GRAVITY = 4.30091e-9  # Mpc (km/s)² / Msun
MATTER_DENSITY = COSMOLOGY["Om0"] * 3 * COSMOLOGY["H0"] ** 2 / (8 * np.pi * GRAVITY)
LOG_MHALO_GRID = np.linspace(9.0, 15.7, 135)
GRID_STEP_DEX = float(LOG_MHALO_GRID[1] - LOG_MHALO_GRID[0])

_colossus_lock = Lock()


@dataclass(frozen=True)
class LinearTheory:
    """Tables of the linear density field at z = 0, and of its growth factor."""

    sigma: Floats  # rms fluctuation at each mass of LOG_MHALO_GRID
    wavenumber: Floats  # per Mpc
    power: Floats  # Mpc³
    redshift: Floats
    growth: Floats

    def interpolate_growth(self, redshift: float) -> float:
        """Return the linear growth factor at `redshift`, normalized to 1 at z = 0."""
        return float(np.interp(redshift, self.redshift, self.growth))


@cache
def _build_colossus_cosmology() -> Any:
    from colossus.cosmology.cosmology import Cosmology

    return Cosmology(name="tng", persistence="", **COSMOLOGY)


@contextmanager
def _use_colossus_cosmology() -> Iterator[Any]:
    """Set colossus's global cosmology to COSMOLOGY under a lock, and restore the user's on exit."""
    from colossus.cosmology import cosmology

    with _colossus_lock:
        previous_cosmology = cosmology.current_cosmo
        cosmology.setCurrent(_build_colossus_cosmology())
        try:
            yield cosmology.getCurrent()
        finally:
            cosmology.setCurrent(previous_cosmology)


@cache
def compute_linear_theory() -> LinearTheory:
    """Return the linear-theory tables for COSMOLOGY."""
    lagrangian_radius = np.cbrt(10**LOG_MHALO_GRID / (4 / 3 * np.pi * MATTER_DENSITY))
    wavenumber, redshift = np.geomspace(1e-3, 30, 200), np.linspace(0, 3, 61)
    with _use_colossus_cosmology() as cosmology:
        h = cosmology.h
        return LinearTheory(
            sigma=cosmology.sigma(lagrangian_radius * h),
            wavenumber=wavenumber,
            power=cosmology.matterPowerSpectrum(wavenumber / h) / h**3,
            redshift=redshift,
            growth=cosmology.growthFactor(redshift),
        )


def compute_omega_matter(redshift: Floats | float) -> Floats:
    """Return Omega_m at `redshift`."""
    matter = COSMOLOGY["Om0"] * (1 + np.asarray(redshift)) ** 3
    return np.asarray(matter / (matter + 1 - COSMOLOGY["Om0"]))


def compute_hubble_kms_mpc(redshift: float) -> float:
    """Return H(z), in km/s per physical Mpc."""
    matter = COSMOLOGY["Om0"] * (1 + redshift) ** 3
    return float(COSMOLOGY["H0"] * np.sqrt(matter / compute_omega_matter(redshift)))


def compute_mass_function(
    log_mhalo: Floats, redshift: float, definition: HaloMass = "200m"
) -> Floats:
    """Return dn/dlog10 M per Mpc³ at masses `log_mhalo` of `definition` (Tinker et al. 2008)."""
    from colossus.lss.mass_function import massFunction

    lower, log_m200m, upper = (
        convert_mass(log_mhalo + step, redshift, definition, "200m") for step in (-0.05, 0, 0.05)
    )
    with _use_colossus_cosmology() as cosmology:
        h = cosmology.h
        dn_dlnm = massFunction(
            10**log_m200m * h, redshift, mdef="200m", model="tinker08", q_out="dndlnM"
        )
    return np.asarray(dn_dlnm * h**3 * np.log(10) * (upper - lower) / 0.1)


def tabulate_mass_function(redshift: float, sigma8_ratio: float = 1.0) -> Floats:
    """Return the finder's dn/dlog10 M per Mpc³ on LOG_MHALO_GRID (Tinker et al. 2008, Eq. 3).

    `sigma8_ratio` multiplies sigma8.
    """
    theory, a = compute_linear_theory(), 1 / (1 + redshift)
    sigma = theory.sigma * theory.interpolate_growth(redshift) * sigma8_ratio
    power_law = (sigma / (2.57 * a**0.0107)) ** (-1.47 * a**0.06) + 1
    multiplicity = 0.186 * a**0.14 * power_law * np.exp(-1.19 / sigma**2)
    slope = -np.gradient(np.log(sigma), LOG_MHALO_GRID)
    return np.asarray(multiplicity * MATTER_DENSITY / 10**LOG_MHALO_GRID * slope)


def compute_halo_bias(log_mhalo: Floats, redshift: float) -> Floats:
    """Return the linear bias of halos of mass `log_mhalo` (Tinker et al. 2010, Eq. 6)."""
    theory = compute_linear_theory()
    sigma = np.interp(log_mhalo, LOG_MHALO_GRID, theory.sigma) * theory.interpolate_growth(redshift)
    peak_height = 1.686 / sigma
    low_mass_term = peak_height**0.1325 / (peak_height**0.1325 + 1.686**0.1325)
    return np.asarray(1 - low_mass_term + 0.183 * peak_height**1.5 + 0.265 * peak_height**2.4)


def compute_overdensity(definition: HaloMass, redshift: Floats | float) -> Floats:
    """Return the mean density of a halo of `definition`, relative to the mean matter density."""
    omega_matter = compute_omega_matter(redshift)
    x = omega_matter - 1
    virial = 18 * np.pi**2 + 82 * x - 39 * x**2  # Bryan & Norman 1998
    relative_to_critical = {"200m": 200 * omega_matter, "200c": 200, "500c": 500, "vir": virial}
    overdensity: Floats = np.asarray(relative_to_critical[definition])
    return overdensity / omega_matter


def compute_radius_mpc(
    log_mhalo: Floats, redshift: float = 0.0, definition: HaloMass = "200m"
) -> Floats:
    """Return the comoving radius for masses of `definition`. R200m is independent of `redshift`."""
    radius = np.asarray(10 ** (log_mhalo / 3) / (4 / 3 * np.pi * 200 * MATTER_DENSITY) ** (1 / 3))
    if definition == "200m":
        return radius
    return radius * np.cbrt(200 / compute_overdensity(definition, redshift))


def compute_circular_velocity_kms(log_mhalo: Floats) -> Floats:
    """Return the circular velocity at R200m at z = 0. At redshift z it is √(1 + z) times this."""
    return compute_radius_mpc(log_mhalo) * math.sqrt(4 / 3 * np.pi * 200 * MATTER_DENSITY * GRAVITY)


def compute_nfw_enclosed_mass(x: Floats) -> Floats:
    """Return the mass of an NFW profile within `x` scale radii, up to a constant factor."""
    return np.log1p(x) - x / (1 + x)


def compute_nfw_mass_offset(
    log_concentration: Floats, redshift: Floats | float, definition: HaloMass
) -> Floats:
    """Return log10(M_definition / M200m) of NFW halos with `log_concentration` = log10(c200m)."""
    log_x = np.linspace(-2, 3, 1000)
    log_enclosed = np.log10(compute_nfw_enclosed_mass(10**log_x))
    log_inverse_density = 3 * log_x - log_enclosed  # increases with radius, as np.interp requires
    target = np.interp(log_concentration, log_x, log_inverse_density) - np.log10(
        compute_overdensity(definition, redshift) / 200
    )
    log_mass = np.interp(target, log_inverse_density, log_enclosed)
    return np.asarray(log_mass - np.interp(log_concentration, log_x, log_enclosed))


def convert_mass(
    log_mhalo: Floats, redshift: Floats | float, source: HaloMass, target: HaloMass
) -> Floats:
    """Convert `log_mhalo` from definition `source` to `target`, at the median concentration."""
    if source == target:
        return log_mhalo

    def compute_offset(log_m200m: Floats, definition: HaloMass) -> Floats:
        # Duffy et al. 2008, multiplied by 1.2 for the larger sigma8 of Planck.
        log_concentration = 1.085 - 0.081 * (log_m200m - 12.47) - np.log10(1 + redshift)
        return compute_nfw_mass_offset(log_concentration, redshift, definition)

    log_m200m = log_mhalo
    if source != "200m":
        log_m200m = log_mhalo - compute_offset(log_mhalo + 0.15, source)
    return log_m200m + compute_offset(log_m200m, target)
