"""The mock's halos at z = 0: masses, radii and positions in a periodic box."""

from functools import cache

import numpy as np

from halo_rf.cosmology import compute_mass_function, compute_nfw_mass_offset, compute_radius_mpc
from halo_rf.types import Floats, HaloMass, Ints

MIN_LOG_MHALO = 11.0
_EXCLUSION_LOG_MHALO = 12.0  # halos above this mass do not overlap
# Feedback expels gas, so TNG's halo masses are lower than in a dark-matter-only mass function.
_FEEDBACK_DEX = 0.08


def draw_masses(volume_mpc3: float, rng: np.random.Generator) -> Floats:
    """Draw a Poisson sample of log M200m from the mass function, in descending order."""
    log_mhalo, cumulative_density = _tabulate_cumulative_density()
    halo_count = rng.poisson(cumulative_density[0] * volume_mpc3)
    density = np.sort(1 - rng.random(halo_count)) * cumulative_density[0]
    return np.asarray(np.interp(np.log(density), np.log(cumulative_density[::-1]), log_mhalo[::-1]))


@cache
def _tabulate_cumulative_density() -> tuple[Floats, Floats]:
    """Return a grid of log M200m, and the number of halos per Mpc³ above each value."""
    step_dex = 0.01
    edges = np.arange(MIN_LOG_MHALO, 15.6, step_dex)
    density_per_dex = compute_mass_function(edges + step_dex / 2 + _FEEDBACK_DEX, 0.0)
    return edges, np.cumsum(density_per_dex[::-1])[::-1] * step_dex


def compute_radius_kpc(log_mhalo: Floats, definition: HaloMass = "200m") -> Floats:
    """Return the radii of halos whose masses `log_mhalo` follow `definition`."""
    return 1000 * compute_radius_mpc(log_mhalo, 0.0, definition)


def convert_m200m(log_m200m: Floats, log_c200m: Floats, definition: HaloMass) -> Floats:
    """Return the log masses under `definition` of NFW halos with log concentration `log_c200m`."""
    if definition == "200m":
        return log_m200m
    return log_m200m + compute_nfw_mass_offset(log_c200m, 0.0, definition)


def compute_c200c(log_m200m: Floats, log_c200m: Floats) -> Floats:
    """Return the concentration: R200c divided by the NFW scale radius."""
    r200c = compute_radius_kpc(convert_m200m(log_m200m, log_c200m, "200c"), "200c")
    return np.asarray(10**log_c200m * r200c / compute_radius_kpc(log_m200m))


def draw_positions(log_m200m: Floats, size_kpc: float, rng: np.random.Generator) -> Floats:
    """Draw (n, 3) uniform positions for halos in descending order of mass.

    Those above `_EXCLUSION_LOG_MHALO` are redrawn until they do not overlap.
    """
    positions = rng.random((len(log_m200m), 3)) * size_kpc
    radii = compute_radius_kpc(log_m200m[log_m200m > _EXCLUSION_LOG_MHALO])
    while len(halo_rows := _find_overlaps(positions[: len(radii)], radii, size_kpc)):
        positions[halo_rows] = rng.random((len(halo_rows), 3)) * size_kpc
    return positions


def _find_overlaps(positions: Floats, radii: Floats, size_kpc: float) -> Ints:
    """Return the row of the smaller halo of each overlapping pair. `radii` is descending."""
    from scipy.spatial import KDTree

    tree = KDTree(positions, boxsize=size_kpc, balanced_tree=False)
    larger_rows, smaller_rows = tree.query_pairs(2 * radii.max(initial=0), output_type="ndarray").T
    offsets = np.abs(positions[larger_rows] - positions[smaller_rows])
    distance = np.linalg.norm(np.minimum(offsets, size_kpc - offsets), axis=1)
    halo_rows: Ints = np.unique(smaller_rows[distance < radii[larger_rows] + radii[smaller_rows]])
    return halo_rows
